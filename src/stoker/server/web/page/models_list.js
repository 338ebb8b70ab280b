// Lists the server's models, and loads, unloads and deletes them.

import { request } from "./api.js";
import { el } from "./dom.js";
import { allModels, canChat, pickedModel, refreshModels } from "./model_picker.js";
import { action, entry, facts, size, update } from "./models_parts.js";

const STATES = { unloaded: "Not loaded", loading: "Loading", loaded: "Loaded", unloading: "Unloads when its requests end" };
const KINDS = { adapter: "Adapter", preset: "Preset" };
const TASKS = { embed: "Embedding model", rerank: "Reranking model" };

export class ModelList {
  node = el("ul", { class: "entries", "aria-label": "Models on this server" });
  #offers = {};
  #doing = new Map(); // What is being done to a model, by its id.
  #errors = new Map();
  #actions;

  /** `actions` has `use(id)`, and `say(text)` for the outcome of an action. */
  constructor(actions) {
    this.#actions = actions;
  }

  /** `offers` is the reply of /v1/models/suggestions, which says what this key may do. */
  show(offers = this.#offers) {
    this.#offers = offers;
    const listed = allModels() ?? [];
    const bases = listed.filter((model) => !listed.some(({ id }) => id === model.parent));
    update(this.node, bases.map((model) => this.#item(model)));
  }

  clearErrors() {
    this.#errors.clear();
  }

  #item(model) {
    const children = childrenOf(model).map((child) => this.#item(child));
    const error = this.#errors.get(model.id) ?? (!KINDS[model.kind] && model.last_error && `The last load failed: ${model.last_error}`);
    const lines = [this.#facts(model), error && el("p", { class: "error" }, error)].filter(Boolean);
    return el("li", { "aria-current": model.id === pickedModel() && "true", "data-status": model.status },
      entry(model.id, lines, this.#buttons(model)),
      children.length > 0 && el("ul", { "aria-label": `Based on ${model.id}` }, children));
  }

  #facts({ id, kind, status, size: bytes, memory, fits, runtime, device, capabilities }) {
    if (KINDS[kind]) return facts(KINDS[kind], this.#doing.get(id));
    const task = capabilities.map((name) => TASKS[name]).find(Boolean);
    const limit = this.#offers.memory_limit;
    return [
      facts(this.#doing.get(id) ?? STATES[status], task, `${size(bytes)} on disk`, runtime && `${runtime} runtime`, device),
      fits
        ? facts(`Fits: needs ${size(memory)} of memory`)
        : el("p", { class: "error" }, `Does not fit: needs ${size(memory)} of memory`, limit != null && `, but ${size(limit)} is available`),
    ];
  }

  #buttons(model) {
    const { id, kind, status, fits } = model;
    const { admin, downloads_allowed: allowed } = this.#offers;
    const busy = this.#doing.has(id);
    const change = (label, act) => action(label, id, act, { slot: "load", busy: busy || status.endsWith("ing") });
    const load = () => this.#run(id, "Loading", "Loaded", "POST", "v1/models/load");
    const unload = () => this.#run(id, "Unloading", "Unloaded", "POST", "v1/models/unload");
    const isLoaded = status === "loaded" || status === "unloading";
    return [
      canChat(model) && (fits || isLoaded) && action("Use", id, () => this.#actions.use(id)),
      admin && kind === "model" && (isLoaded ? change("Unload", unload) : fits && change("Load", load)),
      admin && (kind === "preset" || (kind === "model" && allowed)) && action("Delete", id, () => this.#delete(model), { busy }),
    ];
  }

  #delete(model) {
    const { id, kind, size: bytes } = model;
    const names = childrenOf(model).map((child) => child.id);
    const question = kind === "preset"
      ? `Delete the preset ${id}? Its model stays.`
      : `Delete ${id} (${size(bytes)}) from the server's disk? Chats stay.`;
    if (!confirm(names.length ? `${question} These will stop working: ${names.join(", ")}.` : question)) return;
    this.#run(id, "Deleting", "Deleted", "DELETE", "api/delete");
  }

  async #run(id, doing, done, method, path) {
    this.#doing.set(id, doing);
    this.#errors.delete(id);
    this.show();
    const error = await request(method, path, { model: id }).then(() => null, (error) => error);
    await refreshModels().catch(() => {}); // The dialog's next refresh reports it.
    const model = allModels().find((model) => model.id === id);
    // The server lists a load's failure until a load succeeds, so a copy here would outlast it.
    if (error && !(doing === "Loading" && error.status && model?.last_error)) this.#errors.set(id, error.message);
    this.#doing.delete(id);
    this.show();
    this.#actions.say(error?.message ?? (model?.status === "unloading" ? `${id}: ${STATES.unloading}` : `${done} ${id}`));
  }
}

const childrenOf = ({ id }) => allModels().filter((model) => model.parent === id && model.id !== id);
