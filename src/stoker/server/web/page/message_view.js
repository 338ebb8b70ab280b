// Shows messages and replies, and the forms for editing a turn and answering tool calls.

import { button, el, onSubmit, patch, submitOnEnter } from "./dom.js";
import { codeBlock, markdown } from "./markdown.js";

export class ReplyView {
  #summary = el("summary");
  #reasoning = el("div", { class: "prose" });
  #details = el("details", { class: "reasoning" }, this.#summary, this.#reasoning);
  #text = el("div", { class: "prose" });
  #calls = el("div", { class: "calls" });
  #progress = el("div", { class: "hint" });
  node = el("div", { class: "reply" }, this.#details, this.#text, this.#calls, this.#progress);

  show({ content, reasoning_content: reasoning, tool_calls: calls = [] }, isStreaming = false, progress = "") {
    this.#progress.textContent = progress;
    this.#details.hidden = !reasoning?.trim();
    this.#summary.textContent = isStreaming && !content && !calls.length ? "Reasoning…" : "Reasoning";
    patch(this.#reasoning, markdown(reasoning ?? ""));
    patch(this.#text, markdown(content ?? ""));
    patch(this.#calls, calls.map(callBlock));
    return this.node;
  }
}

/** The arguments are an object in a stored call, and text while the call is streaming. */
function callBlock({ function: { name, arguments: given } }) {
  return codeBlock(typeof given === "string" ? given : JSON.stringify(given, null, 2), `Calls ${name}`);
}

const partsOf = ({ content }) => (Array.isArray(content) ? content : [{ text: content ?? "" }]);

export const textOf = (message) => partsOf(message).flatMap((part) => part.text ?? []).join("\n");

const imagesOf = (message) => partsOf(message).flatMap((part) => part.image_url?.url ?? []);

export function contentOf(text, images) {
  if (!images.length) return text;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

const ROLES = { user: "You", assistant: "Assistant", system: "System", developer: "Developer", tool: "Tool result" };

export function messageView(message) {
  const images = imagesOf(message).filter((url) => url.startsWith("data:image/"));
  return el("div", { class: "message", "data-role": message.role },
    el("span", { class: message.role === "user" ? "sr-only" : "hint" }, ROLES[message.role]),
    images.length > 0 && el("div", { class: "images" }, images.map((src) => el("img", { src, alt: "Attached image" }))),
    el("p", {}, textOf(message)));
}

export function editForm(messages, send, cancel) {
  const boxes = messages.map((message) => box(textOf(message)));
  const edited = () =>
    messages.map((message, index) => ({ ...message, content: contentOf(boxes[index].value, imagesOf(message)) }));
  const onkeydown = (event) => event.key === "Escape" && cancel();
  return el("form", { class: "card", "aria-label": "Edit", onsubmit: onSubmit(() => send(edited())), onkeydown },
    messages.map(({ role }, index) => el("label", {}, ROLES[role], boxes[index])),
    el("div", { class: "row" }, button("Cancel", cancel), el("button", { class: "primary" }, "Send as a new branch")));
}

export function resultsForm(calls, send) {
  const boxes = calls.map(() => box("", { required: true }));
  const results = () => calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: boxes[index].value }));
  return el("form", { class: "card", "aria-label": "Tool results", onsubmit: onSubmit(() => send(results())) },
    calls.map((call, index) => el("label", {}, `Result of ${call.function.name}`, boxes[index])),
    el("div", { class: "row" }, el("button", { class: "primary" }, "Send results")));
}

function box(value, attributes) {
  return Object.assign(el("textarea", { rows: 2, onkeydown: submitOnEnter, ...attributes }), { value });
}
