// The two lists of the Models dialog: the models on the server, and those that can be pulled.

import { request } from "./api.js";
import { button, copyButton, el, rebuild } from "./dom.js";
import { allModels, canChat, pickedModel, refreshQuietly } from "./model_picker.js";
import { pulls } from "./pulls.js";

const STATES = { unloaded: "Not loaded", loading: "Loading", loaded: "Loaded", unloading: "Unloads when its requests end" };
const KINDS = { adapter: "Adapter", preset: "Preset" };
const TASKS = { embed: "Embedding model", rerank: "Reranking model", transcribe: "Speech model" };
const LOAD = { doing: "Loading", done: "Loaded", method: "POST", path: "v1/models/load" };
const UNLOAD = { doing: "Unloading", done: "Unloaded", method: "POST", path: "v1/models/unload" };
const DELETE = { doing: "Deleting", done: "Deleted", method: "DELETE", path: "api/delete" };

/** `suggestions` is always the reply of /v1/suggested_models, which also says what this key may do. */
export const mayDownload = (suggestions) => suggestions.admin && suggestions.downloads_allowed;

/** Lists the server's models, and loads, unloads and deletes them. */
export class ModelList {
  node = el("ul", { class: "entries", "aria-label": "Models on this server" });
  #suggestions = {};
  #doing = new Map(); // What is being done to a model, by its id.
  #errors = new Map();
  #actions;

  /** `actions` has `use(id)`, and `say(text)` for the outcome of an action. */
  constructor(actions) {
    this.#actions = actions;
  }

