// Shows Markdown. HTML stays text. Any prefix of a text is valid too, because replies are shown as they arrive.
//
// Models write code, paths and formulas without escaping them, and a stray mark misleads less than a lost character. So
// a character is hidden only where it has the usual form of markup: a block's mark before a space at the start of a
// line, or a pair of marks around whole words. Anything else is text, even where CommonMark says otherwise.
// A backslash always stays, except in a table's `\|`.

import { copyButton, el } from "./dom.js";
import { blocks, codeItem } from "./markdown_blocks.js";

/** Makes `parent` show a text. It changes only what differs, so the selection and scroll positions survive. */
export function showMarkdown(parent, text) {
  update(parent, blocks(text.split("\n")));
}

export function codeBlock(code, caption, language = "") {
  const parent = document.createDocumentFragment();
  update(parent, [codeItem(code, caption, language)]);
  return parent.firstChild;
}

// An item is a string, or `{ tag, attributes, children }`. If it has a `source`, `children` is a function, which is called
// only when the source has changed.
const shown = new WeakMap();

function update(parent, items) {
  let node = parent.firstChild;
  for (const item of items) {
    let old = node && shown.get(node);
    if (old == null || !isSameKind(old, item)) {
      const created = create(item);
      if (node) node.replaceWith(created);
      else parent.append(created);
      [node, old] = [created, ""];
    }
    if (typeof item === "string") rewrite(node, old, item);
    else if (item.source === undefined) item.children && update(node, item.children);
    else if (item.source !== old.source) update(node, item.children());
    shown.set(node, item);
    node = node.nextSibling;
  }
  while (node?.nextSibling) node.nextSibling.remove();
  node?.remove();
}

function isSameKind(one, other) {
  if (one.tag !== other.tag) return false;
  return one.attributes === other.attributes || JSON.stringify(one.attributes) === JSON.stringify(other.attributes);
}

function create(item) {
  if (typeof item === "string") return document.createTextNode("");
  if (item.tag !== "button") return el(item.tag, item.attributes);
  // The code is read at the click, because it may still be growing.
  const copy = copyButton({ toString: () => copy.closest("figure").querySelector("code").textContent }, "Copy code");
  return copy;
}

function rewrite(node, old, text) {
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}
