// What highlight.js knows of each language.
//
// A rule is [kind, pattern], or [null, pattern, language] for code in another language. The first rule that matches at a
// position wins. A "word" is looked up in the language's lists. With `namesAreCode`, any other word is a type if it is
// capitalised, and a function if it is called. To keep the time linear, a pattern either consumes what it scans or scans a
// bounded length. So a string or comment that is not closed yet runs to the end of its line, or of the code.

const { raw } = String;
const END = raw`(?![^])`;

const between = (open, close) => new RegExp(raw`${open}[^]*?(?:${close}|${END})`);
const quoted = (mark, stop = raw`\n`) => new RegExp(raw`${mark}[^${mark}\\${stop}]*(?:\\[^]?[^${mark}\\${stop}]*)*${mark}?`);
const prefixed = (prefix, { source }) => new RegExp(prefix + source);

const WORD = ["word", /[A-Za-z_$\u00c0-\u1fff][\w$\u00c0-\u1fff]*/];
const NUMBER = ["constant", /(?:\d|(?<![\w.])\.\d)(?:[eE][-+]\d|\w|\.(?=\d))*/];
const DOUBLE = ["string", quoted('"')];
const SINGLE = ["string", quoted("'")];
const CHARACTER = ["string", /'(?:[^'\\\n]{1,2}|\\[^\n][^'\n]{0,9})'/];
const TRIPLE = ["string", between('"""', '"""')];
const HASH_COMMENT = ["comment", /(?<!\S)#.*/];
const BLOCK_COMMENT = ["comment", between(raw`/\*`, raw`\*/`)];
const C_COMMENTS = [["comment", /\/\/.*/], BLOCK_COMMENT];
const ANNOTATION = ["meta", /@[A-Za-z_][\w.]*/];
const QUOTED_KEY = ["property", /"(?:[^"\\\n]|\\.){0,200}"(?= {0,8}:)/];

const C_KEYWORDS = "break case const continue default do else enum for goto if return static switch volatile while";
const C_TYPES = "char double float int long short void";

