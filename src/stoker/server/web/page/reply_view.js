// What the model wrote: folded reasoning, text and tool calls.

import { el, patch } from "./dom.js";
import { codeBlock, markdown } from "./markdown.js";

export class ReplyView {
  #summary = el("summary");
  #reasoning = el("div", { class: "prose" });
  #fold = el("details", { class: "reasoning" }, this.#summary, this.#reasoning);
  #text = el("div", { class: "prose" });
  #calls = el("div", { class: "calls" });
  node = el("div", { class: "reply" }, this.#fold, this.#text, this.#calls);

  show({ content, reasoning_content: reasoning, tool_calls: calls = [] }, isGrowing = false) {
    this.#fold.hidden = !reasoning?.trim();
    this.#summary.textContent = isGrowing && !content && !calls.length ? "Reasoning…" : "Reasoning";
    patch(this.#reasoning, markdown(reasoning ?? ""));
    patch(this.#text, markdown(content ?? ""));
    patch(this.#calls, calls.map(callBlock));
    return this.node;
  }
}

/** A stored call's arguments are an object, and those of one that is still arriving are text. */
function callBlock({ function: { name, arguments: given } }) {
  return codeBlock(typeof given === "string" ? given : JSON.stringify(given, null, 2), `Calls ${name}`);
}
