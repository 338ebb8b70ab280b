"""Tool calls and reasoning as models miswrite them. A slip is repaired with a warning, or the call stays invalid."""

# ruff: noqa: RUF001

import json
import random
import re
from functools import cache
from itertools import pairwise

import jsonschema
import pytest

from stoker.generation.frames import aggregate_choice
from stoker.generation.output.processor import OutputProcessor
from stoker.protocol.output import EngineOutput
from stoker.text.cursor import Cursor
from stoker.text.formats import CALL_FORMATS, JsonObject, Tags
from tests.text.families import (
    ADD,
    FORMATS,
    OWN,
    QUESTION,
    calls,
    events,
    exchange,
    family,
    past_call,
    sampled,
    tool,
    with_and_without_controls,
)

STRING = {"type": "string"}
PUT = tool(
    "put",
    path=STRING,
    text=STRING,
    mode={"type": "object", "properties": {"user": STRING, "bits": {"type": "integer"}}},
    tags={"type": "array", "items": STRING},
    force={"type": "boolean"},
)
PUT["function"]["parameters"]["required"] = ["path"]
TOOLS = [PUT, ADD, tool("now")]
NOTE = {"path": "a.txt", "text": "milk"}
REPAIRED, INVALID, AMBIGUOUS = ["repaired_tool_call"], ["invalid_tool_call"], ["ambiguous_tool_call"]
TAGGED = [name for name, fmt in CALL_FORMATS.items() if isinstance(fmt.arguments, Tags)]
BARE_STRINGS = [*TAGGED, "gemma"]
IN_JSON = [name for name in OWN if name not in (*BARE_STRINGS, "lfm2")]
WITH_TRIGGER = [name for name in OWN if name not in ("harmony", "llama")]


@cache
def prompt(name, controls, options):
    return family(name, controls).prompt(**json.loads(options))


def run(name, output, finish="stop", controls=False, **options):
    """Returns the choice and the codes of its warnings. Each byte is a token, as in a stream."""
    model = family(name, controls)
    output = "</think>" + output if name == "qwen-xml" and "</think>" not in output else output
    processor = OutputProcessor(0, *prompt(name, controls, json.dumps({"tools": TOOLS} | options)), model.tokenizer)
    deltas = processor.feed(EngineOutput(rid="", token_ids=model.ids(output), finish_reason=finish))
    return aggregate_choice(deltas), [warning.code for warning in processor.warnings]


def outcome(name, output, **options):
    choice, warnings = run(name, output, **options)
    return calls(choice), choice.text, warnings


def write(name, *made):
    """Returns the calls as the format's template writes them."""
    if name == "smollm2":
        return f"<tool_call>{json.dumps([{'name': one, 'arguments': values} for one, values in made])}</tool_call>"
    history = [*QUESTION, *exchange(*(past_call(*call, f"abcdefgh{index}") for index, call in enumerate(made)))]
    return family(name).render(history, tools=TOOLS).partition("<|turn|>assistant\n")[2].partition("</s>")[0]


def with_json(name, arguments):
    return write(name, ("put", {"path": "x"})).replace('{"path": "x"}', arguments)


def without_closing(name, text, index):
    """Removes the marker that closes the value at `index`."""
    syntax = CALL_FORMATS[name].arguments
    marker, index = (syntax.end, index) if name in TAGGED else (syntax.quote, 2 * index + 1)
    pieces = text.split(marker)
    return marker.join(pieces[: index + 1]) + marker.join(pieces[index + 1 :])


def without_trigger(name, *made):
    return write(name, *made).replace(CALL_FORMATS[name].triggers[0], "", 1).lstrip()


@with_and_without_controls
@pytest.mark.parametrize("name", WITH_TRIGGER)
def test_a_call_of_an_offered_tool_may_lack_its_trigger(name, controls):
    made = [("put", NOTE), ("add", {"a": 1, "b": 2})]
    found, text, warnings = outcome(name, "Saving it.\n\n" + without_trigger(name, *made), controls=controls)
    assert (found, text.strip(), set(warnings)) == (made, "Saving it.", {*REPAIRED})
    assert outcome(name, without_trigger(name, made[0]), controls=controls) == (made[:1], "", REPAIRED)


