// The side panels. In a narrow window, an open panel replaces the chat.

import { byId } from "./dom.js";

const narrow = matchMedia("(max-width: 60rem)");
const toggles = document.querySelectorAll("header [aria-controls]");
const SHARES_SIDE = { settings: "activity", activity: "settings" };

export function startPanels() {
  for (const toggle of toggles) {
    const id = toggle.getAttribute("aria-controls");
    toggle.onclick = () => (byId(id).hidden ? openPanel(id) : set(id, false));
  }
  narrow.onchange = arrange;
  arrange();
}

export function openPanel(id) {
  revealChat();
  if (SHARES_SIDE[id]) set(SHARES_SIDE[id], false);
  set(id, true);
  byId(id).querySelector("a, textarea")?.focus();
}

export function revealChat() {
  if (narrow.matches) for (const toggle of toggles) set(toggle.getAttribute("aria-controls"), false);
}

function arrange() {
  set("chats", !narrow.matches);
  set("settings", false);
  set("activity", matchMedia("(min-width: 75rem)").matches);
}

function set(id, isOpen) {
  byId(id).hidden = !isOpen;
  document.querySelector(`[aria-controls=${id}]`).setAttribute("aria-expanded", isOpen);
}
