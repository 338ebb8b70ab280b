// Reads the files that a user attaches, and shows them.

import { el } from "./dom.js";
import { newId } from "./kept.js";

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

async function readText(file) {
  const text = await read(file, "readAsText"); // It decodes UTF-8, or the encoding that a BOM names.
  // A byte that cannot be decoded becomes U+FFFD, which takes three. A file may also have that character itself.
  if (text.includes("\0") || (text.includes("\ufffd") && new Blob([text]).size > file.size)) {
    throw new Error(`${file.name} is binary, or its encoding is not UTF-8 or UTF-16 with a BOM. If it is text, save it as UTF-8.`);
  }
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
    el("summary", {}, name, " ", el("span", { class: "hint" }, `${lines} line${lines === 1 ? "" : "s"}`)),
    el("pre", { tabindex: 0 }, data));
}