@pytest.mark.parametrize("name", WITH_TRIGGER)
def test_without_its_trigger_a_call_in_code_or_of_another_tool_is_content(name):
    for text in (without_trigger(name, ("other", NOTE)), f"Write:\n```\n{without_trigger(name, ('put', NOTE))}\n```"):
        assert outcome(name, text) == ([], text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", "Begin with <function=put> and go on."),
        ("glm-4.7", "put it there\nnow\nadd"),
        ("gemma", "I recall:put it there"),
        ("hermes", '{"name": "put", "arguments": {"path": "a"}}\nis the JSON.'),
        ("mistral-nemo", '[1]\n[{"name": "put"}]'),
    ],
)
def test_text_that_resembles_a_call_without_its_trigger_is_content(name, text):
    assert outcome(name, text) == ([], text, [])


def bare_xml(name="put"):
    return f"<function={name}>\n<parameter=path>\na.txt\n</parameter>\n</function>"


def in_any_chunks(name, text):
    """Returns the outcome, which must not depend on how the text is split."""
    config = prompt(name, False, json.dumps({"tools": TOOLS}))[1].parser_config
    data = b"</think>" * (name == "qwen-xml") + text.encode()
    assert events(config, [data]) == events(config, [bytes([byte]) for byte in data])
    return outcome(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", "You could write <function=now></function> to see the time, but I will not."),
        ("qwen-xml", "You could write " + bare_xml()),
        ("qwen-xml", "Write ``<function=now></function></tool_call>`` for that."),
        ("qwen-xml", f"~~~\n{bare_xml()}\n</tool_call>\n~~~"),
        ("qwen-xml", f"````md\n```\n\n{bare_xml()}\n```\n````"),
        ("qwen-xml", f"Like so: ```xml\n\n{bare_xml()}\n```"),
        ("qwen-xml", "Write:\n\n    <function=now>\n    </function>\n    </tool_call>"),
        ("qwen-xml", "Write:\n\n\t<function=now></function>"),
        ("gemma", "You could write call:now{} for that."),
        ("hermes", '~~~\n{"name": "now", "arguments": {}}\n</tool_call>\n~~~'),
    ],
)
def test_a_call_without_its_trigger_in_prose_or_code_is_content(name, text):
    assert in_any_chunks(name, text) == ([], text, [])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Let me do it.", "\n</tool_call>"),
        ("Saving.\n   ", ""),
        ("A stray ` here.\n\n", ""),
        ("```sh\necho `\n```\n", ""),
        ("~~~\n```\n~~~\n", ""),
        ("Run ```ls``` first.\n", ""),
    ],
)
def test_a_call_without_its_trigger_begins_a_line_or_has_its_closing_marker(before, after):
    found, text, warnings = in_any_chunks("qwen-xml", before + bare_xml() + after)
    assert (found, text.strip(), warnings) == ([("put", {"path": "a.txt"})], before.strip(), REPAIRED)


@pytest.mark.parametrize(("name", "opening"), [("smollm2", "<tool_call>"), ("mistral-nemo", "[TOOL_CALLS]")])
def test_a_list_of_one_call_may_lack_its_brackets(name, opening):
    output = opening + json.dumps({"name": "put", "arguments": NOTE}) + "</tool_call>" * (name == "smollm2")
    assert outcome(name, output) == ([("put", NOTE)], "", REPAIRED)


def test_a_call_without_its_trigger_in_reasoning_counts_only_if_it_ends_the_reply():
    bare = without_trigger("qwen-xml", ("put", NOTE))
    assert outcome("qwen-xml", f"maybe {bare}</think>No.") == ([], "No.", [])
    reply = family("qwen-xml").reply(f"ok {bare}", tools=TOOLS)
    assert (reply.reasoning, calls(reply)) == ("ok ", [("put", NOTE)])
    assert calls(family("qwen-xml").reply(f"I could write {bare_xml()}", tools=TOOLS)) == []


@pytest.mark.parametrize("name", WITH_TRIGGER)
def test_a_repair_does_not_bypass_the_grammar(name):
    bare = without_trigger(name, ("put", NOTE))
    strict = [tool("put", True, path={"const": "b.txt"}), tool("now")]
    if name == "qwen-xml":  # The grammar enforces this form too.
        assert outcome(name, bare, tools=strict)[0] == [("put", NOTE)]
    else:
        assert outcome(name, bare, tools=strict) == ([], bare, [])
    assert outcome(name, without_trigger(name, ("now", {}), ("put", NOTE)), tools=strict)[0] in ([], [("now", {})])
    assert outcome(name, bare + write(name, ("now", {})), parallel_tool_calls=False)[0] == [("put", NOTE)]


