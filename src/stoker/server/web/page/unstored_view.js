// Shows a turn that the server has not stored: one in progress, or one that failed.

import { arrange, button, copyButton, el, Memo } from "./dom.js";
import { messagesView, ReplyView } from "./message_view.js";
import { toDraft } from "./messages.js";
import { modelNamed } from "./model_picker.js";
import { editOf } from "./turn_form.js";

const PROGRESS_DELAY_MS = 500; // A shorter wait shows no progress.

export class UnstoredView {
  node = el("article");
  body = new ReplyView();
  rid = null;
  #bar = el("progress");
  #label = el("span");
  #progress = el("label", { class: "progress" }, this.#label, this.#bar);
  #memo = new Memo();
  #chat;
  #actions;

  constructor(chat, actions) {
    this.#chat = chat;
    this.#actions = actions;
  }

  /** `edit` is the node of its open form. */
  show(turn, edit) {
    const { busy, pending, tree } = this.#chat;
    const isPending = turn.id === pending?.id;
    const part = (name, state, build) => this.#memo.get(JSON.stringify([name, state]), build);
    const drafts = () => turn.drafts ?? tree.get(turn.resends)?.messages.map(toDraft) ?? [];
    const editButton = () => button("Edit", () => this.#actions.edit(turn.id, editOf(turn.parent, drafts())));
    // The messages are drawn again once their attachments, or the turn that they come from, have been read.
    const loaded = turn.drafts?.map(({ attachments }) => attachments.map(({ data }) => typeof data)) ?? Boolean(tree.get(turn.resends));
    const sent = part("messages", [turn.sent, loaded], () => messagesView(drafts(), editButton()));
    sent.lastChild.disabled = busy;
    this.node.ariaBusy = isPending ? "true" : null;
    this.showReply(turn);
    arrange(this.node, [
      edit ?? sent,
      this.body.node,
      isPending ? this.#progress : part("failure", [turn.sent, turn.error, busy], () => this.#failure(turn)),
    ]);
    this.#memo.dropUnused();
    return this.node;
  }

  showReply(turn) {
    const { live, pending, tree } = this.#chat;
    const isPending = turn.id === pending?.id;
    this.rid = turn.rid;
    const start = isPending && turn.continues ? tree.get(turn.resends)?.reply : null;
    this.body.show(isPending && live?.reply.hasText ? live.reply.message : (turn.reply ?? start ?? {}), isPending);
    const { text, value, max } = (isPending && progressOf(live)) || {};
    this.#progress.hidden = !text;
    this.#label.textContent = text ?? "";
    if (max) Object.assign(this.#bar, { max, value });
    else this.#bar.removeAttribute("value");
  }

  #failure(turn) {
    const { busy } = this.#chat;
    const error = turn.error ?? (turn.reply ? "The reply was interrupted." : "Stopped before the reply began.");
    return el("div", { class: "failure" },
      el("div", {},
        el("p", { class: "error", role: "alert" }, error),
        el("p", { class: "hint" }, "This is saved only in your browser, so the model does not see it.")),
      el("p", { class: "actions" },
        Boolean(turn.reply?.content) && copyButton(turn.reply.content, "Copy reply"),
        button("Try again", () => this.#actions.send(turn), { disabled: busy }),
        button("Discard", () => this.#chat.discard(turn))));
  }
}

/** The server reports no steps while it loads a model, so only a prefill has a `value` and a `max`. */
function progressOf(live) {
  if (!live) return { text: "Waiting for the server to store this reply" };
  const { reply, model } = live;
  if (reply.hasText || performance.now() - reply.started < PROGRESS_DELAY_MS) return null;
  const { processed, total } = reply.progress ?? {};
  if (processed < total) return { text: `Prefill: ${processed} of ${total} tokens`, value: processed, max: total };
  return !reply.hasBegun && modelNamed(model)?.status === "loading" && { text: `Loading ${model}` };
}
