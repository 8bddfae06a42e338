// The page's state, and the one path that every action takes.
//
// A view has a `title`, a `key`, and `load(hint)`, which resolves to a screen. A screen has
// `content`, and may have `keys`, a `hint` for the next load, and `target()`, which gives the
// images that a class would go to. One that `followsEncoding` is loaded again as images are
// encoded, and one that `awaitsEncoding` when they all are.

import { Disconnected, get, post } from "./api.js";
import { button, byId, fill, h, message, waiting } from "./dom.js";

const SLOW_MILLISECONDS = 400;

export const app = {
  state: null,
  view: null,
  screen: null,
  isConnected: true,
  onChange: () => {},
};

let loads = 0;
let isLoading = true;
let isSaving = false;

/** Input is dropped meanwhile, since it would go to an image that nobody has seen. */
export const isBusy = () => isLoading || isSaving;

function markBusy() {
  byId("view").setAttribute("aria-busy", isBusy());
}

export function say(text, kind = "plain") {
  fill(byId("status"), h(`span.${kind}`, {}, text));
}

function adopt(state) {
  app.isConnected = true;
  if (app.state && state.revision < app.state.revision) return; // An answer that was overtaken.
  app.state = state;
  app.onChange();
}

function noteFailure(error) {
  if (!(error instanceof Disconnected)) return;
  app.isConnected = false;
  app.onChange();
}

export async function show(view, hint) {
  const own = ++loads;
  const isNew = view !== app.view;
  app.view = view;
  app.screen = null;
  isLoading = true;
  markBusy();
  app.onChange();
  const spin = () => own === loads && fill(byId("view"), waiting(view.waiting ?? "Working…"));
  const timer = setTimeout(spin, isNew ? SLOW_MILLISECONDS : 4 * SLOW_MILLISECONDS);
  let screen;
  try {
    screen = await view.load(hint);
  } catch (error) {
    noteFailure(error);
    const retry = button("primary", "Try again", "Enter", () => show(view));
    const content = message("This view cannot be shown", error.message, retry);
    screen = { content, keys: { Enter: retry.onclick } };
  }
  clearTimeout(timer);
  if (own !== loads) return;
  app.screen = screen;
  fill(byId("view"), screen.content);
  isLoading = false;
  markBusy();
  app.onChange();
  screen.onShown?.();
}

/** The page changes only once the action is on disk. Resolves to an error's message, if any. */
export async function act(action) {
  if (isBusy()) return "Wait a moment, and try again.";
  isSaving = true;
  markBusy();
  const undone = app.state.undo;
  let hint = app.screen?.hint?.(action);
  let failure;
  try {
    const state = await post("actions", { revision: app.state.revision, ...action });
    adopt(state);
    say(action.action === "undo" ? `Undone: ${undone}` : state.undo, "saved");
    if (action.action === "undo") hint = { first: state.reopened };
  } catch (error) {
    noteFailure(error);
    failure = error instanceof Disconnected ? `${error.message} That was not saved.` : error.message;
    say(failure, "failed");
    hint = undefined;
    await get("state").then(adopt, noteFailure);
  }
  isSaving = false;
  markBusy();
  if (app.isConnected) await show(app.view, hint);
  return failure;
}

export const target = () => app.screen?.target?.() ?? null;

export function decide(action, more = {}) {
  if (isBusy()) return;
  if (target()) return act({ action, ...target(), ...more });
  say(app.screen?.noTarget ?? "There is no image to label here.");
}

export const assign = (name, isNew = false) => decide("label", { name, is_new: isNew });

export const undo = () => app.state?.undo && act({ action: "undo" });

/** Follows the encoding, and what other tabs do. */
export async function poll() {
  const before = app.state;
  const wasConnected = app.isConnected;
  try {
    const state = await get("state");
    if (isBusy() || document.querySelector("dialog") || app.state !== before) return;
    adopt(state);
    const hasMoved = state.encoded !== before.encoded || state.isLoaded !== before.isLoaded;
    const hasEnded = state.left !== before.left && !state.left;
    const { followsEncoding, awaitsEncoding } = app.screen;
    const isStale = (followsEncoding && (hasMoved || hasEnded)) || (awaitsEncoding && hasEnded);
    if (state.revision !== before.revision || isStale || !wasConnected) await show(app.view);
  } catch (error) {
    noteFailure(error);
  }
}

export async function start(view) {
  while (!app.state) {
    await get("state").then(adopt, noteFailure);
    if (!app.state) await new Promise((resolve) => setTimeout(resolve, 1000));
  }
  await show(view);
}
