"""How a reply's text is shown: Markdown, and the code in it."""

import random
import re
from contextlib import closing

import pytest

from tests.web.browsers import Device, expect

ORDINARY = """# Title

Some **bold *and* more**, `co*de*`, _this one_, ~~that~~, ***both***, **A**tomic and [a link](https://example.com/a_(b)).
这是**重点**内容, (*"Well,"* she said) **`x`**: **.gitignore**, **src/**, **on
two lines** and **https://example.com/__a__**.

3. three
   - inner
\t+ deeper

7) seven

| a | b |
|---|--:|
| 1 | x \\| y |

> quoted

---
```py title="a b.py"
if a < b:
    pass
```"""
# Each may stand anywhere in a line, next to any other.
LITERALS = r"""
__init__.py __init__ __name__ obj.__dict__ a__b__c _private snake_case_name _a_b_ __all__, ____ _fields_
*.py *.* **/*.js src/**/*.ts **/build/** *_test.go *a*.py 2*3*4 2**3**4 (a)**2 a*b x*(y)*z 长*宽*高 ***-**-1234
COUNT(*) "*" '*test*' "_value_" /*a*/ f(*args) f(**kwargs)
C:\Users\me\.config C:\_cache\#1 C:\*.txt C:\dir\ \\server\share\$x \d+\.\d* ^\[\w+\]$ \*a\* a\_b \{x\} \\
\(a*b*c\) $x_1*y_2$ $*a*$ \frac{a}{b}_i
~/x ~5 a~~b <T> Vec<Box<T>> &amp; #include #1 >=5 >>> a[i](x) [a](b.md) ![a](b.png) [x] [^1] 2024. 007. -1
""".split()  # noqa: SIM905
LITERALS += ["a * b * c", "a ** b", "x\u2028y"]
# Each is a template, and the text that it shows.
PLACES = [
    ("{}", "{}"),
    ("One **two** {} *three* `four`", "One two {} three four"),
    ("## A {}", "A {}"),
    ("- A {}\n- b", "A {}b"),
    ("1. a\n   - B {}", "aB {}"),
    ("> A {}", "A {}"),
    ("| a | b |\n|-|-|\n| c | {} |", "abc{}"),
    ("a\n    {}", "a\n    {}"),
    ("`a {} b`", "a {} b"),
]
SAMPLES = {
    "py": 'keyword def, function f, string """a\n#""", comment # b, constant 1e-3, type ValueError, meta @a.b',
    "TS": "keyword const, string `a\n//`, comment /* b */, string /[/']/g, type number, constant null",
    "json": 'property "a", string "b\\"", constant 1.5, constant true',
    "bash": "keyword for, property ${a#b}, string 'c\\', constant --all, string <<EOF\nit's\nEOF\n, comment # d",
    "c++": 'meta #include <a.h>, type int, string \'"\', string R"x(")x", constant 0xFFu, comment // b',
    "rust": "meta #[test], keyword fn, meta 'a, string 'b', function println!, string r#\"\"\"#, type u8",
    "go": "keyword func, string `a\\`, function Println, constant nil",
    "java": "meta @Override, keyword class, type String, string '\\''",
    "sql": "keyword Select, string 'a\\', comment -- b\n, constant NULL, type INT",
    "html": 'keyword <script, property a, string "b", keyword >, keyword let, keyword </script, keyword >',
    "css": "type .a, property color, constant #fff, constant 1.5em, keyword @media",
    "yml": "property a-b, constant 1\n, string 'c#', comment # d",
    "toml": 'type [a.b]\n, property c, string "d", constant false',
    "diff": "meta --- a\n, deleted -b\n, inserted +c\n",
}
_TOOLS = """async () => {
    const { showMarkdown } = await import("./web/markdown.js");
    const box = document.body.appendChild(document.createElement("div"));
    box.className = "prose";
    const fresh = (text) => {
        const parent = document.createElement("div");
        showMarkdown(parent, text);
        return parent;
    };
    return { box, fresh, show: (text) => showMarkdown(box, text) };
}"""


@pytest.fixture(scope="module")
def run(browser, server):
    """Runs a function's body in the page. It may use `given`, `fresh(text)`, and `show(text)`, which updates `box`."""
    with closing(Device(browser, server.url, server.key)) as device:
        tools = device.open(server.url).page.evaluate_handle(_TOOLS)
        yield lambda body, given=None: tools.evaluate(f"({{ box, fresh, show }}, given) => {{ {body} }}", given)


def texts_of(run, sources, selector=None):
    body = """const [sources, selector] = given;
        return sources.map(fresh).map((all) => selector ? [...all.querySelectorAll(selector)] : [all])
            .map((nodes) => nodes.map((node) => node.textContent))"""
    return [found if selector else found[0] for found in run(body, [list(sources), selector])]


