// The settings form. The browser saves it, and it becomes a request's fields.

import { byId, clearWarning } from "./dom.js";
import { save } from "./storage.js";
import { EMPTY_DRAFT } from "./messages.js";

const SETTINGS_KEY = "stoker.settings";
const ALTERNATIVES = 5;
const form = byId("settings-form");

form.oninput = onChange;
form.onreset = () => setTimeout(onChange); // The event fires before the values change.
addEventListener("storage", ({ key }) => key === SETTINGS_KEY && restore());
restore();

function restore() {
  const saved = JSON.parse(localStorage.getItem(SETTINGS_KEY)) ?? {};
  for (const field of form.querySelectorAll("[name]")) field.value = saved[field.name] ?? field.value;
  document.documentElement.dataset.theme = form.elements.theme.value;
}

function onChange() {
  save(SETTINGS_KEY, JSON.stringify(Object.fromEntries([...form.querySelectorAll("[name]")].map(({ name, value }) => [name, value]))));
  document.documentElement.dataset.theme = form.elements.theme.value;
  clearWarning("settings");
}

export function systemDrafts() {
  const text = form.elements.system.value;
  return text.trim() ? [{ ...EMPTY_DRAFT, role: "system", text }] : [];
}

/** Throws an error whose cause is "settings" if one is invalid. */
export function requestFields() {
  const fields = { logprobs: true, top_logprobs: ALTERNATIVES };
  for (const input of form.querySelectorAll("input")) {
    if (!input.validity.valid) throw invalid(input, input.validationMessage);
    if (input.value) fields[input.name] = input.valueAsNumber;
  }
  const { thinking, tools, more } = form.elements;
  if (thinking.value) fields.thinking = thinking.value === "true";
  if (tools.value.trim()) {
    fields.tools = [parsed(tools)].flat().map((tool) => (tool?.function ? tool : { type: "function", function: tool }));
  }
  return { ...fields, ...(more.value.trim() && parsed(more)) };
}

const invalid = (field, why) => new Error(`${field.labels[0].firstChild.textContent.trim()}: ${why}`, { cause: "settings" });

function parsed(field) {
  try {
    const value = JSON.parse(field.value);
    if (value === null || typeof value !== "object") throw new Error("it is not an object");
    return value;
  } catch (error) {
    throw invalid(field, error.message);
  }
}
