// A draft's text box and attachments, in the composer or in a form.

import { attachmentOf, attachmentView, isImage } from "./attachments.js";
import { button, clearWarning, el, warn } from "./dom.js";
import { mayTakeImages, pickedModel } from "./model_picker.js";

/** An on-screen keyboard has no Shift+Enter, so there Enter adds a line. */
export const touch = matchMedia("(pointer: coarse)");

export class Editor {
  #box;
  #list;
  #listed = null;
  #source = null;

  /** Without a `list` and a file `picker`, it takes only text. */
  constructor(box, list = null, picker = null) {
    this.#box = box;
    this.#list = list;
    box.oninput = () => this.#source.set({ ...this.#source.get(), text: box.value });
    box.onkeydown = submitOnEnter;
    if (!list) return;
    // Office programs copy an image of the text along with the text itself.
    box.onpaste = (event) => void (event.clipboardData.types.includes("text/rtf") || this.takeFiles(event));
    picker.onchange = () => {
      this.#attach([...picker.files]);
      picker.value = "";
    };
  }

  /** `source` has `get()` and `set(draft)`. The editor holds no state of its own. */
  show(source) {
    this.#source = source;
    const { text, attachments } = source.get();
    if (this.#box.value !== text) this.#box.value = text;
    const listed = attachments.map(({ id, data }) => id + typeof data).join();
    if (listed !== this.#listed) this.#list?.replaceChildren(...attachments.map((one) => this.#item(one)));
    this.#listed = listed;
  }

  /** Takes the files of a paste or a drop. */
  takeFiles(event) {
    const { files } = event.clipboardData ?? event.dataTransfer;
    if (!files.length || event.defaultPrevented) return;
    event.preventDefault();
    this.#attach([...files]);
  }

  async #attach(files) {
    const source = this.#source; // Another chat may be in view once a file has been read.
    const refusals = [];
    for (const file of files) {
      try {
        if (isImage(file) && !mayTakeImages()) throw new Error(`${file.name} was not attached: ${pickedModel()} takes no images.`);
        const attachment = await attachmentOf(file);
        this.#change(source, (attachments) => [...attachments, attachment]);
      } catch (error) {
        refusals.push(error.message);
      }
    }
    if (refusals.length) warn(refusals.join(" "), "message");
    else clearWarning("message");
  }

  #change(source, change) {
    const draft = source.get();
    source.set({ ...draft, attachments: change(draft.attachments) });
    this.show(this.#source);
    this.#box.focus();
  }

  #item(attachment) {
    const remove = () => this.#change(this.#source, (attachments) => attachments.filter(({ id }) => id !== attachment.id));
    return el("li", {}, attachmentView(attachment), button("×", remove, { "aria-label": `Remove ${attachment.name}`, class: null }));
  }
}

function submitOnEnter(event) {
  const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || touch.matches);
  if (event.key !== "Enter" || event.isComposing || !sends) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}
