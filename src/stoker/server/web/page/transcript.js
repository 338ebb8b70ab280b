// Shows the turns of the current branch, each with its action buttons.

import { button, byId, copyButton, el, rebuild } from "./dom.js";
import { editForm, messageView, ReplyView, resultsForm } from "./message_view.js";
import { countOfTokens } from "./reply.js";
import { tokenView } from "./tokens.js";

const CUT = { length: "Reached its limit", aborted: "Stopped" };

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
    const { path, draft } = chat;
    const toEnd = chat !== this.#chat || (chat.busy && !this.#streaming);
    this.#chat = chat;
    this.#streaming = null;
    const turns = path.map((turn, depth) => this.#turn(turn, depth, !draft && depth === path.length - 1));
    if (draft) turns.push(this.#draft(draft));
    this.#autoScroll(() => rebuild(byId("transcript"), turns.length ? turns : [welcome()]), toEnd);
  }

  showProgress() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#autoScroll(() => this.#streaming?.show(this.#chat.draft.reply.message, true));
    });
  }

  /** Applies a change and keeps the end in view, unless the user has scrolled up. */
  #autoScroll(change, toEnd = false) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    change();
    if (toEnd || scrollHeight - scrollTop - clientHeight < 40) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #draft(draft) {
    const view = new ReplyView();
    view.show(draft.reply.message, !draft.error);
    if (!draft.error) {
      this.#streaming = view;
      return el("article", { "aria-busy": "true" }, draft.messages.map(messageView), view.node);
    }
    const retry = button("Try again", () => this.#actions.send(draft));
    const failure = el("div", { class: "failure" },
      el("p", { class: "error", role: "alert" }, draft.error), retry, button("Discard", () => this.#chat.discard()));
    return el("article", {}, this.#asked(draft, "draft"), view.node, failure);
  }

  #turn(turn, depth, isLast) {
    const { rid, parent, messages, reply } = turn;
    const { send, fork } = this.#actions;
    const streamed = this.#chat.replies.get(rid);
    const body = new ReplyView().show(reply);
    const cut = CUT[turn.finish_reason];
    const stats = streamed?.stats() ?? [countOfTokens(turn.total_tokens - turn.prompt_tokens), turn.model];
    const calls = isLast && !cut && reply.tool_calls;
    return el("article", {}, this.#asked(turn, depth), body,
      el("footer", {},
        el("div", { class: "actions" },
          this.#switcher(turn, depth),
          copyButton(reply.content, "Copy reply"),
          streamed?.tokens.length > 0 && tokensToggle(body, streamed.tokens, rid),
          this.#action("Regenerate", () => send({ parent, messages })),
          cut && isLast && this.#action("Continue", () => send({ parent, messages, cut: turn })),
          this.#action("Fork", () => fork(rid), { title: "Continue from here in a new chat" })),
        el("p", { class: "figures hint", title: turn.model }, [cut, ...stats].filter(Boolean).join(" · "))),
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
