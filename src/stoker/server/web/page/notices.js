// Telling the user what has no place in the transcript.

import { button, byId, el } from "./dom.js";

export function warn(message) {
  byId("notice").replaceChildren(el("span", {}, message), button("Dismiss", clearWarning));
}

export const clearWarning = () => byId("notice").replaceChildren();

/** For screen readers alone. */
export function announce(message) {
  byId("spoken").textContent = message;
}
