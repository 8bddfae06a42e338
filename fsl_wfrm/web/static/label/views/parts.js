// What several views share.

import { app, decide } from "../app.js";
import { showFullSize } from "../dialogs.js";
import { button, h, number, picture, waiting } from "../dom.js";

/** The screen to show until the backbone has loaded, or enough images are encoded. */
export function notReady({ needsImages = false } = {}) {
  const { isLoaded, isReady, encoded, needed } = app.state;
  if (!isLoaded) {
    const text = "The first launch downloads it, which can take a minute.";
    return { content: waiting("Loading the backbone", text), followsEncoding: true };
  }
  if (isReady || !needsImages) return null;
  const content = h(
    "div.message",
    {},
    h("h2", {}, "Looking through your images"),
    h("p", {}, `You can start after the first ${needed}. The rest are encoded as you work.`),
    h("progress", { max: needed, value: encoded, "aria-label": "First images" }),
    h("p.hint", {}, `${number(encoded)} of ${needed}`),
  );
  return { content, followsEncoding: true };
}

export const otherActions = (properties) => [
  button("", "None of these", "N", () => decide("none"), properties),
  button("", "Skip", "S", () => decide("skip"), properties),
];

/** A screen that asks about one image. It resolves once that can be seen. */
export async function single({ image, revision, check = false, above, actions, below, keys }) {
  const enlarge = () => showFullSize(image);
  const shown = picture(image, "large", { onclick: enlarge });
  const stage = h(
    "figure.stage",
    { "data-image": image.name },
    h("div.canvas", {}, shown),
    h("figcaption", {}, h("span.name", {}, image.name), button("quiet", "Full size", "F", enlarge)),
  );
  await shown.decode().catch(() => {});
  // A tiny image that fills the stage is only a blur.
  const side = Math.max(shown.naturalWidth, shown.naturalHeight, 56);
  shown.style.setProperty("--most", `${4 * side}px`);
  return {
    content: h("div.single", {}, above, stage, h("div.actions", {}, actions, otherActions()), below),
    target: () => ({ images: [image.id], revision, check }),
    keys: { f: enlarge, ...keys },
  };
}
