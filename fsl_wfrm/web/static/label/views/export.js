// The files to take away, and the images that were left out.

import { get, request } from "../api.js";
import { app, say } from "../app.js";
import { button, counted, h, number } from "../dom.js";
import { accuracyPanel } from "./accuracy.js";
import { notReady } from "./parts.js";

const FILES = [
  {
    name: "predictions.csv",
    key: "P",
    title: "Predictions",
    text: "The model's label and probability for every image in the folder.",
    needs: ["model", "encoding"],
  },
  {
    name: "model.onnx",
    key: "O",
    title: "ONNX model",
    text: "One file that runs anywhere with ONNX Runtime. Making it can take a minute.",
    needs: ["model"],
  },
  {
    name: "model.safetensors",
    key: "T",
    title: "Model",
    text: "For predict, score, serve and Python.",
    needs: ["model"],
  },
  {
    name: "labels.csv",
    key: "V",
    title: "Labels",
    text: "The list that fit reads. Its paths start from the project's folder.",
    needs: [],
  },
];

const underWay = new Set();

function obstacle({ needs }) {
  const { classes, left } = app.state;
  if (needs.includes("model") && classes.filter(({ count }) => count).length < 2) {
    return "Label images of two classes first.";
  }
  if (needs.includes("encoding") && left) return "Encoding has to finish first.";
  return null;
}

function mark(name) {
  const card = document.querySelector(`[data-file="${name}"]`);
  card?.classList.toggle("working", underWay.has(name));
}

async function download({ name }) {
  if (underWay.has(name)) return;
  underWay.add(name);
  mark(name);
  say(`Making ${name}…`);
  try {
    const href = URL.createObjectURL(await (await request(name)).blob());
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    say(`Downloaded ${name}`, "saved");
  } catch (error) {
    say(error.message, "failed");
  }
  underWay.delete(name);
  mark(name);
}

function card(file) {
  const why = obstacle(file);
  const own = { disabled: Boolean(why), "data-name": file.name };
  return h(
    underWay.has(file.name) ? "section.file.working" : "section.file",
    { "data-file": file.name },
    h("h3", {}, file.title, h("code", {}, file.name)),
    h("p.hint", {}, file.text),
    h(
      "div",
      {},
      button("", "Download", file.key, () => download(file), own),
      h("span.spinner"),
      why && h("span.hint", {}, why),
    ),
  );
}

function leftOut(problems) {
  const total = app.state.problems;
  const row = ({ name, reason }) => h("tr", {}, h("td", {}, name), h("td.hint", {}, reason));
  return h(
    "section.problems",
    {},
    h("h3", {}, `${counted(total, "image")} left out`),
    h("table", {}, problems.map(row)),
    total > problems.length && h("p.hint", {}, `And ${number(total - problems.length)} more.`),
  );
}

async function load() {
  const early = notReady();
  if (early) return early;
  const problems = await get("problems");
  const { panel, onShown } = accuracyPanel();
  const content = h(
    "div.export",
    {},
    panel,
    h("div.files", {}, FILES.map(card)),
    h("p.hint", {}, "The labels and the model are always kept in ", h("code", {}, app.state.project)),
    problems.length > 0 && leftOut(problems),
  );
  const ready = FILES.filter((file) => !obstacle(file));
  const keys = Object.fromEntries(ready.map((file) => [file.key.toLowerCase(), () => download(file)]));
  return { content, keys, onShown, awaitsEncoding: true };
}

export default { title: "Export", key: "E", load };
