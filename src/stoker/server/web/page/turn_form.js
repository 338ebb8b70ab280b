// The form for a turn's messages: an edit, or the results of tool calls. What is typed in it is saved with the chat.

import { button, el, onSubmit } from "./dom.js";
import { Editor } from "./editor.js";
import { EMPTY_DRAFT, isEmpty, ROLES, toDraft } from "./messages.js";

export const editOf = (parent, drafts) => ({ title: "Edit", parent, drafts, labels: drafts.map(({ role }) => ROLES[role]) });

export const editOfTurn = ({ parent, messages }) => editOf(parent, messages.map(toDraft));

export const resultsOf = ({ rid, reply: { tool_calls: calls } }) => ({
  title: "Tool results",
  parent: rid,
  drafts: calls.map(({ id }) => ({ ...EMPTY_DRAFT, role: "tool", tool_call_id: id })),
  labels: calls.map((call) => `Result of ${call.function.name}`),
});

export class TurnForm {
  #chat;
  #name;
  #blank;
  #editors = [];
  #elsewhere = el("p", { class: "hint" }, "You began this on another branch, or earlier in the chat.");
  #cancel;
  #submit;

  /** `blank` is shown until the chat has a form of this name. `send(turn)` returns whether it was sent. */
  constructor(chat, name, blank, send) {
    this.#chat = chat;
    this.#name = name;
    this.#blank = blank;
    const { title, labels, drafts } = this.#form;
    const close = () => chat.setForm(name, null);
    const submit = () => {
      const { parent, drafts: given } = this.#form;
      const empty = given.findIndex((draft) => draft.role !== "system" && isEmpty(draft));
      if (empty >= 0) this.node.querySelectorAll("textarea")[empty].focus();
      else if (send({ parent, drafts: given })) close();
    };
    // Escape is easily pressed by mistake, so it closes only a form in which nothing has changed.
    const onkeydown = (event) => event.key === "Escape" && !this.#form.isChanged && close();
    this.#cancel = button("Cancel", close);
    this.#submit = el("button", { class: "primary" }, title === "Edit" ? "Send as a new branch" : "Send results");
    this.node = el("form", { class: "card", "aria-label": title, onsubmit: onSubmit(submit), onkeydown },
      this.#elsewhere,
      drafts.map(({ role }, index) => this.#field(labels[index], role === "user")),
      el("div", { class: "row" }, this.#cancel, this.#submit));
  }

  get #form() {
    return this.#chat.form(this.#name) ?? this.#blank;
  }

  show({ isInPlace }) {
    this.#elsewhere.hidden = isInPlace;
    this.#cancel.hidden = isInPlace && this.#form.title !== "Edit";
    this.#submit.disabled = this.#chat.busy;
    this.#editors.forEach((editor, index) => editor.show({
      get: () => this.#form.drafts[index],
      set: (draft) => this.#chat.setForm(this.#name, { ...this.#form, isChanged: true, drafts: this.#form.drafts.with(index, draft) }),
    }));
    return this.node;
  }

  focus() {
    [...this.node.querySelectorAll("textarea")].at(-1).focus();
  }

  #field(label, takesFiles) {
    const box = el("textarea", { rows: 2 });
    const list = takesFiles ? el("ul", { class: "attachments", "aria-label": "Attachments" }) : null;
    const picker = takesFiles ? el("input", { type: "file", multiple: true, hidden: true }) : null;
    const editor = new Editor(box, list, picker);
    this.#editors.push(editor);
    if (!takesFiles) return el("label", {}, label, box);
    return el("div", { class: "field", ondrop: (event) => editor.takeFiles(event) },
      el("label", {}, label, box), list, picker, button("Attach", () => picker.click()));
  }
}
