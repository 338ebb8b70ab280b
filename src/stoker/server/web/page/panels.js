// The side panels. In a narrow window, an open panel replaces the chat.

import { byId } from "./dom.js";

const narrow = matchMedia("(max-width: 60rem)");
const toggleOf = (id) => document.querySelector(`[aria-controls=${id}]`);
const PANELS = ["chats", "settings", "activity"];
const SHARES_SIDE = { settings: "activity", activity: "settings" };

for (const id of PANELS) toggleOf(id).onclick = () => (byId(id).hidden ? openPanel(id) : set(id, false));
narrow.onchange = fitToWindow;
fitToWindow();

export function openPanel(id) {
  revealChat();
  if (SHARES_SIDE[id]) set(SHARES_SIDE[id], false);
  set(id, true);
  byId(id).querySelector("a, textarea")?.focus();
}

export function revealChat() {
  if (narrow.matches) for (const id of PANELS) set(id, false);
}

function fitToWindow() {
  set("chats", !narrow.matches);
  set("settings", false);
  set("activity", matchMedia("(min-width: 75rem)").matches);
}

function set(id, isOpen) {
  byId(id).hidden = !isOpen;
  toggleOf(id).setAttribute("aria-expanded", isOpen);
}