  show(suggestions = this.#suggestions) {
    this.#suggestions = suggestions;
    const listed = allModels() ?? [];
    const bases = listed.filter((model) => !listed.some(({ id }) => id === model.parent));
    redraw(this.node, bases.map((model) => this.#item(model)));
  }

  clearErrors() {
    this.#errors.clear();
  }

  #item(model) {
    const children = childrenOf(model).map((child) => this.#item(child));
    const loadError = model.kind === "model" && model.last_error && `The last load failed: ${model.last_error}`;
    const error = this.#errors.get(model.id) ?? loadError;
    return el("li", { "aria-current": model.id === pickedModel() && "true", "data-status": model.status },
      entry(model.id, [this.#details(model), error && errorLine(error)], this.#buttons(model)),
      children.length > 0 && el("ul", { "aria-label": `Based on ${model.id}` }, children));
  }

  #details({ id, kind, status, size, memory, fits, runtime, device, capabilities }) {
    if (kind !== "model") return details(KINDS[kind], this.#doing.get(id));
    const task = capabilities.map((name) => TASKS[name]).find(Boolean);
    const limit = this.#suggestions.memory_limit;
    const needs = `needs ${formatSize(memory)} of memory`;
    return [
      details(this.#doing.get(id) ?? STATES[status], task, `${formatSize(size)} on disk`, runtime && `${runtime} runtime`, device),
      fits ? details(`Fits: ${needs}`) : errorLine(`Does not fit: ${needs}`, limit != null && `, but ${formatSize(limit)} is available`),
    ];
  }

  #buttons(model) {
    const { id, kind, status, fits, deletable } = model;
    const { admin } = this.#suggestions;
    const busy = this.#doing.has(id);
    const isLoaded = status === "loaded" || status === "unloading";
    const isChanging = status === "loading" || status === "unloading";
    const toggle = (label, change) => action(label, id, () => this.#run(id, change), { slot: "load", busy: busy || isChanging });
    const mayDelete = kind === "preset" ? admin : deletable && mayDownload(this.#suggestions);
    return [
      canChat(model) && (fits || isLoaded) && action("Use", id, () => this.#actions.use(id)),
      admin && kind === "model" && (isLoaded ? toggle("Unload", UNLOAD) : fits && toggle("Load", LOAD)),
      mayDelete && action("Delete", id, () => this.#delete(model), { busy }),
    ];
  }

  #delete(model) {
    const { id, kind, size } = model;
    const names = childrenOf(model).map((child) => child.id);
    const question = kind === "preset"
      ? `Delete the preset ${id}? Its model stays.`
      : `Delete ${id} (${formatSize(size)}) from the server's disk? Chats stay.`;
    if (confirm(names.length ? `${question} These will stop working: ${names.join(", ")}.` : question)) this.#run(id, DELETE);
  }

  async #run(id, change) {
    this.#doing.set(id, change.doing);
    this.#errors.delete(id);
    this.show();
    const error = await request(change.method, change.path, { model: id }).then(() => null, (error) => error);
    await refreshQuietly(); // The dialog's next refresh reports it.
    const model = allModels().find((model) => model.id === id);
    // The server lists a load's failure until a load succeeds, so a copy here would outlast it.
    if (error && !(change === LOAD && error.status && model?.last_error)) this.#errors.set(id, error.message);
    this.#doing.delete(id);
    this.show();
    this.#actions.say(error?.message ?? (model?.status === "unloading" ? `${id}: ${STATES.unloading}` : `${change.done} ${id}`));
  }
}

const childrenOf = ({ id }) => allModels().filter((model) => model.parent === id && model.id !== id);

/** Lists the pulls of names that the user typed, and then the suggested models. */
export class PullList {
  #typed = el("ul", { class: "entries", "aria-label": "Pulls" });
  #suggested = el("ul", { class: "entries", "aria-label": "Suggested models" });
  #advice = el("p", { class: "hint" });
  node = el("div", { class: "pulls" }, this.#typed, this.#advice, this.#suggested);

  constructor() {
    pulls.addEventListener("progress", () => this.#showProgress());
  }

  show(suggestions) {
    const item = (model) => pullItem(model, mayDownload(suggestions));
    const typed = pulls.all.filter(({ name }) => !suggestions.data.some(({ id }) => id === name));
    redraw(this.#typed, typed.map(({ name }) => item({ id: name })));
    redraw(this.#advice, advice(suggestions));
    redraw(this.#suggested, suggestions.data.map(item));
    this.#showProgress();
  }

  /** Only the figures change, so that a click on Cancel is not lost. */
  #showProgress() {
    for (const node of this.node.querySelectorAll("[data-pull]")) {
      const { completed, total, running, status, error } = pulls.named(node.dataset.pull);
      const [bar, text] = node.children;
      const bytes = total > 0 && `${formatSize(completed)} of ${formatSize(total)}`;
      if (total) bar.value = completed / total;
      bar.hidden = !total && !running;
      node.hidden = !total && Boolean(error);
      text.textContent = [running ? status : "Stopped", bytes].filter(Boolean).join(" · ") || "Starting";
    }
  }
}

/** Only a suggested model has a description, a size and memory. */
function pullItem({ id, description, size, memory }, isAllowed) {
  const pull = pulls.named(id);
  const command = `stoker pull ${id}`;
  const lines = [
    description && [el("p", {}, description), details(`${formatSize(size)} to download`, `needs ${formatSize(memory)} of memory`)],
    pull?.error && errorLine(pull.error),
    pull && el("div", { "data-pull": id }, el("progress", { "aria-label": `Pulling ${id}` }), details()),
    description && !isAllowed && el("code", {}, command),
  ];
  const start = (label) => isAllowed && action(label, id, () => pulls.start(id), { slot: "pull" });
  let buttons = start("Pull") || copyButton(command, `Copy ${command}`);
  if (pull?.running) buttons = action("Cancel", id, () => pulls.cancel(id), { slot: "pull" });
  else if (pull) buttons = [start(pull.error && !pull.total ? "Try again" : "Resume"), discardButton(id, isAllowed)];
  return el("li", {}, entry(id, lines, buttons));
}

function discardButton(name, isAllowed) {
  if (!isAllowed || !pulls.canDiscard(name)) return action("Dismiss", name, () => pulls.dismiss(name));
  return action("Discard", name, () => confirm(`Delete what has been downloaded of ${name}?`) && pulls.discard(name));
}

function advice({ admin, downloads_allowed: allowed, data }) {
  const code = (text) => el("code", {}, text);
  if (admin && allowed) return data.length ? ["Suggested models that fit the server's memory and disk:"] : [];
  const flag = ["a server started with ", code("--allow-downloads")];
  const needs = admin ? flag : ["an admin key", ...(allowed ? [] : [" and ", ...flag])];
  const command = data.length ? ["one of these commands"] : [code("stoker pull ORG/NAME")];
  return ["To pull or delete models here, you need ", ...needs, ". Or run ", ...command, " on the server's machine."];
}

/** Writes a size as the server's messages do. */
const formatSize = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

const details = (...texts) => el("p", { class: "hint" }, texts.filter(Boolean).join(" · "));
const errorLine = (...texts) => el("p", { class: "error" }, texts);

const entry = (name, lines, buttons) =>
  el("div", { class: "entry" }, el("div", {}, el("strong", {}, name), lines), el("div", { class: "row" }, buttons));

/**
 * A button that acts on the model `name`. If it is replaced, the focus moves to the button with the same `slot`.
 * A `busy` one is not disabled, because that would drop the focus.
 */
function action(label, name, act, { slot = label, busy = false } = {}) {
  return button(label, () => busy || act(), {
    class: null,
    "aria-label": `${label} ${name}`,
    "aria-disabled": busy && "true",
    "data-focus": `${slot} ${name}`,
  });
}

const lastDrawn = new WeakMap();

/** Does nothing if the nodes are the same as last time, so that a refresh disturbs no click, selection or screen reader. */
export function redraw(parent, nodes) {
  const markup = nodes.map((node) => node.outerHTML ?? node).join("");
  if (markup === lastDrawn.get(parent)) return;
  lastDrawn.set(parent, markup);
  const hadFocus = parent.contains(document.activeElement);
  rebuild(parent, nodes);
  if (hadFocus && !parent.contains(document.activeElement)) parent.closest("[tabindex]").focus({ preventScroll: true });
}