export const LANGUAGES = [
  {
    names: "python py python3 py3 pyi pycon ipython",
    rules: [
      ["comment", /#.*/],
      ["string", between(`(?:[rRbBfFuU]{1,2})?(?<triple>"""|''')`, raw`\k<triple>`)],
      ["string", prefixed("(?:[rRbBfFuU]{1,2})?", quoted('"'))],
      ["string", prefixed("(?:[rRbBfFuU]{1,2})?", quoted("'"))],
      ["meta", /(?<!\S)@[A-Za-z_][\w.]*|^>>>/],
      ["keyword", /(?:match|case)(?= [^=\n].{0,200}:$)/],
      NUMBER,
      WORD,
    ],
    keywords: `and as assert async await break class continue def del elif else except finally for from global if import in
      is lambda nonlocal not or pass raise return try while with yield`,
    constants: "True False None",
    types: "bool bytes dict float int list object set str tuple",
    namesAreCode: true,
  },
  {
    names: "javascript js jsx mjs cjs node typescript ts tsx",
    rules: [
      ...C_COMMENTS,
      DOUBLE,
      ["string", prefixed(raw`(?<!\w)`, quoted("'"))], // JSX text has apostrophes.
      ["string", quoted("`", "")],
      // A slash starts a regular expression only where a value is expected.
      ["string", /\/(?<=(?:[=(,:[!&|?;]|=>|return) ?\/)(?:[^/\\[\n]|\\.|\[(?:[^\]\\\n]|\\.){0,50}\]){1,200}\/[a-z]*/],
      ANNOTATION,
      ["function", /(?<=\.)[a-z_$][\w$]*(?=\()/],
      [null, /(?<=[^.]\.)[a-z_$][\w$]*/],
      ["keyword", /(?:type|namespace|get|set)(?= [A-Za-z_])/],
      NUMBER,
      WORD,
    ],
    keywords: `abstract as async await break case catch class const continue debugger declare default delete do else enum
      export extends finally for from function if implements import in instanceof interface keyof let new of private
      protected public readonly return satisfies static super switch this throw try typeof var void while yield`,
    constants: "true false null undefined NaN Infinity",
    types: "any bigint boolean never number string symbol unknown",
    namesAreCode: true,
  },
  {
    names: "json jsonc json5 jsonl ndjson",
    rules: [...C_COMMENTS, QUOTED_KEY, DOUBLE, NUMBER, WORD],
    constants: "true false null",
  },
  {
    names: "shell sh bash zsh ksh console shell-session",
    rules: [
      HASH_COMMENT,
      [null, /\\[^]/],
      ["string", between(raw`(?<!<)<<-? ?['"]?(?<end>[A-Z_]{1,40})\b`, raw`^\t*\k<end>$`)],
      ["string", quoted('"', "")],
      ["string", between(raw`(?<![A-Za-z])'`, "'")],
      ["property", /\$(?:\{[^}\n]*\}?|\w+|[?#@*!$])/],
      ["constant", /(?<!\S)--?[A-Za-z][\w-]*/],
      ["word", /[\w./-]+/],
    ],
    keywords: `alias break case cd continue declare do done echo elif else esac eval exec exit export fi for function if in
      local printf read readonly return select set shift source sudo then trap unset until while`,
  },
  {
    names: "c h cpp c++ cc cxx hpp cuda cu",
    rules: [
      ...C_COMMENTS,
      ["meta", /# ?include ?<[^>\n]*>?|# {0,8}[a-z]+/],
      ["string", between(raw`R"(?<end>\w{0,16})\(`, raw`\)\k<end>"`)],
      DOUBLE,
      CHARACTER,
      NUMBER,
      WORD,
    ],
    keywords: `${C_KEYWORDS} alignas auto catch class co_await co_return co_yield concept const_cast consteval constexpr
      decltype delete dynamic_cast explicit extern final friend inline mutable namespace new noexcept operator override
      private protected public reinterpret_cast requires sizeof static_assert static_cast struct template this throw try
      typedef typename union using virtual`,
    constants: "true false NULL nullptr",
    types: `${C_TYPES} bool signed unsigned size_t int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t`,
    namesAreCode: true,
  },
  {
    names: "rust rs",
    rules: [
      ...C_COMMENTS,
      ["meta", /#!?\[[^\]\n]*\]?/],
      ["string", between(`b?r(?<hashes>#{0,8})"`, raw`"\k<hashes>`)],
      ["string", prefixed("b?", quoted('"', ""))],
      ["meta", /'[a-z_]\w*\b(?!')/],
      CHARACTER,
      ["function", /[a-z_]\w*!(?!=)/],
      NUMBER,
      WORD,
    ],
    keywords: `as async await break const continue crate dyn else enum extern fn for if impl in let loop match mod move mut
      pub ref return self static struct super trait type unsafe use where while`,
    constants: "true false",
    types: "bool char f32 f64 i8 i16 i32 i64 i128 isize str u8 u16 u32 u64 u128 usize",
    namesAreCode: true,
  },
  {
    names: "go golang",
    // A capital letter exports a name of any kind.
    rules: [...C_COMMENTS, DOUBLE, CHARACTER, ["string", between("`", "`")], ["function", /[A-Z]\w*(?=\()/], NUMBER, WORD],
    keywords: `break case chan const continue default defer else fallthrough for func go goto if import interface map
      package range return select struct switch type var`,
    constants: "true false nil iota",
    types: "any bool byte error float32 float64 int int8 int16 int32 int64 rune string uint uint8 uint16 uint32 uint64",
    namesAreCode: true,
  },
  {
    names: "java",
    rules: [...C_COMMENTS, TRIPLE, DOUBLE, CHARACTER, ANNOTATION, NUMBER, WORD],
    keywords: `${C_KEYWORDS} abstract assert catch class extends final finally implements import instanceof interface native
      new package permits private protected public record sealed super synchronized this throw throws transient try var`,
    constants: "true false null",
    types: `${C_TYPES} boolean byte`,
    namesAreCode: true,
  },
  {
    names: "csharp cs c#",
    rules: [...C_COMMENTS, TRIPLE, ["string", between('@"', '"')], DOUBLE, CHARACTER, NUMBER, WORD],
    keywords: `${C_KEYWORDS} abstract as async await base catch class delegate event finally foreach get in init interface
      internal is lock namespace new out override params partial private protected public readonly record ref sealed set
      struct this throw try typeof using var virtual where yield`,
    constants: "true false null",
    types: `${C_TYPES} bool byte decimal object string uint ulong`,
    namesAreCode: true,
  },
  {
    names: "sql mysql postgres postgresql psql plsql sqlite tsql",
    rules: [["comment", /--.*/], BLOCK_COMMENT, ["string", between("'", "'")], ["property", /"[^"\n]*"?|`[^`\n]*`?/], NUMBER, WORD],
    keywords: `add all alter and as asc begin between by cascade case check column commit conflict constraint create cross
      database default delete desc distinct drop else end except exists explain foreign from full function group having if
      ilike in index inner insert intersect into is join key left like limit not offset on or order outer over partition
      primary recursive references replace returning right rollback select set table then transaction trigger union unique
      update using values view when where with`,
    constants: "true false null",
    types: "bigint blob boolean char date decimal double float int integer jsonb numeric real serial text timestamp varchar",
    ignoresCase: true,
    namesAreCode: true,
  },
  {
    names: "html htm xhtml xml svg vue svelte",
    rules: [
      ["comment", between("<!--", "-->")],
      ["meta", /<[!?][^>]*>?/],
      [null, between(raw`(?<=>)(?<=<script\b[^<>]{0,200}>)`, "(?=</script)"), "js"],
      [null, between(raw`(?<=>)(?<=<style\b[^<>]{0,200}>)`, "(?=</style)"), "css"],
      [null, /<\/?[a-z](?:[^<>"']+|"[^"]*"?|'[^']*'?)*>?/, "html-tag"],
      ["constant", /&#?\w+;/],
    ],
    ignoresCase: true,
  },
  {
    names: "html-tag",
    rules: [["keyword", /<\/?[\w:.-]+|\/?>/], ["string", /"[^"]*"?|'[^']*'?/], ["property", /[\w:@.-]+/]],
  },
  {
    names: "css scss less",
    rules: [
      BLOCK_COMMENT,
      ["comment", /(?<!\S)\/\/.*/],
      DOUBLE,
      SINGLE,
      ["keyword", /@[\w-]+|!important/],
      ["property", /(?<![\w.#-])[\w-]+(?=:(?:\s|[^{};\n]{0,200}[;}]))/],
      ["constant", /#[\da-fA-F]{3,8}\b(?! ?\{)|-?\.?\d[\d.]*(?:%|[a-z]*)/],
      ["type", /[.#][A-Za-z_][\w-]*/],
      ["word", /[\w-]+/],
    ],
    namesAreCode: true,
  },
  {
    names: "yaml yml",
    rules: [
      HASH_COMMENT,
      ["meta", /^(?:---|\.\.\.)$|(?<!\S)[&*][\w-]+/],
      QUOTED_KEY,
      ["property", /(?<![^\s{,])[\w./-]+(?=:(?!\S))/],
      ["string", prefixed(raw`(?<!\w)`, quoted('"'))],
      ["string", prefixed(raw`(?<!\w)`, quoted("'"))],
      ["constant", /(?:\d[\d.]*|true|false|null)(?= ?(?:$|[#,\]}]))/],
      [null, /[\w.:/-]+/],
    ],
  },
  {
    names: "toml ini cfg",
    rules: [
      HASH_COMMENT,
      ["comment", /^;.*/],
      ["type", /^\[.*/],
      TRIPLE,
      ["string", between("'''", "'''")],
      DOUBLE,
      ["string", /'[^'\n]*'?/],
      ["property", /(?<![\w.-])[\w.-]+(?= {0,40}=)/],
      NUMBER,
      WORD,
    ],
    constants: "true false",
  },
  {
    names: "dockerfile docker containerfile",
    rules: [HASH_COMMENT, ["keyword", /^[A-Z]+\b|\bAS\b/], DOUBLE, ["property", /\$\{?\w+\}?/]],
  },
  {
    names: "diff patch udiff",
    rules: [["meta", /^(?:@@|diff |index |--- |\+\+\+ ).*/], ["inserted", /^\+.*/], ["deleted", /^-.*/]],
  },
];
