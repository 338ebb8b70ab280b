// Shows the pulls, and the suggested models that could be pulled.

import { copyButton, el } from "./dom.js";
import { action, entry, facts, size, update } from "./models_parts.js";
import { pulls } from "./models_pull.js";

export const mayPull = (offers) => offers.admin && offers.downloads_allowed;

export class OffersView {
  #typed = el("ul", { class: "entries", "aria-label": "Pulls" });
  #suggested = el("ul", { class: "entries", "aria-label": "Suggested models" });
  #needs = el("p", { class: "hint" });
  node = el("div", { class: "offers" }, this.#typed, this.#needs, this.#suggested);

  constructor() {
    pulls.addEventListener("progress", () => this.#showProgress());
  }

  /** `offers` is the reply of /v1/models/suggestions. */
  show(offers) {
    const suggested = offers.data.map((model) => model.id);
    const typed = pulls.all.filter(({ name }) => !suggested.includes(name)).map(({ name }) => ({ id: name }));
    update(this.#needs, whatIsNeeded(offers));
    update(this.#typed, typed.map((model) => item(model, mayPull(offers))));
    update(this.#suggested, offers.data.map((model) => item(model, mayPull(offers))));
    this.#showProgress();
  }

  /** Only the figures change, so that a click on Cancel is not lost. */
  #showProgress() {
    for (const node of this.node.querySelectorAll("[data-pull]")) {
      const { completed, total, running, status, error } = pulls.named(node.dataset.pull);
      const [bar, text] = node.children;
      const bytes = total > 0 && `${size(completed)} of ${size(total)}`;
      if (total) bar.value = completed / total;
      bar.hidden = !total && !running;
      node.hidden = !total && Boolean(error);
      text.textContent = [running ? status : "Stopped", bytes].filter(Boolean).join(" · ") || "Starting";
    }
  }
}

function item({ id, description, size: bytes, memory }, mayPull) {
  const pull = pulls.named(id);
  const command = `stoker pull ${id}`;
  const lines = [
    description && [el("p", {}, description), facts(`${size(bytes)} to download`, `needs ${size(memory)} of memory`)],
    pull?.error && el("p", { class: "error" }, pull.error),
    pull && el("div", { "data-pull": id }, el("progress", { "aria-label": `Pulling ${id}` }), facts()),
    description && !mayPull && el("code", {}, command),
  ];
  const start = (label) => mayPull && action(label, id, () => pulls.start(id), { slot: "pull" });
  let buttons = start("Pull") || copyButton(command, `Copy ${command}`);
  if (pull?.running) buttons = action("Cancel", id, () => pulls.cancel(id), { slot: "pull" });
  else if (pull) buttons = [start(pull.error && !pull.total ? "Try again" : "Resume"), giveUp(pull, mayPull)];
  return el("li", {}, entry(id, lines, buttons));
}

function giveUp({ name }, mayDelete) {
  if (!mayDelete || !pulls.hasLeftovers(name)) return action("Dismiss", name, () => pulls.dismiss(name));
  return action("Discard", name, () => confirm(`Delete what has been downloaded of ${name}?`) && pulls.discard(name));
}

function whatIsNeeded({ admin, downloads_allowed: allowed, data }) {
  const code = (text) => el("code", {}, text);
  if (admin && allowed) return data.length ? ["These fit the server's memory and disk."] : [];
  const flag = ["a server started with ", code("--allow-downloads")];
  const needs = admin ? flag : ["an admin key", ...(allowed ? [] : [" and ", ...flag])];
  const command = data.length ? ["one of these commands"] : [code("stoker pull ORG/NAME")];
  return ["To pull or delete models here, you need ", ...needs, ". Or run ", ...command, " on the server's machine."];
}