def sample(language):
    """Returns code, and the kind and text of each of its tokens."""
    tokens = [token.split(" ", 1) for token in SAMPLES[language].split(", ")]
    after = {"f": "( ", "Println": "( ", '"a"': ": ", "color": ": ", "a-b": ": ", "c": " = ", "/* b */": " = "}
    code = "".join(
        text + after.get(text, "" if text.endswith("\n") else "\n" if kind == "comment" else " ")
        for kind, text in tokens
    )
    return code, [[f"code-{kind}", text.removesuffix("\n")] for kind, text in tokens]


def test_ordinary_markdown_in_a_reply(user):
    user.script(ORDINARY)
    reply = user.say("Write")
    expected = {
        "h2": ["Title"],
        "strong": [
            "bold and more",
            "both",
            "A",
            "重点",
            "x",
            ".gitignore",
            "src/",
            "on\ntwo lines",
            "https://example.com/__a__",
        ],
        "em": ["and", "this one", "both", '"Well,"'],
        "del": ["that"],
        "p code": ["co*de*", "x"],
        "a[href='https://example.com/a_(b)'][rel~=noreferrer]": ["a link"],
        "a[href='https://example.com/__a__']": ["https://example.com/__a__"],
        "ol > li[value='3'] > p, ol > li[value='7'][data-marker=')'] > p": ["three", "seven"],
        "ol ul li > p": ["inner", "deeper"],
        "td.right": ["x | y"],
        "blockquote": ["quoted"],
        "hr": [""],
        "figcaption span": ['py title="a b.py"'],
        ".code-keyword": ["if", "pass"],
    }
    assert {selector: reply.locator(selector).all_text_contents() for selector in expected} == expected
    user.button("Copy code").click()
    expect(user.button("Copy code")).to_have_text("Copied")
    assert user.clipboard() == "if a < b:\n    pass"


def test_both_sides_show_code_as_it_was_written(user):
    text = "Run __init__.py in C:\\Users\\me\\.config:\n    if  a:\n\t\tb"
    user.script(text)
    assert user.say(f"  **{text}**").locator("p").inner_text() == text
    assert user.last.locator(".message p").inner_text() == f"  **{text}**"


def test_names_paths_globs_and_formulas_keep_every_character(run):
    pick = random.Random(0)
    phrases = LITERALS + [" ".join(pick.choices(LITERALS, k=pick.randint(2, 5))) for _ in range(300)]
    cases = {source.format(phrase): shown.format(phrase) for phrase in phrases for source, shown in PLACES}
    assert [
        (source, text) for source, text in zip(cases, texts_of(run, cases), strict=True) if text != cases[source]
    ] == []


def test_marks_that_start_no_block_stay(run):
    cases = {
        "- > 5 is high\n- # of rows\n- + or -": "> 5 is high# of rows+ or -",
        "| a | b |\n|-|-|\n| P(x|y) | `c | d` |": "abP(x|y)c | d",
        "| a | b |\n|-|-|\n| 1 | 2 | 3 |\nUse a | b": "ab12 | 3Use a | b",
        "| a |\n|-|\n| $\\|x\\|$ |": "a$\\|x\\|$",
        '[a](https://example.com "Its title") Wow![b](https://example.com)': 'a "Its title" Wow!b',
        "**__init__** and ***.py**": "__init__ and *.py",
    }
    whole = ["* * * * * backup", ">>> 1\n>file", "f(x)\n~~~~~^^^", "Name:\n_______", "42.", "42. ", "# ", "-", ">"]
    whole += ["$$\na\n- b\n+ c\n$$", "\\[\n- a\n\\]", "`a' or `b'", "(*p) and (int*)", "a\n    # note", "*a\nb*"]
    whole += ["# Install it\npip install a", "x = 1\n# Double it", "# a\n# b"]
    cases["# Title\n## Part\nText"] = "TitlePartText"
    cases |= {source: source.rstrip() for source in whole}
    assert dict(zip(cases, texts_of(run, cases), strict=True)) == cases


def test_a_code_block_keeps_its_source(run):
    cases = {
        "1. Run:\n   ```\n   if a:\n   \tb\n   ```": "if a:\n\tb",
        "1. Run:\n   ```\nif a:\n    b\n   ```\n2. Done": "if a:\n    b",
        "- ```\n  a\n   b\n  ```": "a\n b",
        "```md\n```sh\nls\n```\nEnd\n```": "```sh\nls\n```\nEnd",
        "````\n```\n````": "```",
        "```py\r\na \r\n\r\nb\r\n```\r\n": "a \r\n\r\nb",
        "~~~\n\n  a\n\n~~~": "\n  a\n",
    }
    assert texts_of(run, cases, "code") == [[code] for code in cases.values()]


