// The box in which a chat's next message is written.

import { Dictation } from "./dictation.js";
import { byId, el, onSubmit, patch } from "./dom.js";
import { Editor, touch } from "./editor.js";
import { imagesOf, isEmpty, joined, refusesImages } from "./messages.js";
import { mayTakeImages, modelNamed, pickedModel } from "./model_picker.js";

const DOUBLE_TAP_MS = 400;

export class Composer {
  #box = byId("message");
  #editor = new Editor(this.#box, byId("attachments"), byId("files"));
  #dictation = new Dictation(() => this.#insert.bind(this, this.#chat));
  #chat = null;

  constructor(send) {
    byId("composer").onsubmit = onSubmit(send);
    byId("stop").onclick = () => this.#chat.stop();
    addEventListener("keydown", ({ key, target, isComposing }) => {
      if (key !== "Escape" || isComposing || target.closest("dialog, input, select, .card")) return;
      if (!this.#dictation.cancel()) this.#chat.stop();
    });
    byId("attach").onclick = () => byId("files").click();
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => this.#editor.takeFiles(event));
    touch.onchange = showKeys;
    showKeys();
  }

  show(chat) {
    const typedEarly = !this.#chat && this.#box.value; // It was typed before the scripts had loaded.
    if (typedEarly) chat.draft = joined([chat.draft, { text: typedEarly, attachments: [] }]);
    this.#chat = chat;
    const set = (draft) => {
      chat.draft = draft;
      this.#showNotes();
    };
    this.#editor.show({ get: () => chat.draft, set });
    this.#showButtons(chat.busy);
    this.#showNotes();
  }

  focus() {
    this.#box.focus();
  }

  /** Puts dictated text at the cursor, or at the end of the draft of a chat that is no longer in view. */
  #insert(chat, text) {
    if (chat !== this.#chat) {
      chat.draft = joined([chat.draft, { text, attachments: [] }]);
      return;
    }
    const { value, selectionEnd: cursor } = this.#box;
    const before = /\S/.test(value[cursor - 1] ?? "") ? " " : "";
    const after = /\S/.test(value[cursor] ?? "") ? " " : "";
    this.#box.setRangeText(before + text + after, cursor, cursor, "end");
    this.#box.dispatchEvent(new Event("input"));
    if (document.activeElement.matches("body, #composer *")) this.focus();
  }

  #showButtons(busy) {
    const stop = byId("stop");
    if (busy === !stop.hidden) return;
    if (document.activeElement === stop) this.focus();
    byId("send").hidden = busy;
    stop.hidden = !busy;
    // Stop takes the place of Send, and some phones report a double tap as two single clicks.
    stop.disabled = true;
    setTimeout(() => (stop.disabled = false), DOUBLE_TAP_MS);
  }

  /** The notes are derived from the state, so each disappears with its cause. */
  #showNotes() {
    const { refusal, draft } = this.#chat;
    patch(byId("composer-notes"), [
      refusal && !isEmpty(draft) && el("p", { class: "error", role: "alert" }, refusal),
      ...modelNotes(this.#chat).map((note) => el("p", { class: "hint" }, note)),
    ].filter(Boolean));
  }
}

function modelNotes({ path, draft, busy, refusal }) {
  const model = pickedModel();
  if (!modelNamed(model) || busy || refusal) return [];
  const isAnother = path.length > 0 && path.at(-1).model !== model;
  const hasImages = path.some((turn) => turn.messages.some((message) => imagesOf(message).length));
  return [
    isAnother && `${model} will read this chat and write the next reply.`,
    isAnother && hasImages && !mayTakeImages() && "It takes no images, so it gets a note in place of each. They stay in the chat.",
    draft.attachments.some(({ kind }) => kind === "image") && !mayTakeImages() && refusesImages(model),
  ].filter(Boolean);
}

function showKeys() {
  byId("keys").textContent = touch.matches ? "Enter adds a line" : "Enter sends, Shift+Enter adds a line";
}
