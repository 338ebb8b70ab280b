// Shows the turns of the current branch, each with its action buttons.

import { button, byId, copyButton, el, rebuild } from "./dom.js";
import { editForm, messageView, ReplyView, resultsForm } from "./message_view.js";
import { countOfTokens } from "./reply.js";
import { tokenView } from "./tokens.js";

const UNFINISHED = { length: "Reached its limit", aborted: "Stopped" };

export class Transcript {
  #scroller = byId("scroller");
  #chat = null;
  #streaming = null;
  #frame = null;
  #actions;

  /** `actions` has `send(turn)` and `fork(rid)`. */
  constructor(actions) {
    this.#actions = actions;
  }

  show(chat) {
    const { path, pending } = chat;
    const toEnd = chat !== this.#chat || (chat.busy && !this.#streaming);
    this.#chat = chat;
    this.#streaming = null;
    const turns = path.map((turn, depth) => this.#turn(turn, depth, !pending && depth === path.length - 1));
    if (pending) turns.push(this.#pending(pending));
    this.#autoScroll(() => rebuild(byId("transcript"), turns.length ? turns : [welcome()]), toEnd);
  }

  showProgress() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      const reply = this.#chat.pending?.reply;
      this.#autoScroll(() => this.#streaming?.show(reply.message, true, reply.progressText));
    });
  }

  /** Applies a change and keeps the end in view, unless the user has scrolled up. */
  #autoScroll(change, toEnd = false) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    change();
    if (toEnd || scrollHeight - scrollTop - clientHeight < 40) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #pending(pending) {
    const view = new ReplyView();
    view.show(pending.reply.message, !pending.error);
    if (!pending.error) {
      this.#streaming = view;
      return el("article", { "aria-busy": "true" }, pending.messages.map(messageView), view.node);
    }
    const retry = button("Try again", () => this.#actions.send(pending));
    const failure = el("div", { class: "failure" },
      el("p", { class: "error", role: "alert" }, pending.error), retry, button("Discard", () => this.#chat.discard()));
    return el("article", {}, this.#asked(pending, "pending"), view.node, failure);
  }

  #turn(turn, depth, isLast) {
    const { rid, parent, messages, reply } = turn;
    const { send, fork } = this.#actions;
    const streamed = this.#chat.replies.get(rid);
    const body = new ReplyView().show(reply);
    const unfinished = UNFINISHED[turn.finish_reason];
    const stats = streamed?.stats() ?? [countOfTokens(turn.total_tokens - turn.prompt_tokens), turn.model];
    const calls = isLast && !unfinished && reply.tool_calls;
    return el("article", {}, this.#asked(turn, depth), body,
      streamed?.extras?.warnings?.map(({ message }) => el("p", { class: "hint" }, `Warning: ${message}`)),
      el("footer", {},
        el("div", { class: "actions" },
          this.#switcher(turn, depth),
          copyButton(reply.content, "Copy reply"),
          streamed?.tokens.length > 0 && tokensToggle(body, streamed.tokens, rid),
          this.#action("Regenerate", () => send({ parent, messages })),
          unfinished && isLast && this.#action("Continue", () => send({ parent, messages, resumed: turn })),
          this.#action("Fork", () => fork(rid), { title: "Continue from here in a new chat" })),
        el("p", { class: "figures hint", title: turn.model }, [unfinished, ...stats].filter(Boolean).join(" · "))),
      calls && resultsForm(calls, (results) => send({ parent: rid, messages: results })));
  }

  #asked({ parent, messages }, depth) {
    const edit = this.#action("Edit", () => {
      const form = editForm(messages, (edited) => this.#actions.send({ parent, messages: edited }), () => {
        form.replaceWith(asked);
        edit.focus();
      });
      asked.replaceWith(form);
      [...form.querySelectorAll("textarea")].at(-1).focus();
    }, { "data-focus": `edit-${depth}` });
    const asked = el("div", { class: "asked" }, messages.map(messageView), edit);
    return asked;
  }

  #switcher({ rid, parent }, depth) {
    const branches = this.#chat.tree.children(parent);
    const at = branches.findIndex((turn) => turn.rid === rid);
    const step = (label, name, by) =>
      this.#action(label, () => this.#chat.showBranch(branches.at((at + by) % branches.length).rid), {
        "aria-label": name,
        "data-focus": `${name}-${depth}`,
      });
    return branches.length > 1 && el("span", { class: "switcher", role: "group", "aria-label": "Branches" },
      step("‹", "Previous branch", -1), `${at + 1} / ${branches.length}`, step("›", "Next branch", 1));
  }

  #action(label, onclick, attributes) {
    return button(label, onclick, { disabled: this.#chat.busy, ...attributes });
  }
}

function tokensToggle(body, tokens, rid) {
  let view = null;
  return button("Tokens", ({ target }) => {
    view ??= tokenView(tokens, rid);
    const shows = body.isConnected;
    target.setAttribute("aria-pressed", shows);
    (shows ? body : view).replaceWith(shows ? view : body);
    if (shows) view.firstChild.focus();
  }, { "aria-pressed": "false" });
}

function welcome() {
  return el("div", { class: "welcome" },
    el("img", { src: "web/icon.svg", alt: "" }),
    el("h2", {}, "Start a chat"),
    el("p", { class: "hint" }, "It is stored on this server. Edit a message or regenerate a reply to make a branch."));
}
