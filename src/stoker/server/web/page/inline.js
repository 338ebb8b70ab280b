// Markdown within a line. HTML is not Markdown here: it stays text.

import { el } from "./dom.js";

// No span is unbounded, so a reply full of openers still takes linear time.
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

export function inline(text) {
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
