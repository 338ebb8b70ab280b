// The box in which a message is written, with its images.

import { button, byId, el, onSubmit, submitOnEnter, warn } from "./dom.js";
import { contentOf } from "./message_view.js";

export class Composer {
  #box = byId("message");
  #images = [];
  #busy = false;
  #mayTakeImages;

  /** `send(content)` returns false if it did not send. `mayTakeImages()` returns false if the model takes no images. */
  constructor({ send, stop, mayTakeImages }) {
    this.#mayTakeImages = mayTakeImages;
    byId("composer").onsubmit = onSubmit(() => {
      if (this.#busy || this.isEmpty || !send(contentOf(this.#box.value.trim(), this.#images))) return;
      this.#box.value = "";
      this.#setImages([]);
    });
    this.#box.onkeydown = submitOnEnter;
    byId("stop").onclick = stop;
    addEventListener("keydown", (event) => event.key === "Escape" && stop());

    byId("attach").onclick = () => this.#takesImages() && byId("files").click();
    byId("files").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    };
    // Office programs copy an image of the text along with the text itself.
    this.#box.onpaste = (event) =>
      void (event.clipboardData.types.includes("text/rtf") || this.#takeFiles(event, event.clipboardData));
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => this.#takeFiles(event, event.dataTransfer));
  }

  set busy(busy) {
    if (this.#busy && !busy && document.activeElement === byId("stop")) this.focus();
    this.#busy = byId("send").hidden = busy;
    byId("stop").hidden = !busy;
  }

  get isEmpty() {
    return !this.#box.value.trim() && !this.#images.length;
  }

  focus() {
    this.#box.focus();
  }

  #takeFiles(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.#attach([...files]);
  }

  #takesImages() {
    if (!this.#mayTakeImages()) warn("This model takes no images");
    return this.#mayTakeImages();
  }

  async #attach(files) {
    if (!this.#takesImages()) return;
    for (const file of files) {
      if (!file.type.startsWith("image/")) warn(`${file.name} is not an image`);
      else await dataUrl(file).then((url) => this.#setImages([...this.#images, url]));
    }
    this.focus();
  }

  #setImages(images) {
    this.#images = images;
    const items = images.map((src, index) => {
      const remove = () => {
        this.#setImages(images.toSpliced(index, 1));
        this.focus();
      };
      const name = `image ${index + 1}`;
      return el("li", {}, el("img", { src, alt: name }), button("×", remove, { "aria-label": `Remove ${name}`, class: null }));
    });
    byId("attachments").replaceChildren(...items);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });
}
