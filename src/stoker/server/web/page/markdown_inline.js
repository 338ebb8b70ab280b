// Reads the code, links and emphasis within Markdown's blocks, by the rule at the top of markdown.js.

export const item = (tag, children, attributes) => ({ tag, attributes, children });

// Every span has a maximum length, so a reply full of opening marks still takes linear time.
export const CODE_SPAN = /(?<![`\\])(?<ticks>`+)(?!`)(?<code>[^\n]{1,2000}?)(?<!`)\k<ticks>(?!`)/y;
export const FORMULA =
  /\$\$[^$`\n]{1,500}\$\$|(?<![\w$])\$(?!\s)[^$`\n]{1,500}(?<!\s)\$(?![\w{(])|\\\([^`\n]{1,500}?\\\)|\\\[[^`\n]{1,500}?\\\]/y;
const LINK = /((?<!\w)!)?\[([^[\]]{0,1000})\]\(((?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})( "[^"]{0,200}")?\)/iy;
const ADDRESS = /(?<!\w)https?:\/\/(?:[^\s<>"`()]|\([^\s<>"`()]{0,200}\)){1,2000}(?<![.,:;!?'\]*~])/y;

// Each builds the items for a match, or returns null if the match is text after all.
const VERBATIM = [
  [CODE_SPAN, codeSpan],
  [FORMULA, ([formula]) => [formula]],
];
const SPANS = [
  ...VERBATIM,
  [LINK, labelledLink],
  [/<(https?:\/\/[^\s<>]{1,2000})>/y, ([, address]) => [link(address, [address])]],
  [ADDRESS, ([address]) => [link(address, [address])]],
];

export function inline(text, spans = SPANS) {
  const [items, openers] = [[], []];
  let done = 0;
  for (const { 0: start, index } of text.matchAll(/\*+|_+|~+|`+|[\\$![<]|http/g)) {
    if (index < done) continue;
    items.push(text.slice(done, index));
    done = index;
    if ("*_~".includes(start[0])) {
      readMarks(text, index, start, items, openers);
      done += start.length;
      continue;
    }
    for (const [pattern, build] of spans) {
      pattern.lastIndex = index;
      const match = pattern.exec(text);
      const built = match && build(match);
      if (!built) continue;
      items.push(...built);
      done += match[0].length;
      break;
    }
  }
  return joined([...items, text.slice(done)]);
}

function joined(parts) {
  const items = [];
  for (const part of parts) {
    if (typeof part === "string" && typeof items.at(-1) === "string") items[items.length - 1] += part;
    else if (part) items.push(part);
  }
  return items;
}

/** Backticks with a space inside only one of them are quotes, as in "`a' or `b'". */
function codeSpan({ groups: { code } }) {
  if (code.startsWith(" ") !== code.endsWith(" ") && code.includes("'")) return null;
  return [item("code", [code.includes("`") ? code.replace(/^ (.+) $/, "$1") : code])];
}

/** An image becomes a link: loading it would tell its host what the model put in the address. */
function labelledLink([, isImage, label, address, title = ""]) {
  const words = label.trim() ? inline(label, VERBATIM) : [address];
  return [link(address, isImage ? ["Image: ", ...words] : words), title];
}

function link(address, label) {
  return item("a", label, { href: address, title: address, target: "_blank", rel: "noopener noreferrer" });
}

const MAX_OPENERS = 8;
// These scripts put no spaces between words, or between a word and its ending.
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{sc=Hangul}\p{sc=Thai}\uff00-\uffef]/u;
const isOperand = (character) => /[\p{L}\p{N}]/u.test(character) && !UNSPACED.test(character);

/** Lets a run of `*`, `_` or `~` close emphasis, or else remembers that it may open some. Until then it is text. */
function readMarks(text, at, run, items, openers) {
  const [before = " ", after = " "] = [text[at - 1], text[at + run.length]];
  const isEnclosed = before === after && /["'/]/.test(before);
  const isMarkup = (run[0] === "~" ? run.length === 2 : run.length <= 3) && before !== "\\" && !isEnclosed;
  let left = run.length;
  while (isMarkup && left && /\S/.test(before)) {
    const fits = (opener) => opener.run[0] === run[0] && (opener.left === left || opener.left === 3 || left === 3);
    const depth = openers.findLastIndex(fits);
    if (depth < 0) break;
    const opener = openers[depth];
    const marks = run.slice(0, Math.min(left, opener.left));
    if (!endsWord(marks, before, text.slice(at + run.length, at + run.length + 2), text.slice(opener.end, at))) break;
    openers.length = depth;
    if (!isPhrase(marks, text.slice(opener.end, at))) break;
    const inside = joined(items.splice(opener.index + 1));
    items[opener.index] = items[opener.index].slice(marks.length);
    items.push(emphasis(marks, inside));
    left -= marks.length;
    opener.left -= marks.length;
    if (opener.left) openers.push(opener);
  }
  const followsOpener = openers.at(-1)?.end === at;
  if (isMarkup && left === run.length && startsWord(run, followsOpener ? " " : before, after)) {
    if (openers.length === MAX_OPENERS) openers.shift();
    openers.push({ run, left, index: items.length, end: at + run.length });
  } else if (left && openers.at(-1)?.run === run) {
    openers.pop(); // These marks are text, so the last ones of their kind probably were too.
  }
  items.push(run.slice(0, left));
}

// Two stars mean bold more often than a power, so the rules for them are looser.
const isBold = (marks) => marks.startsWith("**");

function startsWord(marks, before, after) {
  if (/\s/.test(after)) return false;
  if (isBold(marks)) return UNSPACED.test(after) || !(isOperand(before) || /[)\]}_]/.test(before));
  // A straight quote starts a string, as in '*test*'.
  return /[\s([\p{Pi}—–。，、：（「]/u.test(before) && !/[.,;:/\\)\]}=+?|^>_-]/.test(after);
}

/** `after` is the next two characters, which tell a full stop from the dot in "*a*.py". */
function endsWord(marks, before, after, inside) {
  if (isBold(marks)) {
    const isInitial = /^\p{Lu}\p{L}{0,9}$/u.test(inside) && /^\p{Ll}/u.test(after); // As in "**A**tomic".
    return !isOperand(after[0] ?? " ") || before === ":" || UNSPACED.test(before) || isInitial;
  }
  return !/[/_([{=+|^-]/.test(before) && /^(?:$|[\s,;:!?)\]"'\p{Pf}—–…*~。，、：）」]|\.(?!\w)|-\p{L})/u.test(after);
}

/** Whether the text between two marks is words, and not part of a name, a glob or an expression. */
function isPhrase(marks, text) {
  if (!/[\p{L}\p{N}\p{S}]/u.test(text)) return false;
  if (/^(?!\w{1,2}\))[^(]*\)|\([^()]*$/.test(text)) return false; // A lone parenthesis may only end a label: "1)".
  if (isBold(marks)) return !(text.startsWith("/") && /\*|\/$/.test(text));
  if (marks[0] === "_" && (text.includes("_") || !/\s/.test(text))) return false; // As in `_fields_` or `__init__`.
  return !/[\\\n]/.test(text);
}

function emphasis(marks, inside) {
  if (marks[0] === "~") return item("del", inside);
  const words = marks.length === 2 ? inside : [item("em", inside)];
  return marks.length === 1 ? words[0] : item("strong", words);
}
