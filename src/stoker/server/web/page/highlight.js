// Splits code into coloured tokens, as items for markdown.js. Their texts always add up to the code.

import { LANGUAGES } from "./highlight_languages.js";

// The browser lays out each piece alone, so a new line of a long block costs no more than one of a short block.
const PIECE_LENGTH = 2000;
const PIECE = { class: "piece" };
const attributesOfKinds = {};

export function highlighted(code, language) {
  const items = [];
  let [piece, length] = [[], 0];
  const add = (text, kind) => {
    const attributes = kind && (attributesOfKinds[kind] ??= { class: `code-${kind}` });
    if (text) piece.push(kind ? { tag: "span", attributes, children: [text] } : text);
    length += text.length;
  };
  let last = "";
  tokenize(code, language.toLowerCase(), (text, kind) => {
    for (let from = 0; ; ) {
      // A piece never ends with an empty line, which would have no height.
      let end = text.indexOf("\n", from + Math.max(PIECE_LENGTH - length, 0));
      while (end >= 0 && /[\r\n]/.test(text[end - 1] ?? last)) end = text.indexOf("\n", end + 1);
      add(text.slice(from, end < 0 ? undefined : end), kind);
      if (end < 0) break;
      items.push({ tag: "span", attributes: PIECE, children: piece }, "\n");
      [piece, length, from] = [[], 0, end + 1];
    }
    last = text.at(-1);
  });
  return [...items, { tag: "span", attributes: PIECE, children: piece }];
}

/** Calls `emit(text, kind)` for each token in order. Plain text has no kind. */
function tokenize(code, name, emit) {
  const language = compiled(name);
  let done = 0;
  for (const match of language ? code.matchAll(language.pattern) : []) {
    const [text] = match;
    const { kind, inner } = language.rules.find(({ group }) => match[group] !== undefined);
    const found = kind === "word" ? language.kindOfWord(text, code[match.index + text.length]) : kind;
    if (!text || !(found || inner)) continue;
    if (match.index > done) emit(code.slice(done, match.index));
    if (inner) tokenize(text, inner, emit);
    else emit(text, found);
    done = match.index + text.length;
  }
  if (done < code.length) emit(code.slice(done));
}

const BY_NAME = new Map(LANGUAGES.flatMap((language) => language.names.split(" ").map((name) => [name, language])));
const cache = new Map();

function compiled(name) {
  const language = BY_NAME.get(name);
  if (language && !cache.has(language)) cache.set(language, compile(language));
  return cache.get(language);
}

/** Joins a language's rules into one pattern, with a group for each. */
function compile({ rules, keywords = "", constants = "", types = "", ignoresCase, namesAreCode }) {
  const kinds = new Map();
  for (const [kind, words] of Object.entries({ keyword: keywords, constant: constants, type: types })) {
    for (const word of words.split(/\s+/)) kinds.set(word, kind);
  }
  const guess = (word, next) => (/^[A-Z]\w*?[a-z]/.test(word) ? "type" : next === "(" ? "function" : null);
  let groups = 1;
  return {
    pattern: new RegExp(rules.map(([, { source }]) => `(${source})`).join("|"), ignoresCase ? "gim" : "gm"),
    rules: rules.map(([kind, { source }, inner]) => {
      const group = groups;
      groups += new RegExp(`${source}|`).exec("").length;
      return { kind, group, inner };
    }),
    kindOfWord: (word, next) => kinds.get(ignoresCase ? word.toLowerCase() : word) ?? (namesAreCode && guess(word, next)),
  };
}
