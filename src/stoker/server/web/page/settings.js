// The settings form. The browser saves it, and it becomes a request's fields.

import { byId } from "./dom.js";
import { pickedModel } from "./model_picker.js";

const SETTINGS_KEY = "stoker.settings";
const ALTERNATIVES = 5;
const form = byId("settings-form");

const saved = JSON.parse(localStorage.getItem(SETTINGS_KEY)) ?? {};
for (const field of form.querySelectorAll("[name]")) field.value = saved[field.name] ?? field.value;
form.oninput = save;
form.onreset = () => setTimeout(save); // The event fires before the values change.
save();

function save() {
  localStorage.setItem(SETTINGS_KEY, JSON.stringify(Object.fromEntries(new FormData(form))));
  document.documentElement.dataset.theme = form.elements.theme.value;
}

export function systemMessages() {
  const content = form.elements.system.value.trim();
  return content ? [{ role: "system", content }] : [];
}

/** Throws if a setting is invalid. */
export function requestFields() {
  const fields = { logprobs: true, top_logprobs: ALTERNATIVES };
  for (const input of form.querySelectorAll("input")) {
    if (!input.validity.valid) throw new Error(`${labelOf(input)}: ${input.validationMessage}`);
    if (input.value) fields[input.name] = input.valueAsNumber;
  }
  const { thinking, tools, more } = form.elements;
  if (thinking.value) fields.thinking = thinking.value === "true";
  if (tools.value.trim()) {
    fields.tools = [parsed(tools)].flat().map((tool) => (tool?.function ? tool : { type: "function", function: tool }));
  }
  return { ...fields, ...(more.value.trim() && parsed(more)), model: pickedModel() };
}

const labelOf = (field) => field.labels[0].firstChild.textContent.trim();

function parsed(field) {
  try {
    const value = JSON.parse(field.value);
    if (value === null || typeof value !== "object") throw new Error("it is not an object");
    return value;
  } catch (error) {
    throw new Error(`${labelOf(field)}: ${error.message}`);
  }
}
