// The list of classes beside every view, and the dialogs that choose and edit them.

import { act, app, assign, isBusy, target } from "./app.js";
import { dialog, dismiss } from "./dialogs.js";
import { button, byId, counted, fill, h, number } from "./dom.js";

export const DIGITS = "1234567890";

export const names = () => app.state.classes.map(({ name }) => name);

/** Steps of the golden angle keep neighbours apart, however many there are. */
export const dot = (name) => h("i.dot", { "--hue": 250 + 137.5 * names().indexOf(name) });

let drawn;

export function drawClasses() {
  const { classes, none, skipped, checked } = app.state;
  const guess = app.screen?.guess;
  byId("classes").classList.toggle("idle", !isBusy() && !app.screen?.target);
  const facts = JSON.stringify([classes, none, skipped, checked, guess]);
  if (facts === drawn) return;
  drawn = facts;
  const rows = classes.map(({ name, count }, index) =>
    h(
      name === guess ? "button.class.guessed" : "button.class",
      { onclick: () => assign(name), title: name, "data-name": name },
      index < DIGITS.length ? h("kbd", {}, DIGITS[index]) : h("span.nokey"),
      dot(name),
      h("span.name", {}, name),
      h("span.count", {}, number(count)),
    ),
  );
  fill(byId("classes"), rows.length ? rows : h("p.hint", {}, "Name classes as you meet them."));
  const totals = {
    Labelled: classes.reduce((sum, { count }) => sum + count, 0),
    "None of these": none,
    Skipped: skipped,
    Checked: checked,
  };
  const pairs = Object.entries(totals);
  fill(
    byId("totals"),
    pairs.map(([term, count]) => h("div", {}, h("dt", {}, term), h("dd", {}, number(count)))),
  );
}

/** Type part of a name to choose a class, or a new name to add one. */
export function findClass() {
  if (isBusy()) return;
  const count = target()?.images.length;
  const input = h("input", { placeholder: "Type a name", maxLength: 200, autocomplete: "off" });
  const list = h("div.options", { role: "listbox", id: "options" });
  const problem = h("p.problem", { role: "alert" });
  input.setAttribute("aria-label", "Class");
  input.setAttribute("aria-controls", "options");
  let options = [];
  let cursor = 0;

  async function take({ name, isNew }) {
    const failure = await (count ? assign(name, isNew) : isNew && act({ action: "add", name }));
    if (failure) problem.textContent = failure;
    else dismiss(box);
  }

  function draw() {
    const typed = input.value.trim();
    const sought = typed.toLowerCase();
    const rank = (name) => (name.toLowerCase() === sought ? -1 : name.toLowerCase().indexOf(sought));
    const found = names().filter((name) => name.toLowerCase().includes(sought));
    options = found.sort((a, b) => rank(a) - rank(b)).map((name) => ({ name, isNew: false }));
    if (typed && !names().includes(typed)) options.push({ name: typed, isNew: true });
    cursor = Math.max(0, Math.min(cursor, options.length - 1));
    const rows = options.map((option, index) =>
      h(
        "div.option",
        {
          role: "option",
          id: `option-${index}`,
          "aria-selected": index === cursor,
          onclick: () => take(option),
        },
        option.isNew ? h("b.plus", {}, "+") : dot(option.name),
        h("span.name", {}, option.isNew ? `Add “${option.name}”` : option.name),
        index === cursor && h("kbd", {}, "Enter"),
      ),
    );
    fill(list, rows);
    input.setAttribute("aria-activedescendant", `option-${cursor}`);
    rows[cursor]?.scrollIntoView({ block: "nearest" });
  }

  input.oninput = () => {
    cursor = 0;
    problem.textContent = "";
    draw();
  };
  input.onkeydown = (event) => {
    if (event.isComposing) return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      cursor += step;
      draw();
    } else if (event.key !== "Enter") return;
    else if (options.length && !event.repeat && !isBusy()) take(options[cursor]);
    event.preventDefault();
  };
  const what = count === 1 ? "this image" : counted(count ?? 0, "image");
  const box = dialog("picker", count ? `Label ${what} as` : "Add a class", input, problem, list);
  draw();
  input.focus();
}

export function editClasses() {
  if (isBusy()) return;
  const list = h("div.editing");
  const problem = h("p.problem", { role: "alert" });

  async function change(action) {
    problem.textContent = (await act(action)) ?? "";
    draw();
    if (!list.contains(document.activeElement)) list.querySelector("input")?.focus();
  }

  function row({ name, count }, index) {
    const input = h("input", { value: name, maxLength: 200, "data-name": `name ${index}` });
    input.setAttribute("aria-label", `Name of ${name}`);
    const others = names().filter((other) => other !== name);
    const select = h(
      "select",
      { "aria-label": `Merge ${name} into`, disabled: !others.length },
      h("option", { value: "" }, "Merge into…"),
      others.map((other) => h("option", { value: other }, other)),
    );
    const apply = h("button", { type: "submit" });
    const intent = () => {
      if (select.value) return { action: "merge", name, to: select.value };
      if (input.value !== name) return { action: "rename", name, to: input.value };
      return count ? null : { action: "remove", name };
    };
    const update = () => {
      const words = { merge: "Merge", rename: "Rename", remove: "Remove" };
      apply.textContent = words[intent()?.action ?? "rename"];
      apply.className = intent() && intent().action !== "remove" ? "primary" : "";
      apply.disabled = !intent();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      const isStrayEnter = intent()?.action === "remove" && document.activeElement === input;
      if (intent() && !isStrayEnter) change(intent());
    };
    update();
    const counter = h("span.count", {}, number(count));
    return h("form", { oninput: update, onsubmit }, dot(name), input, counter, select, apply);
  }

  function draw() {
    const rows = app.state.classes.map(row);
    fill(list, rows.length ? rows : h("p.hint", {}, "There are no classes yet."));
  }

  draw();
  const note = h("p.hint", {}, "Type over a name to rename it. Each change can be undone.");
  const done = button("", "Done", "Esc", () => dismiss(box));
  const box = dialog("wide", "Edit classes", list, problem, h("div.closing", {}, note, done));
  list.querySelector("input")?.focus();
}
