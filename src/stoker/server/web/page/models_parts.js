// The pieces that the views of models and of pulls share.

import { button, el, rebuild } from "./dom.js";

/** Writes a size as the server's messages do. */
export const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

export const facts = (...texts) => el("p", { class: "hint" }, texts.filter(Boolean).join(" · "));

/** A name, the lines about it, and its buttons. */
export const entry = (name, lines, buttons) =>
  el("div", { class: "entry" }, el("div", {}, el("strong", {}, name), lines), el("div", { class: "row" }, buttons));

/**
 * A button that acts on the model `name`. The focus passes to the next button that has the same `slot`.
 * A `busy` one is not disabled, because that would drop the focus.
 */
export function action(label, name, act, { slot = label, busy = false, primary = false } = {}) {
  return button(label, () => busy || act(), {
    class: primary && "primary",
    "aria-label": `${label} ${name}`,
    "aria-disabled": busy && "true",
    "data-focus": `${slot} ${name}`,
  });
}

const lastGiven = new WeakMap();

/** Leaves the children alone if it gets the same as last time, so that a refresh disturbs no click, selection or screen reader. */
export function update(parent, nodes) {
  const markup = nodes.map((node) => node.outerHTML ?? node).join("");
  if (markup === lastGiven.get(parent)) return;
  lastGiven.set(parent, markup);
  const hadFocus = parent.contains(document.activeElement);
  rebuild(parent, nodes);
  if (hadFocus && !parent.contains(document.activeElement)) parent.closest("[tabindex]").focus({ preventScroll: true });
}