def test_a_strict_tool_is_called_only_as_its_grammar_read_the_text():
    strict = [tool("put", True, path=STRING), tool("loose", text=STRING)]
    assert outcome("llama", "{'name': 'put', 'parameters': {'path': 1}}", tools=strict)[0] == []
    hidden = without_closing("qwen-xml", write("qwen-xml", ("loose", {"text": "a"}), ("put", {"x": 1})), 0)
    assert outcome("qwen-xml", hidden, tools=strict)[0] == [("loose", {"text": "a"})]
    value = {"path": "a\n<parameter=text>\nb", "text": "c"}
    for options in ({"tools": [tool("put", True, path=STRING, text=STRING)]}, {"tool_choice": "required"}):
        assert outcome("qwen-xml", write("qwen-xml", ("put", value)), **options) == ([("put", value)], "", AMBIGUOUS)
    quoted_name = bare_xml('"put"') + "\n</tool_call>"
    assert outcome("qwen-xml", quoted_name, tools=strict) == ([], quoted_name, [])


@with_and_without_controls
@pytest.mark.parametrize("name", BARE_STRINGS)
def test_a_value_may_lack_its_closing_marker(name, controls):
    for made in ([("put", NOTE)], [("put", NOTE), ("now", {})], [("put", NOTE), ("put", NOTE)]):
        text = write(name, *made)
        first, last = without_closing(name, text, 0), without_closing(name, text, 1)
        for output in (first, last, without_closing(name, last, 0)) if name in TAGGED else (first, last):
            assert outcome(name, output, controls=controls) == (made, "", REPAIRED), output


@pytest.mark.parametrize("name", TAGGED)
def test_a_typed_value_may_lack_its_closing_tag_or_be_nearly_json(name):
    values = {"path": "a", "tags": ["red", "blue"], "force": True}
    text = write(name, ("put", values))
    python = text.replace('["red", "blue"]', "['red', 'blue',]")
    for output in (without_closing(name, text, 1), without_closing(name, text, 2), python):
        assert outcome(name, output) == ([("put", values)], "", REPAIRED)
    quoting = {"path": "['red']", "other": "['red']"}
    assert outcome(name, write(name, ("put", quoting))) == ([("put", quoting)], "", [])


@pytest.mark.parametrize("name", BARE_STRINGS)
@pytest.mark.parametrize(
    "text",
    [
        "use <parameter=x> or <arg_key> here",
        "use <parameter=x>1</parameter> or <arg_key>x</arg_key><arg_value>1</arg_value> here",
        "use <parameter=force> here",
        "a\n</function>\n</tool_call>\nb}<tool_call|> </｜DSML｜invoke>",
        "a\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        "<tool_call>now</tool_call><tool_call>now</tool_call>",
        "<parameters>\n</parameters>\n",
        "a,force:",
    ],
)
def test_markers_in_a_value_survive(name, text):
    values = {"path": "a", "text": text}
    assert outcome(name, write(name, ("put", values))) == ([("put", values)], "", [])


def argument(name, key, value):
    tags = CALL_FORMATS[name].arguments
    return tags.key + key + tags.value + tags.pad + value


@with_and_without_controls
@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("key", ["content", "path"])
def test_an_unclosed_tag_in_a_value_is_kept_with_a_warning(name, key, controls):
    """The model may have misnamed an argument and left out a closing tag, or may be writing a file with such text."""
    values = {"path": "a.txt" + CALL_FORMATS[name].arguments.pad + argument(name, key, "milk")}
    for made in (values, values | {"force": True}):
        assert outcome(name, write(name, ("put", made)), controls=controls) == ([("put", made)], "", AMBIGUOUS)


@with_and_without_controls
@pytest.mark.parametrize("name", TAGGED)
def test_balanced_tags_in_a_value_survive(name, controls):
    tags = CALL_FORMATS[name].arguments
    quoted = argument(name, "x", "1") + tags.pad + tags.end.strip()
    for text in (quoted, f"Write:\n{quoted}\nor\n{quoted}\n"):
        values = {"text": text, "path": "a"}
        assert outcome(name, write(name, ("put", values)), controls=controls) == ([("put", values)], "", [])


XML = "<tool_call>\n<function=put>\n<parameter=path>\n{}</function>\n</tool_call>"
GEMMA = "<|tool_call>call:put{{{}<tool_call|>"


