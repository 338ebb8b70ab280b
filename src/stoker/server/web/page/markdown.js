// Markdown's blocks, as nodes. Any start of a text is valid too, since replies are shown as they arrive.

import { copyButton, el } from "./dom.js";
import { inline } from "./inline.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

// Each takes the lines and where to start, and returns a node and where it ended, or nothing.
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
    const found = depth < DEEPEST && BLOCKS.reduce((first, read) => first || read(lines, at, depth + 1), null);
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
const outdent = (line, most) => line.slice(Math.min(indentOf(line), most));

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
