// Shows a stored turn. Its parts are rebuilt only when they change, so a selection, an open section or a click survives.

import { arrange, button, copyButton, el, Memo } from "./dom.js";
import { messagesView, ReplyView } from "./message_view.js";
import { toDraft } from "./messages.js";
import { figuresOf, replies, tokensOf } from "./reply.js";
import { tokenView } from "./tokens.js";
import { editOfTurn } from "./turn_form.js";

const UNFINISHED = { length: "Reached its limit", aborted: "Stopped" };

export const isUnfinished = (turn) => turn.finish_reason in UNFINISHED;

export class TurnView {
  node = el("article");
  #memo = new Memo();
  #showsTokens = false;
  #chat;
  #actions;
  #body;

  /** `body` is the view into which the reply streamed, if it did. */
  constructor(chat, actions, body = new ReplyView()) {
    this.#chat = chat;
    this.#actions = actions;
    this.#body = body;
  }

  /** `place` has the turn's `depth`, `isLast`, and the nodes of its open `edit` and `results` forms. */
  show(turn, place) {
    const { rid, reply, messages, parts, total_tokens: total } = turn;
    const { busy, tree } = this.#chat;
    const part = (name, state, build) => this.#memo.get(JSON.stringify([name, state]), build);
    const warnings = [...new Set(parts.flatMap((one) => one.warnings ?? []).map(({ message }) => message))];
    const branches = tree.children(turn.parent).map((branch) => branch.rid);
    const sent = part("messages", null, () => messagesView(messages.map(toDraft), this.#editButton(turn, place)));
    sent.lastChild.disabled = busy;
    const body = part("reply", reply, () => this.#body.show(reply));
    arrange(this.node, [
      place.edit ?? sent,
      this.#showsTokens ? part("tokens", total, () => tokenView(tokensOf(turn), rid)) : body,
      ...warnings.map((text) => part("warning", text, () => el("p", { class: "warning hint" }, `Warning: ${text}`))),
      part("footer", [busy, place.isLast, branches, total, turn.model, reply.content], () => this.#footer(turn, place, branches)),
      place.results,
    ]);
    this.#memo.dropUnused();
    return this.node;
  }

  #editButton(turn, { depth }) {
    return button("Edit", () => this.#actions.edit(turn.rid, editOfTurn(turn)), { "data-focus": `edit-${depth}` });
  }

  #footer(turn, { depth, isLast }, branches) {
    const { rid, parent, reply, parts, model } = turn;
    const { send, fork } = this.#actions;
    const action = (label, onclick, attributes) =>
      button(label, onclick, { disabled: this.#chat.busy, "data-focus": `${label}-${depth}`, ...attributes });
    const at = branches.indexOf(rid);
    const step = (label, name, by) =>
      action(label, () => this.#chat.showBranch(branches.at((at + by) % branches.length)), { "aria-label": name, "data-repeatable": true });
    return el("footer", {},
      el("div", { class: "actions" },
        branches.length > 1 && el("span", { class: "switcher", role: "group", "aria-label": "Branches" },
          step("‹", "Previous branch", -1), `${at + 1} / ${branches.length}`, step("›", "Next branch", 1)),
        copyButton(reply.content, "Copy reply"),
        parts.some((part) => replies.get(part.rid)?.tokens.length) &&
          action("Tokens", ({ target }) => this.#toggleTokens(target), { disabled: false, "aria-pressed": `${this.#showsTokens}` }),
        action("Regenerate", () => send({ parent, resends: rid }), { title: "Write another reply, with the chosen model" }),
        isUnfinished(turn) && isLast &&
          action("Continue", () => send({ parent, resends: rid, continues: true }), { title: `Let ${model} go on` }),
        action("Fork", () => fork(rid), { title: "Continue from here in a new chat" })),
      el("p", { class: "figures hint" }, [UNFINISHED[turn.finish_reason], ...figuresOf(turn), model].filter(Boolean).join(" · ")));
  }

  #toggleTokens(toggle) {
    this.#showsTokens = !this.#showsTokens;
    toggle.setAttribute("aria-pressed", this.#showsTokens);
    this.#actions.redraw();
    this.node.querySelector("[role=listbox]")?.focus();
  }
}