@pytest.mark.parametrize(
    ("name", "output", "values"),
    [
        ("qwen-xml", XML.format("a\n</parameter/>\n"), {"path": "a"}),
        ("qwen-xml", XML.format("a\n</parameter\n<parameter=text>\nb\n</parameter1>\n"), {"path": "a", "text": "b"}),
        ("qwen-xml", XML.format("<html>\n</html>\n"), {"path": "<html>\n</html>"}),
        ("qwen-xml", "<function=put><parameter=path>a.txt<parameter=text>milk</function>", NOTE),
        ("glm-4.7", "<tool_call>put<arg_key>path</arg_key>a</arg_value></tool_call>", {"path": "a"}),
        ("glm-4.7", "<tool_call>put<arg_key>path</arg_key><arg_value>a</arg_value>", {"path": "a"}),
        ("deepseek-v4", write("deepseek-v4", ("put", NOTE)).replace(' string="true"', ""), NOTE),
        ("gemma", GEMMA.format("path:'a.txt',text=\"milk\",}"), NOTE),
        ("gemma", GEMMA.format("path:Paris, France<|\"|>,tags:['a']}"), {"path": "Paris, France", "tags": ["a"]}),
        ("gemma", GEMMA.format("path:a.txt,text:milk"), NOTE),
        ("gemma", GEMMA.format('path:<|"|>say "a"}'), {"path": 'say "a"'}),
        ("qwen-xml", XML.format("a\n</parameter>\n").replace("=path", '="path"'), {"path": "a"}),
        ("qwen-xml", XML.format("a.txt\n<parameter='text'>\nmilk\n</parameter>\n"), NOTE),
        ("qwen-xml", XML.format("a\n</parameter>\n").replace("=put", '="put"'), {"path": "a"}),
        ("hermes", '<tool_call>\n{{"name": "put", "arguments": {"path": "a"}}}\n</tool_call>', {"path": "a"}),
        (
            "hermes",
            '<tool_call>\n```json\n{"name": "put", "arguments": {path : "a"}}\n```\n</tool_call>',
            {"path": "a"},
        ),
        ("hermes", "<tool_call>{'name': 'put', 'arguments': {'path': 'a'}}</tool_call>", {"path": "a"}),
        ("hermes", '<tool_call>{"name": "put", "arguments": {"path": "a"}</tool_call>', {"path": "a"}),
        ("hermes", with_json("hermes", json.dumps(str(NOTE))), NOTE),
        ("harmony", with_json("harmony", '{"path": "a"}]'), {"path": "a"}),
        ("harmony", with_json("harmony", '{"path": "a", "mode": {"bits": 7}'), {"path": "a", "mode": {"bits": 7}}),
    ],
)
def test_other_slips_are_repaired(name, output, values):
    assert outcome(name, output) == ([("put", values)], "", REPAIRED)


@pytest.mark.parametrize("name", sampled(IN_JSON, FORMATS))
@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("""{'path': 'it\\'s "a"', 'tags': ['red', 'blue']}""", {"path": 'it\'s "a"', "tags": ["red", "blue"]}),
        ('{"path": "True", "force": True, "text": None}', {"path": "True", "force": True, "text": None}),
        ('{"path": "a\n\tb"}', {"path": "a\n\tb"}),
        ('{"path": "a,}", "tags": ["b", ],\n}', {"path": "a,}", "tags": ["b"]}),
        (r"""{"path": "\d+\.py", "text": "it\'s"}""", {"path": r"\d+\.py", "text": "it's"}),
        ('{path: "a"}', {"path": "a"}),
        ('{"path": "a"}}', {"path": "a"}),
    ],
)
def test_arguments_that_are_nearly_json_are_repaired(name, written, values):
    output = with_json(name, written).replace(', "id": "abcdefgh0"', "")
    assert outcome(name, output) == ([("put", values)], "", REPAIRED)