def test_any_text_loses_only_marks_and_streams_to_the_same_result(run):
    pick = random.Random(1)
    pieces = [
        *"*_~`#>-+|\\$[]()!<\"'.:",
        "**",
        "```",
        "\n",
        "\n",
        "\n",
        " ",
        " ",
        " ",
        "  ",
        "\t",
        "\r",
        "a",
        "bé",
        "字",
    ]
    pieces += ["\n- ", "\n12. ", "\n> ", "\n# ", "\n|a|b|\n|-|-|\n", "http://a.b", "\u2028"]
    sources = ["".join(pick.choices(pieces, k=30)).replace("\\|", "|") for _ in range(150)]
    sources.append(ORDINARY.replace("\\|", "or"))
    body = """return given.flatMap((source) => [...source].map((_, end) => {
        const text = [...source].slice(0, end + 1).join("");
        show(text);
        const copy = fresh(text);
        if (copy.innerHTML !== box.innerHTML) throw Error(`Streaming changed ${JSON.stringify(text)}`);
        for (const one of copy.querySelectorAll("button")) one.remove();
        for (const one of copy.querySelectorAll("li[value]")) one.prepend(one.value + one.dataset.marker);
        for (const one of copy.querySelectorAll("a")) if (one.title !== one.text) one.append(`(${one.title})`);
        return [text, copy.textContent];
    })).flat().join("\\0")"""
    found = run(body, sources).split("\0")
    marks = re.compile(r"[\s*_~`#>+|:<[\]-]")
    pairs = zip(found[::2], found[1::2], strict=True)
    assert [(text, shown) for text, shown in pairs if marks.sub("", shown) != marks.sub("", text)] == []


def test_any_nesting_can_be_shown(run):
    pieces = ("> ", "- ", "- a\n ", "*a ", "**_", "[", "[a](", "`a", "|", "http://", "$a ", "\\(")
    sources = [piece * 3000 + "x" for piece in pieces] + ["**a *b " * 3000 + "b* a** " * 3000 + "x"]
    assert all(text.endswith("x") for text in texts_of(run, sources))


def test_each_language_is_highlighted(run):
    body = """return given.map((text) => [...fresh(text).querySelectorAll(".piece span")])
        .map((tokens) => tokens.map((token) => [token.className, token.textContent]))"""
    found = run(body, [f"```{language}\n{sample(language)[0]}" for language in SAMPLES])
    assert dict(zip(SAMPLES, found, strict=True)) == {language: sample(language)[1] for language in SAMPLES}
    assert run(body, ["```constructor\nif 1", "```\nif 1"]) == [[], []]


def test_highlighting_never_changes_the_code(run):
    pick = random.Random(2)
    pieces = [*"".join(SAMPLES.values()).replace("`", "").split(","), *"\"'\\/*<>#$😀\t", "`x", "\n", "\n\n", "\r\n"]
    cases = [
        (language, "".join(pick.choices(pieces, k=size)) + ".") for language in SAMPLES for size in [5] * 20 + [600]
    ]
    sources = [f"```{language}\n{code}\n```" for language, code in cases]
    assert texts_of(run, sources, "code") == [[code] for _, code in cases]


def test_a_long_block_keeps_its_lines_and_the_selection_while_it_grows(run):
    code = "".join(f'def f{n}():\n    """Doc\n\n    {n}."""\n\n\n' for n in range(300)) + "end"
    body = """show("```py\\n" + given.slice(0, 20));
        const [pre, word] = [box.querySelector("pre"), box.querySelector(".code-function")];
        getSelection().selectAllChildren(word);
        for (let end = 20; end < given.length + 97; end += 97) show("```py\\n" + given.slice(0, end));
        const kept = [getSelection().toString(), pre.isConnected];
        getSelection().selectAllChildren(pre);
        const [selected, height] = [getSelection().toString(), pre.offsetHeight];
        pre.firstChild.textContent = given;
        const grown = height / pre.offsetHeight;
        box.replaceChildren();
        return [kept, selected, grown]"""
    assert run(body, code) == [["f0", True], code, pytest.approx(1, abs=0.001)]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_colour_is_readable(run, theme):
    def luminance(colour):
        channels = (int(number) / 255 for number in re.findall(r"\d+", colour))
        linear = (value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels)
        return sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), linear, strict=True)) + 0.05

    body = """document.documentElement.dataset.theme = given[0];
        show(given[1]);
        const colours = [...box.querySelectorAll(".piece span")].map((token) => getComputedStyle(token).color);
        return [getComputedStyle(box.firstChild).backgroundColor, ...new Set(colours)]"""
    text = "".join(f"```{language}\n{sample(language)[0]}\n```\n" for language in SAMPLES)
    background, *colours = map(luminance, run(body, [theme, text]))
    assert len(colours) == 8
    assert min(max(one / background, background / one) for one in colours) >= 4.5  # This is WCAG's level AA.
