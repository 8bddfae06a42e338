// Random images, with the guess hidden.

import { get } from "../api.js";
import { findClass } from "../classes.js";
import { button, h, message, number, picture } from "../dom.js";
import { accuracyPanel } from "./accuracy.js";
import { notReady, single } from "./parts.js";

async function load() {
  const early = notReady();
  if (early) return early;
  const { images, revision, total } = await get("to-check");
  const { panel, onShown } = accuracyPanel();
  if (!images.length) {
    const text = "A fifth of the folder is held back for this, up to 300 images.";
    const done = message("No images are left to check", text);
    return { content: h("div.single", {}, panel, done), onShown };
  }
  const [image, next] = images;
  if (next) picture(next, "large");
  const choose = button("primary", "Choose its class", "/", findClass);
  const note = `The guess is hidden, so that it cannot sway you. ${number(total)} left to check.`;
  const below = h("p.hint.centred", {}, note);
  const screen = await single({ image, revision, check: true, above: panel, actions: choose, below });
  return { ...screen, onShown };
}

export default { title: "Check", key: "C", load };
