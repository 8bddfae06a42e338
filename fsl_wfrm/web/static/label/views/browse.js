// A class at a time: its predicted images, least sure first, or those that are labelled.

import { get } from "../api.js";
import { app, assign, isBusy, show } from "../app.js";
import { dot, findClass, names } from "../classes.js";
import { showFullSize } from "../dialogs.js";
import { button, counted, fill, h, message, number, percent, picture } from "../dom.js";
import { notReady, otherActions } from "./parts.js";

let place = { kind: "predicted", name: "", start: 0 };

function go(changes) {
  place = { ...place, start: 0, ...changes };
  show(view);
}

const isHere = ({ kind, name }) => kind === place.kind && name === place.name;

function shelves(predicted) {
  const { classes, none, skipped } = app.state;
  if (place.kind === "predicted") {
    return classes.map(({ name }, index) => ({ kind: "predicted", name, count: predicted[index] }));
  }
  return [
    ...classes.map(({ name, count }) => ({ kind: "label", name, count })),
    { kind: "none", name: "", title: "None of these", count: none },
    { kind: "skip", name: "", title: "Skipped", count: skipped },
  ];
}

function chip({ kind, name, title, count }) {
  const isCurrent = isHere({ kind, name });
  return h(
    "button.chip",
    { "aria-pressed": isCurrent, "data-name": `chip ${title ?? name}`, onclick: () => go({ kind, name }) },
    name && dot(name),
    h("span.name", {}, title ?? name),
    h("span.count", {}, number(count ?? 0)),
  );
}

/** Tiles that the mouse and the keyboard can select. */
function grid(images, onSelection) {
  const selected = new Set();
  let cursor = 0;

  function select(indices, isWanted) {
    for (const index of indices) {
      selected[isWanted ? "add" : "delete"](index);
      tiles[index].setAttribute("aria-pressed", isWanted);
    }
    onSelection(selected.size);
  }

  function moveTo(index) {
    tiles[cursor].tabIndex = -1;
    cursor = Math.max(0, Math.min(index, tiles.length - 1));
    tiles[cursor].tabIndex = 0;
    tiles[cursor].focus();
  }

  function click(event, index) {
    if (isBusy()) return;
    const all = [...tiles.keys()];
    const between = all.slice(Math.min(cursor, index), Math.max(cursor, index) + 1);
    select(event.shiftKey ? between : [index], event.shiftKey || !selected.has(index));
    moveTo(index);
  }

  const tiles = images.map((image, index) =>
    h(
      "button.tile",
      {
        "aria-pressed": false,
        "data-image": image.name,
        tabIndex: index ? -1 : 0,
        title: image.name,
        onclick: (event) => click(event, index),
        ondblclick: () => showFullSize(image),
      },
      picture(image, "small", { loading: "lazy" }),
      image.probability !== null && h("span.badge", {}, percent(image.probability)),
    ),
  );
  const element = h("div.grid", {}, tiles);
  const columns = () => getComputedStyle(element).gridTemplateColumns.split(" ").length;
  const step = (by) => moveTo(element.contains(document.activeElement) ? cursor + by : cursor);
  return {
    element,
    chosen: () => [...selected].map((index) => images[index].id),
    keys: {
      ArrowLeft: () => step(-1),
      ArrowRight: () => step(1),
      ArrowUp: () => step(-columns()),
      ArrowDown: () => step(columns()),
      " ": () => click({}, cursor),
      a: () => select(tiles.keys(), selected.size < tiles.length),
      f: () => showFullSize(images[cursor]),
    },
  };
}

function empty() {
  if (place.kind !== "predicted") return message("There are no images here");
  const hasModel = app.state.classes.filter(({ count }) => count).length > 1;
  return hasModel
    ? message("The model puts no other image in this class")
    : message("There are no predictions yet", "Label images of two classes first.");
}

async function load() {
  const early = notReady({ needsImages: true });
  if (early) return early;
  if (!names().length) {
    return { content: message("There are no classes yet", "Label a few images first.") };
  }
  const isOfClass = place.kind === "predicted" || place.kind === "label";
  if (isOfClass && !names().includes(place.name)) place = { ...place, name: names()[0], start: 0 };
  const { images, revision, total, page, predicted } = await get("browse", place);
  if (place.start && !images.length) {
    place.start = 0;
    return load();
  }

  const { kind, name, start } = place;
  const isPredicted = kind === "predicted";
  const all = shelves(predicted);
  const turn = (by) => {
    const next = all.at((all.findIndex(isHere) + by) % all.length);
    go({ kind: next.kind, name: next.name });
  };
  const flip = (by) => {
    const next = start + by * page;
    if (next >= 0 && next < total) go({ start: next });
  };
  const mode = (text, own, isCurrent) =>
    button("", text, null, () => go({ kind: own }), { "aria-pressed": isCurrent });
  const top = h(
    "div.shelves",
    {},
    h("div.switch", {}, mode("Predicted", "predicted", isPredicted), mode("Labelled", "label", !isPredicted)),
    h("div.chips", {}, all.map(chip)),
  );
  const screen = {
    keys: { j: () => turn(1), k: () => turn(-1), t: () => go({ kind: isPredicted ? "label" : "predicted" }) },
    onShown: () => top.querySelector(".chip[aria-pressed=true]").scrollIntoView({ block: "nearest" }),
  };
  if (!images.length) return { ...screen, content: h("div.browse", {}, top, empty()) };

  const bar = h("div.actions");
  const tiles = grid(images, drawBar);
  const confirm = () => isPredicted && assign(name);

  function drawBar(count) {
    const own = { disabled: !count };
    const what = count ? ` ${counted(count, "image")}` : "";
    fill(
      bar,
      button("", count < images.length ? "Select all" : "Select none", "A", tiles.keys.a),
      isPredicted && button("primary", `Confirm${what}`, "Enter", confirm, own),
      button("", "Move to…", "/", findClass, own),
      otherActions(own),
    );
  }

  drawBar(0);
  const order = isPredicted ? "least sure first" : "latest first";
  const pager = h(
    "div.pager",
    {},
    h("span.hint", {}, `${number(start + 1)} to ${number(start + images.length)} of ${number(total)}, ${order}`),
    total > page && button("quiet", "Previous", ",", () => flip(-1), { disabled: !start }),
    total > page && button("quiet", "Next", ".", () => flip(1), { disabled: start + page >= total }),
  );
  return {
    ...screen,
    content: h("div.browse", {}, top, pager, tiles.element, bar),
    keys: { ...screen.keys, ...tiles.keys, Enter: confirm, ",": () => flip(-1), ".": () => flip(1) },
    target: () => (tiles.chosen().length ? { images: tiles.chosen(), revision } : null),
    noTarget: "Select some images first.",
  };
}

const view = { title: "Browse", key: "B", load };
export default view;
