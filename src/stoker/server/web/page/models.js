// The model picker.

import { call } from "./api.js";
import { byId, el, patch } from "./dom.js";

const NAME = "stoker.model";
const picker = byId("model");
let models = [];

picker.onchange = () => localStorage.setItem(NAME, picker.value);

export async function refreshModels() {
  models = (await call("GET", "v1/models")).data.filter((model) => model.capabilities.includes("generate"));
  const wanted = picker.value || localStorage.getItem(NAME);
  const options = models.map(({ id }) => el("option", { value: id }, id));
  patch(picker, options.length ? options : [el("option", { value: "" }, "No chat model is offered")]);
  pickModel(wanted);
}

export function pickModel(id) {
  if (models.some((model) => model.id === id)) picker.value = id;
}

export const pickedModel = () => picker.value;

/** Whether a model sees is known only once it has loaded. Until then, the server decides. */
export function maySee() {
  const model = models.find(({ id }) => id === picker.value);
  return model?.status !== "loaded" || model.capabilities.includes("images");
}
