// Reads Markdown's blocks into the items that markdown.js shows, by the rule at the top of that file.

import { highlighted } from "./highlight.js";
import { CODE_SPAN, FORMULA, inline, item } from "./markdown_inline.js";

const MAX_DEPTH = 12;
// A longer row of tildes underlines a title or a line of a traceback.
const FENCE = /^[ \t]*(`{3,}(?!`)(?=[^`]*$)|~{3,4}(?=\s*(?:[a-z]|$)))/i;
const HEADING = /^ {0,3}(#{1,6}) +(?=\S)/;
const RULE = /^ {0,3}(?:-{3,}|\*{3}|_{3}|([-*_]) \1 \1)\s*$/;
const QUOTE = /^ {0,3}>(?: |\r?$)/;
// A line that starts with two separate stars is a cron schedule.
const ITEM = /^[ \t]*(?!\* \*(?:\s|$))(?:([-*+])|(0|[1-9]\d{0,2})([.)])) +(?=\S)/;

// Each takes the lines and a start index, and returns [item, end index] if its block starts there.
const BLOCKS = [fence, formula, heading, rule, quote, list, table];

/** The first `plainLines` lines start no block. */
export function blocks(lines, depth = 0, plainLines = 0) {
  const items = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) items.push(prose("p", paragraph.join("\n")));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const mayStart = depth < MAX_DEPTH && at >= plainLines;
    const found = mayStart && BLOCKS.reduce((first, read) => first || read(lines, at, depth + 1), null);
    if (found) {
      endParagraph();
      items.push(found[0]);
      at = found[1];
    } else {
      const line = lines[at++].trimEnd();
      if (line) paragraph.push(line);
      else endParagraph();
    }
  }
  endParagraph();
  return items;
}

export function codeItem(code, caption, language) {
  const bar = item("figcaption", [item("span", [caption]), item("button")]);
  const text = { tag: "code", source: `${language}\n${code}`, children: () => highlighted(code, language) };
  return item("figure", [bar, item("pre", [text], { tabindex: 0 })], { class: "code-block" });
}

const prose = (tag, source, attributes) => ({ tag, attributes, source, children: () => inline(source) });

function endOf(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end])) end++;
  return end;
}

const isBlank = (line) => !/\S/.test(line);
const marginOf = (line) => /^[ \t]*/.exec(line)[0];
const indentOf = (line) => marginOf(line).replaceAll("\t", "    ").length;

/** Removes the margin that all lines share, up to `max` characters, so their relative indentation stays. */
function outdent(lines, max) {
  const filled = lines.filter((line) => !isBlank(line));
  let margin = marginOf(filled[0] ?? "").slice(0, max);
  for (const line of filled) while (!line.startsWith(margin)) margin = margin.slice(0, -1);
  return lines.map((line) => (line.startsWith(margin) ? line.slice(margin.length) : line));
}

/** Returns the info string and the index of the closing line, if `opening` starts a fence whose code starts at `from`. */
function fenced(opening, lines, from) {
  const [start, mark] = FENCE.exec(opening) ?? [];
  if (!mark) return null;
  const info = opening.slice(start.length).trim();
  const maxIndent = indentOf(opening) + 3;
  // Models put fences in a block of Markdown without lengthening the outer one.
  const nests = /^(markdown|md)$/i.test(info);
  let open = 1;
  const end = endOf(lines, from, (line) => {
    const [start, inner] = FENCE.exec(line) ?? [];
    if (!inner?.startsWith(mark)) return true;
    if (!isBlank(line.slice(start.length))) open += nests;
    else if (open > 1 || indentOf(line) <= maxIndent) open--;
    return open > 0;
  });
  return { info, end };
}

function fence(lines, at) {
  const { info, end } = fenced(lines[at], lines, at + 1) ?? {};
  if (!end) return null;
  const code = outdent(lines.slice(at + 1, end), marginOf(lines[at]).length).join("\n");
  return [codeItem(code.replace(/\r$/, ""), info, /^[\w+#-]*/.exec(info)[0]), end + 1];
}

/** A displayed formula stays as it is written, because its lines may start with signs. */
function formula(lines, at) {
  const [, dollars, rest] = /^\s*(?:(\$\$)|\\\[)([^]*)/.exec(lines[at]) ?? [];
  const closing = dollars ?? "\\]";
  if (rest === undefined || rest.includes(closing)) return null;
  let end = endOf(lines, at + 1, (line) => !isBlank(line) && !line.includes(closing) && !FENCE.test(line));
  if (lines[end]?.includes(closing)) end++;
  return [item("p", [lines.slice(at, end).join("\n")]), end];
}

function heading(lines, at) {
  const [start, marks] = HEADING.exec(lines[at]) ?? [];
  // A single "#" that touches other lines may be a comment in code that has no fence.
  if (marks === "#" && [lines[at - 1], lines[at + 1]].some((line = "") => !isBlank(line) && !line.startsWith("##"))) return null;
  return marks && [prose(`h${Math.min(marks.length + 1, 6)}`, lines[at].slice(start.length).trimEnd()), at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [item("hr"), at + 1];
}

function quote(lines, at, depth) {
  if (!/^ {0,3}> +\S/.test(lines[at])) return null;
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inside = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [item("blockquote", blocks(inside, depth)), end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const items = [];
  for (let found = first; found && !found[2] === !first[2]; found = ITEM.exec(lines[at] ?? "")) {
    const [marker, bullet, number, delimiter] = found;
    const text = lines[at].slice(marker.length);
    const aligned = " ".repeat(marker.length) + text;
    const end = endOfItem(lines, at, aligned);
    const rest = lines.slice(at + 1, end);
    // In "- > 5" or "- # of rows", the second mark is text.
    const inside = FENCE.test(text)
      ? blocks([aligned, ...rest], depth)
      : blocks([text, ...outdent(rest, Math.max(marker.length, indentOf(marker) + 4))], depth, /^##/.test(text) ? 0 : 1);
    items.push(item("li", inside, { value: number, "data-marker": bullet ?? delimiter }));
    at = end;
    if (RULE.test(lines[at] ?? "")) break;
  }
  return [item(first[2] ? "ol" : "ul", items, { start: first[2] }), at];
}

/** An item has the lines that are indented under it, and all the code of its fences, however that is indented. */
function endOfItem(lines, at, firstLine) {
  const indent = indentOf(lines[at]) + 1;
  let line = firstLine;
  do {
    at = (fenced(line, lines, at + 1)?.end ?? at) + 1;
    line = lines[at];
  } while (at < lines.length && (isBlank(line) || indentOf(line) > indent));
  return at;
}

const IN_ROW = new RegExp(String.raw`${CODE_SPAN.source}|(?<formula>${FORMULA.source})|\\\||\|`, "g");

/** Pipes in code and formulas are text. So are those that would make more than `count` cells, unspaced ones first. */
function cells(line, count = Infinity) {
  const row = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  let pipes = [...row.matchAll(IN_ROW)].filter(([text]) => text === "|").map(({ index }) => index);
  const spaced = pipes.filter((index) => row[index - 1] === " " && row[index + 1] === " ");
  if (pipes.length >= count) pipes = (spaced.length >= count - 1 ? spaced : pipes).slice(0, count - 1);
  const unescaped = (text, ...rest) => (rest.at(-1).formula ? text : text.replaceAll("\\|", "|"));
  return [-1, ...pipes].map((start, index) => row.slice(start + 1, pipes[index]).trim().replace(IN_ROW, unescaped));
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const dashes = cells(lines[at + 1]);
  if (!dashes.every((cell) => /^:?-+:?$/.test(cell)) || cells(lines[at], dashes.length).length < dashes.length) return null;
  const alignments = dashes.map((cell) => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right"));
  const row = (line, tag) => ({
    tag: "tr",
    source: `${alignments}\n${line}`,
    children: () => cells(line, dashes.length).map((cell, column) => prose(tag, cell, { class: alignments[column] })),
  });
  const isRow = /^\s*\|/.test(lines[at]) ? /^\s*\|/ : /\|/;
  const end = endOf(lines, at + 2, (line) => isRow.test(line));
  const body = item("tbody", lines.slice(at + 2, end).map((line) => row(line, "td")));
  return [item("div", [item("table", [item("thead", [row(lines[at], "th")]), body])], { class: "table", tabindex: 0 }), end];
}
