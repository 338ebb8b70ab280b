// Converts between messages and drafts. A draft is a message as the user edits it, with `text` and `attachments` in
// place of `content`. An attachment has `id`, `kind`, `name` and `data`: an image's data URL, or a file's text.

import { newId } from "./storage.js";

export const EMPTY_DRAFT = { role: "user", text: "", attachments: [] };
export const ROLES = { user: "You", assistant: "Assistant", system: "System", developer: "Developer", tool: "Tool result" };
const FILE_START = /^Attached file: (.+)\n(`{3,})\n/;

export const isEmpty = ({ text, attachments }) => !text.trim() && !attachments.length;

export const refusesImages = (model) => `${model} takes no images. Remove them, or choose another model.`;

const partsOf = ({ content }) => (Array.isArray(content) ? content : [{ text: content ?? "" }]);

export const textOf = (message) => partsOf(message).flatMap((part) => part.text ?? []).join("\n");

export const imagesOf = (message) => partsOf(message).flatMap((part) => part.image_url?.url ?? []);

/** Throws if the browser has lost an attachment. */
export function toMessage({ text, attachments, ...fields }) {
  const lost = attachments.find(({ data }) => data === undefined);
  if (lost) throw new Error(`The browser has lost ${lost.name}. Remove it, or attach it again.`);
  const ofKind = (wanted) => attachments.filter(({ kind }) => kind === wanted);
  const whole = [...ofKind("text").map(fileBlock), text].filter(Boolean).join("\n\n");
  const images = ofKind("image").map(({ data: url }) => ({ type: "image_url", image_url: { url } }));
  if (!images.length) return { ...fields, content: whole };
  return { ...fields, content: whole ? [...images, { type: "text", text: whole }] : images };
}

export function toDraft(message) {
  const { content, ...fields } = message;
  const attachments = imagesOf(message).map((data, index) => ({ id: newId(), kind: "image", name: `image ${index + 1}`, data }));
  let text = textOf(message);
  for (let found; message.role === "user" && (found = leadingFile(text)); text = found.rest) attachments.push(found.file);
  return { ...fields, text, attachments };
}

/** Returns a Markdown code block. Its fence is longer than any run of backticks in the text, so no content can end it. */
export function fenced(text, language = "") {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}${language}\n${text}\n${fence}`;
}

const fileBlock = ({ name, data }) => `Attached file: ${name}\n${fenced(data)}`;

/** Splits off an attached file that starts the text, but only if `toMessage` would write the same text back. */
function leadingFile(text) {
  const [start, name, fence] = FILE_START.exec(text) ?? [];
  if (!start) return null;
  const file = { id: newId(), kind: "text", name, data: text.slice(start.length, text.indexOf(`\n${fence}`, start.length)) };
  const block = fileBlock(file);
  const rest = text.slice(block.length + 2);
  return text === (rest ? `${block}\n\n${rest}` : block) ? { file, rest } : null;
}

/** Identifies a turn's messages by their text and attached files. A stored image has no name, so images are only counted. */
export const fingerprintOf = (drafts) =>
  JSON.stringify(drafts.map(({ text, attachments }) => [text, attachments.map(({ kind, name }) => (kind === "text" ? name : "")).sort()]));

/** Joins drafts into one user message. What several of them have, as two tabs may, appears once. */
export function joined(drafts) {
  const texts = new Set(drafts.map((draft) => draft.text).filter(Boolean));
  const attachments = new Map(drafts.flatMap((draft) => draft.attachments).map((one) => [one.id, one]));
  return { ...EMPTY_DRAFT, text: [...texts].join("\n\n"), attachments: [...attachments.values()] };
}

export function titleOf({ text, attachments }) {
  const start = (text.trim() || attachments[0]?.name || "Untitled").slice(0, 1000).replace(/[\s\p{Cc}]+/gu, " ");
  return [...start].slice(0, 80).join("").trim();
}
