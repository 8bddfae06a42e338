// Small builders. Text only ever becomes text nodes, so no name can be read as markup.

export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("--")) element.style.setProperty(key, value);
    else if (key.includes("-")) element.setAttribute(key, value);
    else element[key] = value;
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat().filter((child) => child || child === 0);

export const byId = (id) => document.getElementById(id);

/** Replace an element's children. The keyboard's focus returns to the one of the same name. */
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.name;
  element.replaceChildren(...present(children));
  if (focused) element.querySelector(`[data-name="${CSS.escape(focused)}"]`)?.focus();
}

export function button(kind, text, key, onclick, properties = {}) {
  const own = { type: "button", onclick, "data-name": text, ...properties };
  return h(kind ? `button.${kind}` : "button", own, text, key && h("kbd", {}, key));
}

export const number = (value) => value.toLocaleString("en");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** A model is never certain, so this stops at 99%. */
export const percent = (share) => `${Math.min(99, Math.round(100 * share))}%`;

export function message(title, text, ...extras) {
  return h("div.message", {}, h("h2", {}, title), text && h("p", {}, text), ...extras);
}

export const waiting = (title, text, ...extras) =>
  h("div.message", {}, h("div.spinner"), ...message(title, text, ...extras).children);

export function picture(image, size, properties = {}) {
  const element = h("img", { alt: image.name, draggable: false, ...properties });
  element.onerror = () => element.replaceWith(h("span.broken", {}, "This image cannot be shown."));
  element.src = `images/${image.id}/${size}`;
  return element;
}
