// The server's models, and the choice of a chat model, which the browser remembers.

import { call, server } from "./api.js";
import { byId, el, patch } from "./dom.js";

const MODEL_KEY = "stoker.model";
const picker = byId("model");
let listed = null; // It is null until the server has answered.
let picked = "";
let lastSent = 0; // Requests for the list are numbered, so that a late answer cannot replace a newer one.
let lastShown = 0;

/** Emits "change" when the list or the choice changes. */
export const models = new EventTarget();

export const allModels = () => listed;
export const canChat = (model) => model.capabilities.includes("generate");
const chatModels = () => listed?.filter(canChat) ?? [];

/** Returns undefined unless the server offers this chat model. */
export const modelNamed = (id) => chatModels().find((model) => model.id === id);

/** Returns the speech model to dictate with, if there is one. A loaded one is preferred, and then one that fits in memory. */
export function speechModel() {
  const offered = listed?.filter((model) => model.capabilities.includes("transcribe")) ?? [];
  return offered.find((model) => model.status === "loaded") ?? offered.find((model) => model.fits) ?? offered[0];
}

/** In an open chat, this may name a model that is no longer offered. It is empty if there is none to pick. */
export const pickedModel = () => picked;

export async function refreshModels() {
  const number = ++lastSent;
  const { data } = await call("GET", "v1/models");
  if (number < lastShown) return;
  lastShown = number;
  const isChatOpen = Boolean(location.hash);
  show(data, (offered) => (isChatOpen && picked) || offered);
}

/** Picks a chat's model, even one that is not offered. Without an id, as for a new chat, it picks one that is. */
export function pickModel(id) {
  show(listed, (offered) => id || offered);
}

/** Picks the model that the user chose, and remembers it. */
export function chooseModel(id) {
  pickModel(id);
  localStorage.setItem(MODEL_KEY, id); // It comes last, because it throws if the storage is full.
}

/** Image support is known only once a model has loaded. Until then, the server decides. */
export function mayTakeImages() {
  const model = modelNamed(picked);
  return model?.status !== "loaded" || model.capabilities.includes("images");
}

/** `choose` gets the id of the default among the offered models, and returns the id to pick. */
function show(list, choose) {
  const before = JSON.stringify([listed, picked]);
  listed = list;
  const usable = chatModels().find((model) => model.fits) ?? chatModels()[0];
  picked = choose((modelNamed(picked) ?? modelNamed(localStorage.getItem(MODEL_KEY)) ?? usable)?.id ?? "");
  if (!listed) return;
  const options = chatModels().map(({ id }) => el("option", { value: id }, id));
  if (!modelNamed(picked)) {
    const label = picked ? `Not offered: ${picked}` : "No chat model is offered";
    options.push(el("option", { value: picked, disabled: true }, label));
  }
  patch(picker, options);
  picker.value = picked;
  picker.classList.toggle("error", Boolean(picked) && !modelNamed(picked));
  if (before !== JSON.stringify([listed, picked])) models.dispatchEvent(new Event("change"));
}

/** For a refresh that the user did not ask for, whose failure is therefore not shown. */
export const refreshQuietly = () => refreshModels().catch(() => {});

picker.onchange = () => chooseModel(picker.value);
picker.onfocus = picker.onpointerenter = refreshQuietly;
addEventListener("focus", refreshQuietly);
server.addEventListener("reachable", refreshQuietly);
