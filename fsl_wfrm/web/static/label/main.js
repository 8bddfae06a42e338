// The frame around the views: the header, the keyboard and the notices.

import { app, assign, decide, isBusy, poll, show, start, undo } from "./app.js";
import { DIGITS, drawClasses, editClasses, findClass, names } from "./classes.js";
import { showKeys } from "./dialogs.js";
import { button, byId, counted, fill, h, number } from "./dom.js";
import browse from "./views/browse.js";
import check from "./views/check.js";
import exporting from "./views/export.js";
import label from "./views/label.js";
import review from "./views/review.js";

const VIEWS = [label, browse, review, check, exporting];
const POLL_MILLISECONDS = 700;
const DISCONNECTED =
  "fsl-wfrm has stopped, and all that this page showed is saved. To go on, run the command " +
  "again and open the new address.";

function open(view) {
  if (!app.state) return;
  history.replaceState(null, "", `#${view.title.toLowerCase()}`);
  show(view);
}

const tabs = VIEWS.map((view) => button("tab", view.title, view.key, () => open(view)));

function duration(seconds) {
  if (seconds < 50) return "under a minute";
  if (seconds < 5400) return `about ${counted(Math.round(seconds / 60), "minute")}`;
  return `about ${counted(Math.round(seconds / 3600), "hour")}`;
}

function progressText({ isLoaded, images, encoded, left, secondsLeft, problems }) {
  if (!isLoaded) return "Loading the backbone…";
  if (!left) return counted(encoded, "image") + (problems ? `, ${number(problems)} left out` : "");
  const time = secondsLeft === null ? "" : `, ${duration(secondsLeft)} left`;
  return `Encoded ${number(encoded)} of ${number(images)}${time}`;
}

function draw() {
  const { state } = app;
  const notices = app.isConnected ? (state?.notices ?? []) : [DISCONNECTED];
  if (notices.join("") !== byId("notices").textContent) {
    fill(byId("notices"), ...notices.map((text) => h("p", {}, text)));
  }
  if (!state) return;
  document.title = `${state.folder} · fsl-wfrm label`;
  byId("folder").textContent = state.folder;
  byId("progress").textContent = progressText(state);
  const bar = { hidden: !state.left, max: state.images, value: state.images - state.left };
  Object.assign(byId("encoding"), bar);
  Object.assign(byId("undo"), { disabled: !state.undo, title: state.undo ?? "" });
  tabs.forEach((tab, index) => tab.setAttribute("aria-current", VIEWS[index] === app.view));
  drawClasses();
}

const KEYS = {
  "/": findClass,
  "?": showKeys,
  m: editClasses,
  n: () => decide("none"),
  s: () => decide("skip"),
  u: undo,
  ...Object.fromEntries(VIEWS.map((view) => [view.key.toLowerCase(), () => open(view)])),
};

function handlerOf(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (event.ctrlKey || event.metaKey) return key === "z" && !event.shiftKey ? undo : null;
  if (event.altKey) return null;
  const isOnButton = event.target.matches("button:not(.tile), a");
  if (isOnButton && (key === "Enter" || key === " ")) return null;
  const own = app.screen?.keys?.[key];
  if (own) return () => isBusy() || own();
  if (KEYS[key]) return KEYS[key];
  // Some layouts need Shift for digits, so the key's place counts too.
  const digit = DIGITS.includes(key) ? key : event.code.match(/^Digit(\d)$/)?.[1];
  const name = digit && names()[DIGITS.indexOf(digit)];
  return name && (() => assign(name));
}

document.addEventListener("keydown", (event) => {
  if (!app.state || event.defaultPrevented || document.querySelector("dialog[open]")) return;
  // A key that is held down would label images unseen.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  const handler = handlerOf(event);
  if (!handler) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) handler();
});

// A clicked button would keep the focus, and take the Enter that was meant for the guess.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button") || event.target.closest("dialog, .tile")) return;
  event.preventDefault();
  byId("view").focus({ preventScroll: true });
});

// The second click of a double click would go to the next image.
document.addEventListener(
  "click",
  (event) => event.detail > 1 && event.target.closest(".class, .actions") && event.stopPropagation(),
  true,
);

fill(byId("tabs"), tabs);
byId("undo").onclick = undo;
byId("help").onclick = showKeys;
byId("find").onclick = findClass;
byId("manage").onclick = editClasses;
app.onChange = draw;

await start(VIEWS.find((view) => `#${view.title.toLowerCase()}` === location.hash) ?? label);
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  await poll();
}
