// The choice of a chat model, which the browser remembers.

import { call } from "./api.js";
import { byId, el, patch } from "./dom.js";

const MODEL_KEY = "stoker.model";
const picker = byId("model");
let models = [];

picker.onchange = () => localStorage.setItem(MODEL_KEY, picker.value);

export async function refreshModels() {
  models = (await call("GET", "v1/models")).data.filter((model) => model.capabilities.includes("generate"));
  const wanted = picker.value || localStorage.getItem(MODEL_KEY);
  const options = models.map(({ id }) => el("option", { value: id }, id));
  patch(picker, options.length ? options : [el("option", { value: "" }, "No chat model is offered")]);
  pickModel(wanted);
}

export const pickedModel = () => picker.value;

export function pickModel(id) {
  if (models.some((model) => model.id === id)) picker.value = id;
}

/** Image support is known only once a model has loaded. Until then, the server decides. */
export function mayTakeImages() {
  const model = models.find(({ id }) => id === picker.value);
  return model?.status !== "loaded" || model.capabilities.includes("images");
}
