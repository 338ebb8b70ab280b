// Reads the files that a user attaches, and shows them.

import { el } from "./dom.js";
import { newId } from "./storage.js";

const MAX_MIB = { image: 20, text: 1 }; // A request's body holds about 24 MiB of images.

export const isImage = (file) => file.type.startsWith("image/") && file.type !== "image/svg+xml";

/** Throws if the file is too large, or is neither an image nor text. */
export async function attachmentOf(file) {
  const kind = isImage(file) ? "image" : "text";
  const name = file.name.replace(/\s/g, " ") || kind;
  if (file.size > MAX_MIB[kind] * 2 ** 20) {
    throw new Error(`${name} is too large. An image may have ${MAX_MIB.image} MiB, and a text file ${MAX_MIB.text} MiB.`);
  }
  return { id: newId(), kind, name, data: await (kind === "image" ? read(file, "readAsDataURL") : readText(file)) };
}

/** The browser decodes UTF-8, or the encoding that a BOM names. It shows a byte that it cannot decode as U+FFFD. */
async function readText(file) {
  const text = await read(file, "readAsText");
  if (text.includes("\0")) throw new Error(`${file.name} is not an image or a text file. If it is text, save it as UTF-8.`);
  return text.replace(/\r\n?/g, "\n");
}

function read(file, method) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader[method](file);
  });
}

export function attachmentView({ kind, name, data }) {
  if (data === undefined) return el("span", { class: "file hint" }, `${name} (missing)`);
  if (kind === "image") return data.startsWith("data:image/") && el("img", { src: data, alt: "Attached image", title: name });
  const lines = data.replace(/\n$/, "").split("\n").length;
  return el("details", { class: "file" },
    el("summary", {}, name, " ", el("span", { class: "hint" }, `${lines} line${lines === 1 ? "" : "s"}`), " ",
      data.includes("\ufffd") && el("span", { class: "error" }, "Some characters are unreadable (\ufffd). Is it saved as UTF-8?")),
    el("pre", { tabindex: 0 }, data));
}
