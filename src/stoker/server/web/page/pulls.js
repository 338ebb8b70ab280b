// This tab's pulls. They go on while the dialog is closed, and can be resumed after a reload.

import { linesOf, request, server, UNREACHABLE } from "./api.js";
import { allModels, modelNamed, models, refreshQuietly } from "./model_picker.js";

const PULLS_KEY = "stoker.pulls";

/**
 * A pull is `{name, isNew, running, status, completed, total, error}`, where `isNew` says that the model was not offered
 * when the pull began. One that has succeeded is dropped.
 */
class Pulls extends EventTarget {
  #byName = new Map((JSON.parse(sessionStorage.getItem(PULLS_KEY)) ?? []).map((pull) => [pull.name, pull]));
  #aborts = new Map();

  constructor() {
    super();
    // A terminal or another tab may finish what this tab began.
    models.addEventListener("change", () => {
      for (const { name, isNew } of this.all) if (isNew && modelNamed(name)) this.dismiss(name);
    });
    server.addEventListener("reachable", () => {
      for (const pull of this.all) if (pull.error === UNREACHABLE) pull.error = null;
      this.#emit("change");
    });
  }

  get all() {
    return [...this.#byName.values()];
  }

  named(name) {
    return this.#byName.get(name);
  }

  /** Starts or resumes a pull, unless it is running. */
  async start(name) {
    if (this.#aborts.has(name)) return;
    const abort = new AbortController();
    const pull = { name, isNew: !modelNamed(name), completed: 0, total: 0, ...this.named(name) };
    Object.assign(pull, { running: true, status: "", error: null });
    this.#byName.set(name, pull);
    this.#aborts.set(name, abort);
    this.#emit("change", pull);
    try {
      await this.#download(pull, abort.signal);
      await refreshQuietly(); // The pull has succeeded all the same.
      this.#byName.delete(name);
    } catch (error) {
      if (!abort.signal.aborted) pull.error = error.message;
    }
    pull.running = false;
    this.#aborts.delete(name);
    this.#emit("change", pull);
    if (pull.error || !this.named(name)) this.#emit("ended", pull);
  }

  cancel(name) {
    this.#aborts.get(name)?.abort();
  }

  /** Forgets a pull that is not running. */
  dismiss(name) {
    if (!this.#aborts.has(name) && this.#byName.delete(name)) this.#emit("change");
  }

  /** Whether a pull has left files that are safe to delete. Deleting by its name would also take a complete model. */
  canDiscard(name) {
    const repositories = allModels()?.map(({ id }) => id.split(/[:@]/)[0].toLowerCase());
    return this.named(name).total > 0 && repositories?.every((one) => !name.toLowerCase().includes(one));
  }

  /** Deletes the partial files of a pull that is not running, and forgets it. */
  async discard(name) {
    const pull = this.named(name);
    try {
      await request("DELETE", "api/delete", { model: name });
    } catch (error) {
      if (error.status !== 404) {
        pull.error = error.message;
        return this.#emit("change", pull);
      }
    }
    this.dismiss(name);
  }

  async #download(pull, signal) {
    const files = new Map();
    const sum = (field) => [...files.values()].reduce((bytes, file) => bytes + (file[field] ?? 0), 0);
    for await (const line of linesOf(await request("POST", "api/pull", { model: pull.name }, signal))) {
      if (line.status === "success") return;
      if (line.digest) {
        files.set(line.digest, line);
        Object.assign(pull, { completed: sum("completed"), total: sum("total") });
      }
      // "pulling manifest" is only Ollama's way to say that a pull has begun.
      pull.status = line.digest || line.status === "pulling manifest" ? "" : line.status;
      this.#emit("progress", pull);
    }
    throw new Error("The connection ended before the pull did");
  }

  /** The types are "change", "progress", and "ended" for a pull that has succeeded or failed. */
  #emit(type, detail) {
    // An error is not kept, because leaving the page can cause one.
    sessionStorage.setItem(PULLS_KEY, JSON.stringify(this.all.map((pull) => ({ ...pull, running: false, error: null }))));
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

export const pulls = new Pulls();
