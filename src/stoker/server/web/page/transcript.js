// Lays out a chat: the stored turns of the branch in view, the unstored turns, and the open forms.

import { arrange, byId, el, keepingFocus, Memo } from "./dom.js";
import { allModels, canChat } from "./model_picker.js";
import { noModelView } from "./models.js";
import { resultsOf, TurnForm } from "./turn_form.js";
import { isUnfinished, TurnView } from "./turn_view.js";
import { UnstoredView } from "./unstored_view.js";

export class Transcript {
  #scroller = byId("scroller");
  #chat = null;
  #views = null;
  #pending = null; // The pending turn's view.
  #frame = null;
  #actions;

  /** `actions` has `send(turn)` and `fork(rid)`. */
  constructor(actions) {
    this.#actions = { ...actions, edit: (id, form) => this.#edit(id, form), redraw: () => this.show(this.#chat) };
  }

  show(chat) {
    const isAnother = chat !== this.#chat;
    const toEnd = isAnother || (chat.live && !this.#pending);
    if (isAnother) [this.#chat, this.#views, this.#pending] = [chat, new Memo(), null];
    const root = byId("transcript");
    this.#autoScroll(() => keepingFocus(root, () => arrange(root, this.#nodes())), toEnd);
    this.#views.dropUnused();
  }

  showProgress() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      if (this.#chat.live) this.#autoScroll(() => this.#pending?.showReply(this.#chat.live.turn));
    });
  }

  /** A form or a failed turn whose place is not in view comes last, so that nothing the user wrote is hidden. */
  #nodes() {
    const chat = this.#chat;
    const { path, pending, tree } = chat;
    const forms = new Map(chat.forms);
    const failed = new Set(chat.unstored.filter(({ id }) => id !== pending?.id));
    const placeForm = (name, blank) => (forms.delete(name) || blank ? this.#form(name, blank).show({ isInPlace: true }) : null);
    const placeUnstored = (turn) => {
      failed.delete(turn);
      return this.#unstored(turn).show(turn, placeForm(`edit/${turn.id}`));
    };
    const failedAfter = (rid) => [...failed].filter(({ after }) => (tree.get(after)?.rid ?? null) === rid).map(placeUnstored);

    const nodes = failedAfter(null);
    path.forEach((turn, depth) => {
      const isLast = !pending && depth === path.length - 1;
      const edited = turn.parts.find(({ rid }) => forms.has(`edit/${rid}`));
      const awaitsResults = isLast && !isUnfinished(turn) && turn.reply.tool_calls?.length > 0;
      const edit = edited && placeForm(`edit/${edited.rid}`);
      const results = awaitsResults && placeForm(`results/${turn.rid}`, resultsOf(turn));
      nodes.push(this.#stored(turn).show(turn, { depth, isLast, edit, results }), ...failedAfter(turn.rid));
    });
    nodes.push(...[...failed].map(placeUnstored));
    if (pending) nodes.push(placeUnstored(pending));
    this.#pending = pending && this.#unstored(pending);
    nodes.push(...[...forms.keys()].map((name) => this.#form(name).show({ isInPlace: false })));
    if (nodes.length || !chat.isLoaded) return nodes;
    return [allModels()?.some(canChat) === false ? noModelView() : this.#views.get("welcome", welcome)];
  }

  /** A reply that has just been stored keeps its nodes, with any selection or open reasoning. */
  #stored({ rid }) {
    const streamed = rid === this.#pending?.rid ? this.#pending.body : undefined;
    return this.#views.get(rid, () => new TurnView(this.#chat, this.#actions, streamed));
  }

  #unstored({ id }) {
    return this.#views.get(id, () => new UnstoredView(this.#chat, this.#actions));
  }

  /** An edit of an unstored turn is sent in that turn's place. */
  #form(name, blank) {
    const chat = this.#chat;
    const send = (turn) => {
      const { id, reply } = chat.unstored.find((one) => name === `edit/${one.id}`) ?? {};
      return this.#actions.send({ ...turn, id, reply });
    };
    return this.#views.get(name, () => new TurnForm(chat, name, blank ?? chat.form(name), send));
  }

  #edit(id, form) {
    this.#chat.setForm(`edit/${id}`, form);
    this.#form(`edit/${id}`).focus();
  }

  /** Applies a change and keeps the end in view, unless the user has scrolled up. */
  #autoScroll(change, toEnd = false) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    change();
    if (toEnd || scrollHeight - scrollTop - clientHeight < 40) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}

function welcome() {
  return el("div", { class: "welcome" },
    el("img", { src: "web/icon.svg", alt: "" }),
    el("h2", {}, "Start a chat"),
    el("p", { class: "hint" }, "It is stored on this server. Edit a message or regenerate a reply to make a branch."));
}
