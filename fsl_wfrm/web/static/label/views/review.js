// Labels that the other labels speak against.

import { get } from "../api.js";
import { assign } from "../app.js";
import { dot } from "../classes.js";
import { button, h, message } from "../dom.js";
import { notReady, single } from "./parts.js";

const named = (name) => h("b", {}, dot(name), name);

async function load(hint) {
  const early = notReady();
  if (early) return early;
  // Finding them takes a whole fit, so one list is worked through before the next is asked for.
  const { images, revision } = hint?.images?.length ? hint : await get("suspects");
  if (!images.length) {
    const text =
      "A label shows up here when a model fitted without it is sure of another class. That " +
      "takes a few labels of each class.";
    return { content: message("No label looks wrong", text) };
  }
  const [image, ...rest] = images;
  const change = button("primary", `Change to “${image.guess}”`, "Enter", () => assign(image.guess));
  const keep = button("", `Keep “${image.label}”`, "K", () => assign(image.label));
  const above = h(
    "div.question",
    {},
    h("p", {}, "This is labelled ", named(image.label), " but looks like ", named(image.guess)),
    h("span.hint", {}, rest.length ? `${rest.length} more to review` : "The last to review"),
  );
  const keys = { Enter: change.onclick, k: keep.onclick };
  const screen = await single({ image, revision, above, actions: [change, keep], keys });
  return { ...screen, hint: (action) => action.images && { images: rest, revision } };
}

export default { title: "Review", key: "R", load, waiting: "Comparing the labels…" };