@pytest.mark.parametrize("name", sampled(IN_JSON, FORMATS))
@pytest.mark.parametrize(
    "written",
    [
        r'{"path": "C:\dir\new"}',
        r'{"path": "\x1b[0m"}',
        r"""{"path": "print('it\'s')"}""",
        '{"path": "a", "path": "b"}',
        '{"path": "say "hi" now"}',
        '{"path": "a"}b"}',
        '{"path": "a"}, "text": "b"}',
        '{"path": "a", "mode": {"user": "b", "force": true}',
        '{"path": "a", "tags": [,]}',
        "{'path': 'it's'}",
        '["a"]',
        '{"path": NaN}',
        '{"path": "a", # note\n text: "b"}',
        '{"path": "a", the text: "b"}',
    ],
)
def test_json_with_no_single_reading_stays_invalid(name, written):
    found, _, warnings = outcome(name, with_json(name, written))
    assert (found, warnings) == ([("put", None)], INVALID)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen-xml", XML.format("a\n</path>\n")),
        ("qwen-xml", XML.format("a\n<parameter=other>\nb\n")),
        ("qwen-xml", XML.format("a\n<parameter=text>\nb\n</parameter>\n<parameter=text>\nc\n</parameter>\n")),
        ("qwen-xml", XML.format(XML.format("a\n</parameter>\n") + "\nb\n</parameter>\n")),
        ("qwen-xml", XML.format("a\n</parameter>\n<parameter=text>\nb\n</parameter>\n").replace("path>", "path")),
        ("qwen-xml", XML.format("a\n<parameter=text\nb\n</parameter>\n")),
        ("qwen-xml", "<tool_call>\n<function=put>\n<parameter=path>\na"),
        ("glm-4.7", "<tool_call>put<arg_key>text</arg_key><arg_value>a</arg_value>"),
        ("gemma", GEMMA.format('path:<|"|>a,force:true,text:<|"|>b<|"|>}')),
        ("gemma", GEMMA.format("path:Paris, France,force:true}")),
        ("gemma", GEMMA.format('path:<|"|>a"}')),
        ("gemma", GEMMA.format('path:<|"|>a<|"|}')),
        ("gemma", GEMMA.format('path:<|"|>a<|"|>, # note\n text:<|"|>b<|"|>}')),
        ("qwen-xml", XML.format("</parameter>\n").replace("=path", "=path=a")),
        ("qwen-xml", XML.format("a\n</parameter>\n").replace("=path", '="path')),
        ("hermes", '<tool_call>{"name": "put", "path": "a"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "put", "args": {"path": "a"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "put", "arguments": {"path": "a"}, "id": 1}}</tool_call>'),
        ("ministral", '[TOOL_CALLS]put[ARGS]{"path": "a"}{"text": "b"}'),
    ],
)
def test_other_calls_with_no_single_reading_stay_invalid(name, output):
    choice, warnings = run(name, output)
    assert (calls(choice), warnings) == ([("put", None)], INVALID)
    assert choice.tool_calls[0].raw_arguments


@pytest.mark.parametrize(
    ("name", "marker"), [("mistral-small", "[ARGS]{}"), ("kimi", "<|tool_call_argument_begin|>{}")]
)
def test_a_call_never_takes_the_next_ones_arguments(name, marker):
    assert outcome(name, write(name, ("now", {}), ("put", NOTE)).replace(marker, ""))[0] == [("put", NOTE)]


@pytest.mark.parametrize("name", [name for name in OWN if CALL_FORMATS[name].arguments == JsonObject()])
def test_a_tool_that_needs_no_arguments_may_have_none(name):
    assert outcome(name, write(name, ("now", {})).replace("{}", "")) == ([("now", {})], "", REPAIRED)


@pytest.mark.parametrize("name", OWN)
def test_a_cut_call_is_not_closed_and_its_strings_have_streamed(name):
    text = write(name, ("put", NOTE))
    if name in BARE_STRINGS:
        choice, warnings = run(name, without_closing(name, text, 1), "length")
        assert (calls(choice), choice.finish_reason, warnings) == ([("put", None)], "length", [])
    text = without_closing(name, text, 0) if name in BARE_STRINGS else text.replace('"milk', "'milk")
    text = text.replace("<tool_call>\n<function", "<function").partition("milk")[0] + "milk, </tool_call> " + "x " * 150
    before_the_end = family(name).deltas("</think>" * (name == "qwen-xml") + text, "length", tools=TOOLS)[:-1]
    streamed = "".join(part.arguments for delta in before_the_end for part in delta.tool_calls)
    assert streamed == '{"path": "a.txt", "text": "milk, </tool_call> ' + "x " * 150


def valid_calls(found):
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
    for (kind, name), (_, arguments) in pairwise(found):
        try:
            if kind == "call":
                jsonschema.Draft202012Validator(schemas[name.decode()]).validate(json.loads(arguments))
                yield name.decode(), json.loads(arguments)
        except (KeyError, ValueError, jsonschema.ValidationError):
            continue


