// Renders Markdown. HTML stays text. Any prefix of a text is valid too, because replies are shown as they arrive.

import { copyButton, el } from "./dom.js";

// Every span has a maximum length, so a reply full of opening marks still takes linear time.
const INSIDE = String.raw`\S(?:[^]{0,1000}?\S)??`;
const RULES = [
  [/\\([!-/:-@[-`{-~])/y, ([, character]) => character],
  [/(?<!`)(`+)(?!`)([^]{1,1000}?)(?<!`)\1(?!`)/y, ([, , code]) => el("code", {}, code.replace(/^ (.+) $/, "$1"))],
  [/(!?)\[([^[\]]{0,1000})\]\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y, labelledLink],
  [/<(https?:\/\/[^\s<>]{1,2000})>/y, ([whole, address]) => link(address, address) ?? whole],
  [/(?<!\w)https?:\/\/[^\s<>"`]{0,2000}[^\s<>"`.,:;!?')\]*_]/y, ([address]) => link(address, address) ?? address],
  [between("\\*\\*\\*"), ([, text]) => el("strong", {}, el("em", {}, inline(text)))],
  [between("\\*\\*", "", "(?!\\*)"), wrapIn("strong")],
  [between("__", "(?<!\\w)", "(?!\\w)"), wrapIn("strong")],
  [between("\\*", "(?<![\\w*])", "(?<!\\*\\*)(?!\\*)"), wrapIn("em")],
  [between("_", "(?<!\\w)", "(?!\\w)"), wrapIn("em")],
  [between("~~"), wrapIn("del")],
  [/\n/y, () => el("br")],
];

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const { index } of text.matchAll(/[\\`![<*_~\n]|http/g)) {
    if (index < done) continue;
    for (const [pattern, build] of RULES) {
      pattern.lastIndex = index;
      const match = pattern.exec(text);
      if (!match) continue;
      nodes.push(text.slice(done, index), build(match));
      done = index + match[0].length;
      break;
    }
  }
  return [...nodes, text.slice(done)].filter(Boolean);
}

function between(mark, before = "", after = "") {
  return new RegExp(`${before}${mark}(?!${mark})(${INSIDE})${mark}${after}`, "y");
}

function wrapIn(tag) {
  return ([, text]) => el(tag, {}, inline(text));
}

/** An image becomes a link: loading it would tell its host what the model put in the address. */
function labelledLink([whole, isImage, label, address]) {
  return link(address, isImage ? `Image: ${label || address}` : inline(label || address)) ?? whole;
}

function link(address, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return null;
  return el("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, label);
}

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

// Each takes the lines and a start index, and returns [node, end index] if its block starts there.
const BLOCKS = [fence, heading, rule, quote, list, table];

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

export function codeBlock(code, caption) {
  const bar = el("figcaption", {}, el("span", {}, caption), copyButton(code, "Copy code"));
  return el("figure", { class: "code-block" }, bar, el("pre", { tabindex: 0 }, el("code", {}, code)));
}

function blocks(lines, depth) {
  const nodes = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) nodes.push(el("p", {}, inline(paragraph.join("\n"))));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const found = depth < MAX_DEPTH && BLOCKS.reduce((first, read) => first || read(lines, at, depth + 1), null);
    if (found) {
      endParagraph();
      nodes.push(found[0]);
      at = found[1];
    } else {
      const line = lines[at++].trim();
      if (line) paragraph.push(line);
      else endParagraph();
    }
  }
  endParagraph();
  return nodes;
}

function endOf(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end])) end++;
  return end;
}

const indentOf = (line) => line.match(/^ */)[0].length;
const outdent = (line, max) => line.slice(Math.min(indentOf(line), max));

function fence(lines, at) {
  const [, indent, mark, language] = FENCE.exec(lines[at]) ?? [];
  if (!mark) return null;
  const closing = new RegExp(`^ {0,${indent.length + 3}}${mark[0]}{${mark.length},} *$`);
  const end = endOf(lines, at + 1, (line) => !closing.test(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length));
  return [codeBlock(code.join("\n"), language), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [el(`h${Math.min(marks.length + 1, 6)}`, {}, inline(text)), at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [el("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inside = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && [el("blockquote", {}, blocks(inside, depth)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const items = [];
  for (let item = first; item && !item[2] === !first[2]; item = ITEM.exec(lines[at] ?? "")) {
    const [marker, indent] = item;
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, marker.length));
    items.push(el("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth)));
    at = end;
  }
  return [el(first[2] ? "ol" : "ul", { start: first[2] }, items), at];
}

function cells(line) {
  const inside = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inside.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const dashes = cells(lines[at + 1]);
  if (dashes.length !== cells(lines[at]).length || !dashes.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const alignments = dashes.map((cell) => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right"));
  const row = (line, tag) =>
    el("tr", {}, cells(line).map((cell, column) => el(tag, { class: alignments[column] }, inline(cell))));
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = el("tbody", {}, lines.slice(at + 2, end).map((line) => row(line, "td")));
  return [el("div", { class: "table", tabindex: 0 }, el("table", {}, el("thead", {}, row(lines[at], "th")), body)), end];
}
