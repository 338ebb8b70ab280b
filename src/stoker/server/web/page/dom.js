// Builds DOM nodes and shows notices. Strings always become text nodes.

export const byId = (id) => document.getElementById(id);

/** An attribute that starts with "on" is a listener. Attributes and children that are null or false are left out. */
export const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const button = (label, onclick, attributes) =>
  el("button", { type: "button", class: "quiet", onclick, ...attributes }, label);

const isPresent = (value) => value != null && value !== false;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (isPresent(value)) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (isPresent(child)) node.append(child);
  return node;
}

/** Replaces only the children that differ, so that a selection or the focus survives in the others. */
export function patch(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

/** Makes these nodes the children. One that already is a child stays attached, and so keeps its focus and scrolling. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes.filter(isPresent));
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else if (node.parentNode === parent && node.contains(document.activeElement)) next = node.nextSibling; // A move would blur it.
    else parent.insertBefore(node, next);
  }
}

/** Applies a change. If that removes the focused node, the focus moves to the one with the same `data-focus`. */
export function keepingFocus(parent, change) {
  const name = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  change();
  if (name) parent.querySelector(`[data-focus="${CSS.escape(name)}"]`)?.focus({ preventScroll: true });
}

export const rebuild = (parent, nodes) => keepingFocus(parent, () => parent.replaceChildren(...nodes));

/** Caches what was built for a key. `dropUnused` forgets the keys that were not asked for since its last call. */
export class Memo {
  #old = new Map();
  #used = new Map();

  get(key, build) {
    if (!this.#used.has(key)) this.#used.set(key, this.#old.get(key) ?? build());
    return this.#used.get(key);
  }

  dropUnused() {
    [this.#old, this.#used] = [this.#used, new Map()];
  }
}

export function onSubmit(action) {
  return (event) => {
    event.preventDefault();
    action();
  };
}

export function copyButton(text, label) {
  return button("Copy", async ({ target }) => {
    target.textContent = (await copy(text)) ? "Copied" : "Not copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  }, { "aria-label": label });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Plain HTTP from another machine has no Clipboard API.
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply, { once: true });
  return document.execCommand("copy");
}

let notice = {};

/** Shows a notice until it is dismissed or replaced, or `clearWarning` is called with its cause or its message. */
export function warn(message, cause = message) {
  if (message !== notice.message) byId("notice").replaceChildren(el("span", {}, message), button("Dismiss", () => clearWarning()));
  notice = { message, cause };
}

export function clearWarning(cause = notice.cause) {
  if (cause !== notice.cause && cause !== notice.message) return;
  notice = {};
  byId("notice").replaceChildren();
}
