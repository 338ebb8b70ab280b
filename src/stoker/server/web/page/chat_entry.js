// One chat in the list, with renaming, exporting and deleting. It keeps its nodes, so a refresh disturbs no typing or click.

import { announce, call, sessionPath } from "./api.js";
import { button, el, onSubmit, patch } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import { textOf, toDraft } from "./messages.js";
import { Tree } from "./tree.js";

const MAX_TITLE = 200;
const MAX_QUOTED = 100;
const DAY = { month: "short", day: "numeric" };
const TIME = { hour: "numeric", minute: "2-digit" };

const oneLine = (text) => text.replace(/\s+/g, " ").trim();

export class ChatEntry {
  #session;
  #list;
  #isBusy = false;

  #link = el("a");
  #toggle = button("⋯", () => this.#showActions(this.#actions.hidden), { title: "Rename or export" });
  #delete = button("×", () => this.#run(() => this.#confirmAndDelete()), { title: "Delete" });
  #row = el("div", { class: "entry" }, this.#link, this.#toggle, this.#delete);
  #actions = el("div", { class: "entry-actions", onkeydown: onEscape(() => this.closeActions()) },
    button("Rename", () => this.#startRename()),
    button("Export as Markdown", () => this.#export(exportMarkdown, this.#list.tipInView())),
    button("Export as JSON", () => this.#export(exportJson)));

  #input = el("input", { "aria-label": "Title", autocomplete: "off", dir: "auto", enterkeyhint: "done" });
  #form = el("form", {
    class: "entry",
    hidden: true,
    onsubmit: onSubmit(() => this.#saveTitle()),
    onkeydown: onEscape(() => this.#cancelRename()),
    onfocusout: (event) => this.#onFocusOut(event),
    // Safari does not focus a clicked button, so a click on Cancel would look like leaving the form.
    onmousedown: (event) => event.target !== this.#input && event.preventDefault(),
  }, this.#input,
    el("button", { class: "quiet", "aria-label": "Save title", title: "Save" }, "✓"),
    button("↩", () => this.#cancelRename(), { "aria-label": "Cancel renaming", title: "Cancel" }));

  #error = el("p", { class: "hint error", "aria-live": "assertive" });
  node = el("li", {}, this.#row, this.#form, this.#actions, this.#error);

  /** `list` has `tipInView()`, `closeActions()`, `onRenameEnded()` and `onGone()`. */
  constructor(list) {
    this.#list = list;
    this.#showActions(false);
  }

  get title() {
    return oneLine(this.#session.title ?? this.#session.preview ?? "") || "Untitled";
  }

  get isRenaming() {
    return !this.#form.hidden;
  }

  show(session, query, isCurrent) {
    this.#session = session;
    const { id, updated, forked_at: forkedAt, snippet, snippet_rid: rid } = session;
    this.#link.href = rid ? `#${id}/${rid}` : `#${id}`; // A match opens in its own branch.
    this.#link.title = this.title;
    this.#link.ariaCurrent = isCurrent ? "page" : null;
    const fork = this.title.match(/\((fork \d+)\)$/)?.[1] ?? "fork"; // A long title is cut before its number.
    patch(this.#link, [
      el("span", { dir: "auto" }, this.title),
      el("span", { class: "hint" }, when(updated), forkedAt && ` · ${fork}`),
      ...(snippet ? [el("span", { class: "hint snippet", dir: "auto" }, marked(snippet, query))] : []),
    ]);
    this.#toggle.ariaLabel = `Rename or export ${this.title}`;
    this.#delete.ariaLabel = `Delete ${this.title}`;
  }

  #showActions(isOpen) {
    if (isOpen) this.#list.closeActions();
    this.#actions.hidden = !isOpen;
    this.#toggle.ariaExpanded = isOpen;
    this.#error.textContent = "";
  }

  closeActions() {
    if (this.#actions.hidden) return;
    if (this.#actions.contains(document.activeElement)) this.#toggle.focus();
    this.#showActions(false);
  }

  /** Runs one action at a time, and shows its failure in the entry. */
  async #run(action) {
    if (this.#isBusy) return;
    this.#isBusy = this.#input.readOnly = true;
    this.#error.textContent = "";
    try {
      await action();
    } catch (error) {
      this.#error.textContent = error.status === 404 ? "This chat has been deleted" : error.message;
      if (error.status === 404) this.#list.onGone();
    }
    this.#isBusy = this.#input.readOnly = false;
  }

  #export(save, tip) {
    return this.#run(async () => {
      await save(this.#session.id, this.title, tip);
      this.closeActions();
    });
  }

  #startRename() {
    this.#input.value = this.#input.defaultValue = this.title;
    this.#form.hidden = false;
    this.#input.focus();
    this.#input.select();
    this.#row.hidden = true;
    this.#showActions(false);
  }

  /** Leaving the form saves the title. Leaving the window does not, since the form then stays the active element. */
  #onFocusOut({ relatedTarget }) {
    if (this.isRenaming && ![relatedTarget, document.activeElement].some((node) => this.#form.contains(node))) this.#saveTitle();
  }

  #saveTitle() {
    const title = this.#input.value.trim();
    return this.#run(async () => {
      const { length } = [...title];
      if (length > MAX_TITLE) throw new Error(`A title can have ${MAX_TITLE} characters, and this one has ${length}`);
      if (title !== this.#input.defaultValue) {
        const renamed = await call("PATCH", sessionPath(this.#session.id), { title });
        this.#session.title = renamed.title;
        announce("changed", renamed.id);
      }
      this.#endRename();
    });
  }

  #cancelRename() {
    if (!this.#isBusy) this.#endRename();
  }

  #endRename() {
    const hasFocus = this.#form.contains(document.activeElement);
    this.#row.hidden = false;
    this.#form.hidden = true;
    this.#error.textContent = "";
    if (hasFocus) this.#link.focus();
    this.#list.onRenameEnded();
  }

  async #confirmAndDelete() {
    const path = sessionPath(this.#session.id);
    const stored = await call("GET", path).catch((error) => {
      if (error.status !== 500) throw error; // A damaged chat cannot be read, but can be deleted.
    });
    if (!confirm(deletionQuestion(this.title, stored ?? this.#session))) return;
    await call("DELETE", path);
    this.#list.onGone();
  }
}

/** A chat and its forks may have the same title and beginning, so this says how the chat ends. */
function deletionQuestion(title, { turns = [], newest, updated, forked_at: forkedAt }) {
  const asked = new Tree(turns).path(newest).flatMap((turn) => turn.messages).findLast(({ role }) => role === "user");
  const last = asked ? oneLine(toDraft(asked).text || textOf(asked)) : "";
  const quoted = [...last.slice(0, 2 * MAX_QUOTED)].slice(0, MAX_QUOTED).join("");
  return [
    `Delete ${forkedAt ? "the fork " : ""}“${title}” and all its branches?\n`,
    `Last changed: ${when(updated)}`,
    last && `Last message: “${quoted}${quoted === last ? "" : "…"}”`,
    forkedAt ? "\nThe chat that it came from stays, and so do other forks." : "\nAny forks of it stay.",
  ].filter(Boolean).join("\n");
}

function onEscape(action) {
  return (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation(); // Escape also stops a reply.
    if (!event.isComposing) action();
  };
}

/** The server ignores more differences than a regular expression does, so a few matches get no mark. */
function marked(snippet, query) {
  const pattern = new RegExp(`(${oneLine(query).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");
  return snippet.split(pattern).map((part, index) => (index % 2 ? el("mark", {}, part) : part));
}

function when(seconds) {
  const date = new Date(1000 * seconds);
  return date.toLocaleString([], date.toDateString() === new Date().toDateString() ? TIME : { ...DAY, ...TIME });
}
