// Shows messages and replies.

import { attachmentView } from "./attachments.js";
import { el, patch } from "./dom.js";
import { codeBlock, showMarkdown } from "./markdown.js";
import { ROLES } from "./messages.js";

export class ReplyView {
  #summary = el("summary");
  #reasoning = el("div", { class: "prose" });
  #details = el("details", { class: "reasoning" }, this.#summary, this.#reasoning);
  #text = el("div", { class: "prose" });
  #calls = el("div", { class: "calls" });
  node = el("div", { class: "reply" }, this.#details, this.#text, this.#calls);

  show({ content, reasoning_content: reasoning, tool_calls: calls = [] }, isStreaming = false) {
    this.#details.hidden = !reasoning?.trim();
    this.#summary.textContent = isStreaming && !content && !calls.length ? "Reasoning…" : "Reasoning";
    showMarkdown(this.#reasoning, reasoning ?? "");
    showMarkdown(this.#text, content ?? "");
    patch(this.#calls, calls.map(callBlock));
    return this.node;
  }
}

/** The arguments are an object in a stored call, and text while the call is streaming. */
function callBlock({ function: { name, arguments: given } }) {
  return codeBlock(typeof given === "string" ? given : JSON.stringify(given, null, 2), `Calls ${name}`, "json");
}

/** Shows a turn's messages, given as drafts. The button is the last child. */
export const messagesView = (drafts, editButton) => el("div", { class: "messages" }, drafts.map(messageView), editButton);

function messageView({ role, text, attachments }) {
  return el("div", { class: "message", "data-role": role },
    el("span", { class: role === "user" ? "sr-only" : "hint" }, ROLES[role]),
    attachments.length > 0 && el("div", { class: "attached" }, attachments.map(attachmentView)),
    el("p", {}, text));
}
