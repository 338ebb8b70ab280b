// What the user wrote, and the forms that write it: editing a turn, and answering tool calls.

import { button, el, onSubmit, submitOnEnter } from "./dom.js";
import { contentOf, imagesOf, textOf } from "./messages.js";

const ROLES = { user: "You", assistant: "Assistant", system: "System", developer: "Developer", tool: "Tool result" };

export function messageView(message) {
  const images = imagesOf(message).filter((url) => url.startsWith("data:image/"));
  return el("div", { class: "message", "data-role": message.role },
    el("span", { class: message.role === "user" ? "unseen" : "hint" }, ROLES[message.role]),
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
