// The measured accuracy, which Check and Export both show.

import { get } from "../api.js";
import { app } from "../app.js";
import { counted, fill, h, number } from "../dom.js";

let latest = null;
let underWay = Promise.resolve();

function leftOut({ near_copies: copies, none_of_these: none, skipped }) {
  const parts = [
    copies && `${number(copies)} too like a learned image`,
    none && `${number(none)} of no class`,
    skipped && `${number(skipped)} skipped`,
  ].filter(Boolean);
  return parts.length ? ` Not counted: ${parts.join(", ")}.` : "";
}

function describe(check) {
  if (!check?.estimate) {
    const hasModel = app.state.classes.filter(({ count }) => count).length > 1;
    const advice = hasModel
      ? "Chosen images are not a fair sample. Label about 50 random ones under Check."
      : "There is no model to measure until two classes have labels.";
    const title = !check && app.state.checked ? "Measuring…" : "Accuracy is not measured yet";
    return h("div", {}, h("h3", {}, title), h("p.hint", {}, advice + (check ? leftOut(check) : "")));
  }
  const { accuracy, interval, images, groups } = check.estimate;
  const [low, high] = interval.map(Math.round);
  const sample = counted(images, "random image") + (groups < images ? ` of ${groups} objects` : "");
  return [
    h("strong.figure", {}, `${Math.round(accuracy)}%`),
    h(
      "div",
      {},
      h("h3", {}, `Accuracy, with a 95% interval of ${low}% to ${high}%`),
      h("div.range", { "--low": low, "--high": high, "--at": accuracy }, h("i"), h("b")),
      h("p.hint", {}, `On ${sample} that the model never learns from.${leftOut(check)}`),
    ),
  ];
}

/** It fills in later, so that labelling never waits for a fit. */
export function accuracyPanel() {
  const panel = h("section.accuracy.stale", { "aria-label": "Accuracy" }, describe(latest));
  async function measure() {
    if (!panel.isConnected) return;
    try {
      latest = await get("accuracy");
      fill(panel, describe(latest));
    } catch (error) {
      fill(panel, h("p.problem", {}, error.message));
    }
    panel.classList.remove("stale");
  }
  return { panel, onShown: () => (underWay = underWay.then(measure)) };
}
