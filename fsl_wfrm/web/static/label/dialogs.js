import { button, h, picture } from "./dom.js";

/** At once, since a dialog that is only closed keeps the focus for a moment, and takes the next key. */
export function dismiss(box) {
  box.close();
  box.remove();
}

export function dialog(kind, title, ...content) {
  const close = () => dismiss(box);
  const cross = button("quiet", "✕", null, close, { "aria-label": "Close" });
  const heading = h("div.heading", {}, h("h2", {}, title), cross);
  const box = h(`dialog.${kind}`, { "aria-label": title }, h("div", {}, heading, ...content));
  box.oncancel = box.onclose = close;
  box.onmousedown = (event) => event.target === box && close(); // The backdrop.
  document.body.append(box);
  box.showModal();
  return box;
}

export function showFullSize(image) {
  const frame = h("div.frame", { tabIndex: 0 }, picture(image, "full"));
  const zoom = () => frame.classList.toggle("actual");
  const hint = h("p.hint", {}, "Click or press Z for actual pixels. F or Esc closes.");
  const box = dialog("viewer", image.name, frame, hint);
  frame.onclick = zoom;
  box.onkeydown = (event) => {
    const key = event.key.toLowerCase();
    if (event.repeat || event.ctrlKey || event.metaKey) return;
    if (key === "z") zoom();
    if (key === "f") dismiss(box);
    event.stopPropagation();
  };
  frame.focus();
}

const KEYS = {
  Labelling: [
    ["Enter", "Accept the guess"],
    ["1 … 0", "Choose one of the first ten classes"],
    ["/", "Find or add a class"],
    ["N", "None of these"],
    ["S", "Skip"],
    ["U", "Undo"],
    ["F", "See the image at full size"],
    ["→", "Take the next image first"],
    ["M", "Rename, merge or remove classes"],
  ],
  Browsing: [
    ["← ↑ ↓ →", "Move"],
    ["Space", "Select"],
    ["A", "Select all, or none"],
    ["Enter", "Confirm the selection"],
    ["J K", "Next or previous class"],
    [". ,", "Next or previous page"],
    ["T", "Predicted or labelled images"],
  ],
  Views: [
    ["L", "Label"],
    ["B", "Browse"],
    ["R", "Review"],
    ["C", "Check"],
    ["E", "Export"],
  ],
};

export function showKeys() {
  const row = ([keys, meaning]) => {
    const caps = keys.split(" ").map((key) => (key === "…" ? key : h("kbd", {}, key)));
    return h("div", {}, h("dt", {}, caps), h("dd", {}, meaning));
  };
  const sections = Object.entries(KEYS).map(([title, rows]) =>
    h("section", {}, h("h3", {}, title), h("dl", {}, rows.map(row))),
  );
  dialog("wide", "Keys", h("div.keys", {}, sections));
}
