// Saves a chat as a file: one branch as Markdown, or the whole session as JSON.

import { call, request, sessionPath } from "./api.js";
import { el } from "./dom.js";
import { fenced, ROLES } from "./messages.js";
import { Tree } from "./tree.js";

const MAX_NAME = 50; // File systems allow 255 bytes, and a character takes up to four.
const DOWNLOAD_MS = 60_000;

/** Saves the server's own bytes, since parsing them would round the 64-bit seeds. */
export async function exportJson(id, title) {
  save(await (await request("GET", sessionPath(id))).blob(), `${fileName(title)}.json`);
}

/** Saves the branch that ends at `tip`, or else the newest turn's. */
export async function exportMarkdown(id, title, tip) {
  const { turns, newest } = await call("GET", sessionPath(id));
  const tree = new Tree(turns);
  const blocks = [`# ${escaped(title)}`, ...tree.path(tree.has(tip) ? tip : newest).flatMap(turnBlocks)];
  save(new Blob([blocks.filter(Boolean).join("\n\n"), "\n"], { type: "text/markdown;charset=utf-8" }), `${fileName(title)}.md`);
}

function turnBlocks({ instructions, messages, reply, model, finish_reason: reason }) {
  return [
    ...(instructions ? messageBlocks({ role: "system", content: instructions }) : []),
    ...messages.flatMap((message) => messageBlocks(message)),
    ...messageBlocks(reply, model),
    ["length", "aborted"].includes(reason) && "*This reply was cut short.*",
  ];
}

/** A reply is Markdown already. Everything else is plain text, which only a code block keeps as it is. */
function messageBlocks({ role, content, reasoning_content: reasoning, tool_calls: calls = [] }, model) {
  const textBlock = role === "assistant" ? replyBlock : (text) => fenced(text, "text");
  const parts = Array.isArray(content) ? content : [{ text: content }];
  return [
    `## ${ROLES[role] ?? escaped(role)}${model ? ` (${escaped(model)})` : ""}`,
    reasoning?.trim() && `**Reasoning**\n\n${fenced(reasoning, "text")}`,
    ...parts.map(({ text, image_url: image }) => (image ? `![Attached image](${image.url})` : text && textBlock(text))),
    ...calls.map(({ function: { name, arguments: given } }) =>
      `**Calls** ${escaped(name)}\n\n${fenced(typeof given === "string" ? given : JSON.stringify(given, null, 2), "json")}`),
  ];
}

// Every viewer reads this as code: both fences have one indentation, and no line between them has less or is a fence.
const CODE_BLOCK = /(?<![^\n])( {0,3})(`{3,}(?![^\n]*`)|~{3,}(?!~)).*\n(?:(?:\1(?![ \t]*\2).*)?\n)*\1\2 *(?![^\n])/g;
const HTML_OR_IMAGE = /<[a-z/!?]|!\[/i;

/**
 * A viewer would run a reply's HTML and load its images, and an open fence would turn the rest of the file into code.
 * A reply that may have any of these is saved as its source, in a code block.
 */
function replyBlock(text) {
  const prose = text.replace(CODE_BLOCK, "");
  const hasOtherFences = /```|~~~/.test(prose);
  const isSafe = !/^ {0,3}(```|~~~)/m.test(prose) && !HTML_OR_IMAGE.test(hasOtherFences ? text : prose);
  return isSafe ? text : fenced(text, "markdown");
}

const escaped = (line) => line.replace(/\s+/g, " ").replace(/[\\`*_[\]<>#&~$!]/g, "\\$&");

/** Leaves out what some system forbids in a name, and the invisible characters that could disguise one. */
function fileName(title) {
  const allowed = title.replace(/[\p{Cc}\p{Cf}\p{Cs}\s<>:"/\\|?*]+/gu, " ");
  const name = [...allowed].slice(0, MAX_NAME).join("").replace(/^[. ~]+|[. ]+$/g, "");
  return /^(con|prn|aux|nul|com\d|lpt\d)?( *\.|$)/i.test(name) ? `chat ${name}`.trim() : name;
}

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}
