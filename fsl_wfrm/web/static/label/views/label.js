// The images most worth labelling, one at a time.

import { get } from "../api.js";
import { app, assign, show } from "../app.js";
import { dot, findClass } from "../classes.js";
import { button, h, message, percent, picture } from "../dom.js";
import { notReady, single } from "./parts.js";

function guessButton({ guess, probability }) {
  return h(
    "button.primary.guess",
    { onclick: () => assign(guess), "data-name": "guess" },
    h("span.name", {}, guess),
    probability !== null && h("span.sure", {}, percent(probability)),
    h("kbd", {}, "Enter"),
  );
}

function upNext(images) {
  const card = (image) =>
    h(
      "button.next",
      { onclick: () => show(view, { first: image.id }), title: image.name },
      picture(image, "large"), // So that it is at hand when its turn comes.
      image.guess && h("span.caption", {}, dot(image.guess), h("span.name", {}, image.guess)),
    );
  return h("div.queue", {}, h("h3", {}, "Up next"), images.map(card));
}

function finished() {
  if (app.state.left) return message("More images are on their way", "They are being encoded.");
  if (!app.state.encoded) {
    return message("None of the images can be read", "Export lists them, with the reasons.");
  }
  const text = "The rest are held back to measure the model. Label those under Check.";
  return message("There is nothing left to suggest", text);
}

async function load(hint) {
  const early = notReady({ needsImages: true });
  if (early) return early;
  const { images, revision } = await get("suggestions", { first: hint?.first });
  if (!images.length) return { content: finished(), followsEncoding: true };

  const [image, ...next] = images;
  const prompt = app.state.classes.length ? "Choose its class" : "Name its class";
  const main = image.guess ? guessButton(image) : button("primary", prompt, "Enter", findClass);
  const screen = await single({
    image,
    revision,
    actions: main,
    below: upNext(next),
    keys: { Enter: main.onclick, ArrowRight: () => next[0] && show(view, { first: next[0].id }) },
  });
  // Editing the classes leaves the same image in view.
  const hintAfter = (action) => (action.images ? undefined : { first: image.id });
  return { ...screen, guess: image.guess, hint: hintAfter };
}

const view = { title: "Label", key: "L", load };
export default view;