_MARKUP = re.compile(
    r'</parameter>\n|<parameter=|<function=|<[^<>=]+>|<[^<>=]+="|" string="\w+">|\[[A-Z_]+\]|[{}\[\]",:>]'
)
_VALUES = {"path": "a b", "mode": {"user": "me", "bits": 7}, "text": "c d", "tags": ["e", "f"], "force": True}


def mutations(name, rng, count):
    """Yields calls, and their text after it has lost one marker or punctuation mark, or gained a bracket or comma."""
    for _ in range(count):
        keys = ["path", *rng.sample(sorted(_VALUES.keys() - {"path"}), rng.randint(1, 4))]
        rng.shuffle(keys)
        made = [("put", {key: _VALUES[key] for key in keys}), ("now", {}), ("add", {"a": 1, "b": 2})]
        made = rng.sample(made, rng.randint(1, 3)) if CALL_FORMATS[name].parallel else made[:1]
        text = write(name, *made)
        for match in _MARKUP.finditer(text):
            yield made, text[: match.start()] + text[match.end() :]
            if match[0] in "{}[],":
                yield made, text[: match.end()] + rng.choice("}],") + text[match.end() :]


@pytest.mark.parametrize("count", [20, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sampled(OWN, FORMATS))
def test_a_broken_call_never_becomes_another_valid_one(name, count):
    config = prompt(name, False, json.dumps({"tools": TOOLS}))[1].parser_config
    rng = random.Random(name)
    for made, text in rng.choices(list(mutations(name, rng, 2 + count // 50)), k=count):
        data = b"</think>" * (name == "qwen-xml") + text.encode()
        found, split = events(config, [data]), rng.randrange(len(data))
        assert events(config, [data[:split], data[split:]]) == found
        for call in (*valid_calls(found), *valid_calls(events(config, [data[:split]], cut=True))):
            assert call in made, text


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen-xml", "</think><function=put><parameter=text>", "</function></tool_call><parameter="),
        ("qwen-xml", "", "<function= \n"),
        ("qwen-xml", "</think>", "a <function=put><parameter=text>"),
        ("qwen-xml", "</think><function=put><parameter=text>", "\n<parameter=x>\n</parameter>a"),
        ("hermes", "", '{"name": "put", "arguments": ["<tool_call>",\n'),
        ("glm-4.7", "", "\n\n\nput"),
        ("gemma", "<|tool_call>call:put{", "a:1," * 8),
    ],
)
def test_the_work_is_linear(name, start, repeated, monkeypatch):
    config = prompt(name, False, json.dumps({"tools": TOOLS}))[1].parser_config
    advance, steps = Cursor._advance, []

    def counted(cursor, end, sink):
        steps[-1] += 1 + end - cursor.position
        advance(cursor, end, sink)

    monkeypatch.setattr(Cursor, "_advance", counted)
    for count in (60, 120):
        steps.append(0)
        events(config, [(start + repeated * count).encode()])
    assert steps[1] < 2.5 * steps[0]


@with_and_without_controls
@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("hermes", "<think>", "</think>"),
        ("ministral", "[THINK]", "[/THINK]"),
        ("gemma", "<|channel>thought", "<channel|>"),
    ],
)
def test_a_stray_closing_marker_is_left_out_with_a_warning(name, opening, closing, controls):
    def content(text, **options):
        return outcome(name, text.replace("<", opening).replace("|END", closing), controls=controls, **options)[1:]

    assert content("<Let me|END\n\nsee |END 4", thinking_budget=6) == ("see  4", ["repaired_text"])
    assert content("<Let me|END\n\nsee.\n|END\n\n4") == ("see.\n\n\n4", ["repaired_text"])
    assert content("<Let me|END\n\nA `.\n\nsee|END4", thinking_budget=6) == ("A `.\n\nsee4", ["repaired_text"])
    assert content("|END\n\n4", thinking=False) == ("4", ["repaired_text"])


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("The tag is </think>", 999),
        ("</think> ends it", None),
        ("</think>", None),
        ('It is "</think>".', 1),
        ("It is `</think>` or\n```\n</think>\n```", 1),
        ("As in <think>\nhm\n</think>\n", 1),
    ],
)
def test_a_closing_marker_that_the_content_mentions_is_kept(text, budget):
    assert outcome("hermes", "<think>hm</think>" + text, thinking_budget=budget) == ([], text, [])
