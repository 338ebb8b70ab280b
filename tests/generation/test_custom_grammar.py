"""A custom tool's Lark grammar holds in every call format, and leaves the rest of the reply free."""

import json
import random
from functools import cache

import pytest

from stoker.api.openai.responses.output import CustomInput
from stoker.api.openai.responses.tools import Toolbox
from stoker.generation.input.grammars.custom import MAX_DEPTH
from stoker.request_warnings import collect_warnings
from stoker.text.formats import CALL_FORMATS, Envelope, Filler, Keywords, Quoted, Tags, ToolName
from tests.generation.matchers import allows, checker, matcher, random_replies
from tests.text.families import FORMATS, OWN, PUT, calls, family, sampled, with_and_without_controls

EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "file " /(.+)/ LF line+  // Each line ends where its text could go on.
line: ("+" | "-") /(.*)/ LF -> changed
    | "@" LF
%import common.LF
"""
GOOD = 'BEGIN\nfile a b.py\n+print("é\\n\t🦉") \x01</b>\n-\n@\nEND'
SUMS = """
?start: sum
sum: sum "+" atom | atom
atom: NUMBER | "-" atom | "(" sum ")" | ESCAPED_STRING
%import common (NUMBER, ESCAPED_STRING)
%import common.WS -> BLANK
%ignore BLANK
"""


def offered(*definitions):
    toolbox = Toolbox()
    formats = [{"type": "grammar", "syntax": "lark", "definition": one} for one in definitions]
    toolbox.add([{"type": "custom", "name": f"edit{n or ''}", "format": one} for n, one in enumerate(formats)], "tools")
    return toolbox


@cache
def tools(definition=EDITS):
    return [*offered(definition).chat_options("auto")["tools"], PUT]


def call(name, tool, **strings):
    """Returns a call with one string argument, as the format writes it."""
    fmt, ((key, text),) = CALL_FORMATS[name], strings.items()
    syntax, arguments = fmt.arguments, json.dumps(strings, ensure_ascii=False)
    if isinstance(syntax, Tags):
        arguments = f"{syntax.key}{key}{syntax.value}{syntax.pad}{text}{syntax.pad}{syntax.end}"
    elif isinstance(syntax, Quoted):
        arguments = f"{{{key}:{syntax.quote}{text}{syntax.quote}}}"
    elif isinstance(syntax, Keywords):
        arguments = f"{key}={json.dumps(text, ensure_ascii=False)}"
    elif isinstance(syntax, Envelope):
        arguments = f'{{"name": "{tool}", "{syntax.key}": {arguments}}}'
    filler = "0" if name == "kimi" else "abcdefghi"
    head = "".join({ToolName: tool, Filler: filler}.get(type(part), part) for part in fmt.headers[0])
    return fmt.start + head + arguments + fmt.tail + fmt.end


def opening(name):
    return "hm</think>\n\n" if name == "qwen-xml" else ""


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(OWN, FORMATS))
def test_the_input_follows_the_grammar_in_every_format(name, controls):
    model = family(name, controls)
    chosen, required = (checker(model, tools=tools(), tool_choice=choice) for choice in ("auto", "required"))
    for text in (GOOD, GOOD + "\n"):
        output = opening(name) + call(name, "edit", input=text)
        assert chosen(output)
        assert required(output)
        assert calls(model.reply(output, per_row=999, tools=tools())) == [("edit", {"input": text})]
    for text in ("", GOOD + "\n\n", GOOD[:-1], GOOD.replace("@", "x"), "\n" + GOOD):
        assert not chosen(opening(name) + call(name, "edit", input=text)), text


@pytest.mark.slow
@with_and_without_controls
@pytest.mark.parametrize("name", OWN)
def test_no_reply_has_a_call_outside_the_grammar(name, controls):
    for reply in random_replies(family(name, controls), name, tools=tools('start: "<" /(?s:.*)/ "]"')):
        inputs = [CustomInput().feed(one.raw_arguments) for one in reply.tool_calls if one.name == "edit"]
        assert all(text.startswith("<") and text.endswith("]") for text in inputs)


@pytest.mark.parametrize(
    ("name", "end"), [("qwen-xml", "</parameter>"), ("glm-4.7", "</arg_value>"), ("gemma", '<|"|>')]
)
def test_raw_text_cannot_hold_its_closing_marker(name, end):
    output = opening(name) + call(name, "edit", input=GOOD.replace("</b>", end))
    assert not allows(family(name), output, tools=tools())


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(OWN, FORMATS))
def test_text_and_other_tools_stay_free(name, controls):
    model, fmt = family(name, controls), CALL_FORMATS[name]
    quoted = "" if controls or name == "harmony" else f"`{''.join(fmt.triggers[:1])}` "
    put, edit = call(name, "put", other=f'{quoted}"a"\n\n'), call(name, "edit", input=GOOD)
    outputs = [put, f"\n{put}", f"Write {quoted}here.\n", ""]
    if name == "harmony":
        remark = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
        outputs = [put, remark + edit, "<|channel|>final<|message|>Done."]
    elif fmt.parallel:
        outputs.append(f"First:\n\n\n{put}\n\nThen: {edit}\nDone.")
    allowed = checker(model, tools=tools())
    assert [output for output in outputs if not allowed(opening(name) + output)] == []


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hermes", "<think>A <tool_call> may help.</think>Hi"),
        ("hermes", '<tool_call>\n{"name": "put", "arguments": {\n        "text": "\\u00e9"\n    }}\n</tool_call>'),
        ("llama", '{"type": "function", "name": "put", "arguments": {}}'),
        ("qwen-xml", "</think><tool_call>\n<function=put>\n<parameter=a b>x</parameter></function>\n</tool_call>"),
        ("qwen-xml", "</think><tool_call>\n<function=put>\n<parameter=text>\nx\n</function>\n</tool_call>"),
        ("qwen-xml", "Without closing this:\n" + call("qwen-xml", "edit", input=GOOD)),
        ("gemma", 'Hm.<|channel>thought\nMore.<channel|><|tool_call>call:put{ a b: [<|"|>}<|"|>] }<tool_call|>'),
    ],
)
def test_a_models_own_layout_is_allowed(name, output):
    assert allows(family(name, name == "gemma"), output, tools=tools())


def test_a_call_inside_reasoning_cannot_escape_the_grammar():
    good, bad = (call("qwen-xml", "edit", input=text) for text in (GOOD, "x"))
    unfinished = "<tool_call>\n<function=put>\n<parameter=text>\n</think>"
    for output in (bad, bad.replace("\n", "", 1), bad.replace("\n", "", 1) + good, good + bad, unfinished + bad):
        assert not allows(family("qwen-xml"), output, tools=tools())


@pytest.mark.slow
@with_and_without_controls
@pytest.mark.parametrize("name", OWN)
def test_no_mixture_of_broken_calls_escapes_the_grammar(name, controls):
    model, fmt, rng = family(name, controls), CALL_FORMATS[name], random.Random(name)
    offer = tools('start: "good"')
    allowed = checker(model, tools=offer)
    whole = [call(name, "edit", input="good"), call(name, "edit", input="bad"), call(name, "put", text="#")]
    unopened = [one.removeprefix("".join(fmt.triggers[:1])) for one in whole]
    pieces = [*whole, *unopened, *whole[2].split("#"), *fmt.markers(), "</think>", "\n", "`", " "]
    outputs = (rng.choice(["", opening(name)]) + "".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(600))
    replies = [model.reply(output, per_row=999, tools=offer) for output in filter(allowed, outputs)]
    edits = [one.raw_arguments for reply in replies for one in reply.tool_calls if one.name == "edit"]
    assert {CustomInput().feed(one) for one in edits} == {"good"}


def test_a_function_tag_alone_begins_the_grammar():
    for text in (GOOD, "x"):
        output = "</think>So:\n" + call("qwen-xml", "edit", input=text).removeprefix("<tool_call>\n")
        assert allows(family("qwen-xml"), output, tools=tools()) == (text == GOOD)


def nested(depth):
    return "(" * depth + "1" + ")" * depth


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        (SUMS, [' -(1.5 +\n"a\\"")+ 2 ', "+".join("1" * 200), nested(MAX_DEPTH - 1)], ["1 2", "(1", "1+", nested(99)]),
        ('start: e\ne: e "*" e | e "!" | "~" e | "x"', ["~~x!*x*~x!!", "*".join("x" * 99)], ["x~", "*x"]),
        ('start: a\na: b "x" | "y"\nb: a "z"', ["y", "y" + "zx" * 99], ["yz"]),
        ('start: e\ne: sum | "(" e ")" | "1"\nsum: e "+" e', ["(1+((1+1)+(1+(1+1+1))))+" * 9 + "1"], ["(1+)"]),
        ('start: "a".."c" ~ 2..3 ["ok"i] /x.y/s\n  |', ["abOKx\ny", ""], ["ax.y", "abd"]),
        (r'start: /(?i)[^a]\n\\(?s:.).\x22/ "\x41\t"', ['b\n\\\n\t"A\t'], ['A\n\\xx"A\t', 'b\n\\x\n"A\t']),
        ("start: /[a-z]+/ /[a-z]/ /\\p{Greek}\\//", ["abλ/"], ["aλ/"]),
    ],
)
def test_lark_means_the_same_raw_and_in_json(name, definition, good, bad):
    allowed = checker(family(name), tools=tools(definition))
    assert [text for text in good + bad if allowed(opening(name) + call(name, "edit", input=text))] == good


def test_tools_can_share_a_recursive_grammar():
    assert allows(
        family("hermes"), call("hermes", "edit1", input=nested(9)), **offered(SUMS, SUMS).chat_options("auto")
    )


def test_any_text_has_an_escaped_form():
    rng, characters = random.Random(0), [*map(chr, range(128)), "é", "🦉"]
    text = "".join(rng.sample(characters, len(characters)))
    for definition in ("start: /(.|\\n)*/", f"start: {json.dumps(text, ensure_ascii=False)}", r"start: /(\w|\W)+/"):
        assert allows(family("hermes"), call("hermes", "edit", input=text), tools=tools(definition))


@pytest.mark.parametrize(
    "definition",
    [
        "",
        "start: missing",
        'start: ("a"',
        "start: /(?=a)a/",
        "start: /(a/",
        "start: /a b/x",
        'start: "(" start ")"',
        'start: a | "x"\na: b "y"\nb: start "z"',
        "start: %json {}",
        "start: X\n%import other.X",
        'start: "a"\n' + " " * 70_000,
        "start: " + '"(" start ")" | ' * 1500 + '"a"',
    ],
    ids=lambda text: text[:24],
)
def test_a_grammar_that_cannot_be_enforced_gives_a_warning(definition):
    with collect_warnings() as warnings:
        toolbox = offered(definition)
    assert toolbox.unenforced == ["edit"]
    assert [(one.code, one.param) for one in warnings] == [("unenforced_constraint", "tools")]
    assert family("hermes").params(**toolbox.chat_options("auto")).ebnf is None


@pytest.mark.slow
def test_a_request_enforces_a_limited_number_of_grammars():
    with collect_warnings():
        assert offered(*['start: "a"'] * 65).unenforced == ["edit64"]


def test_a_bare_call_beside_a_schema_warns_that_its_grammar_is_not_enforced():
    with collect_warnings() as warnings:
        matcher(family("llama"), tools=tools(), json_schema={"type": "object"})
    assert ["'edit'" in one.message for one in warnings] == [True]
