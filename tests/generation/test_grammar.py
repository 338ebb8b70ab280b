"""A reply's grammar allows only text that parses as requested, and it allows the text that chat templates write."""

import json
import re

import jsonschema
import pytest
from llguidance import LLMatcher

from stoker import RequestError
from stoker.generation.input.grammars.schemas import CheckedLark, UnenforceableError
from tests.generation.matchers import allows, matcher, random_replies
from tests.text.families import (
    ADD,
    FORMATS,
    OWN,
    PUT,
    SYNTAXES,
    calls,
    family,
    sampled,
    tool,
    with_and_without_controls,
)
from tests.text.test_round_trips import OPTIONS, written

RICH = tool(
    "rich",
    True,
    code={"type": "string", "pattern": r"^\d{2}$"},
    kind={"enum": ["a b", 3, None]},
    maybe={"anyOf": [{"type": "string", "minLength": 1, "maxLength": 3}, {"type": "null"}]},
    n={"type": "integer", "minimum": 1, "maximum": 20},
    tree={"$ref": "#/$defs/tree"},
)
RICH["function"]["parameters"] |= {
    "required": ["code", "n", "tree"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}, "ok": {"type": "boolean"}},
            "additionalProperties": False,
        }
    },
}
ANSWER = {
    "type": "object",
    "properties": {"name": {"enum": ["x"]}},
    "required": ["name"],
    "additionalProperties": False,
}
SCHEMAS = {one["function"]["name"]: one["function"]["parameters"] for one in (RICH, ADD, PUT, tool("now"))}


def check_calls(reply):
    assert reply.finish_reason == "tool_calls"
    for name, arguments in calls(reply):
        jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(OWN, FORMATS))
def test_required_gives_only_valid_calls(name, controls):
    for reply in random_replies(
        family(name, controls), name, tools=[RICH, ADD, PUT, tool("now")], tool_choice="required"
    ):
        check_calls(reply)
        assert reply.text == ""


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(OWN, SYNTAXES))
def test_a_named_tool_is_called_once(name, controls):
    choice = {"type": "function", "function": {"name": "rich"}}
    for reply in random_replies(family(name, controls), name, tools=[ADD, RICH], tool_choice=choice):
        check_calls(reply)
        assert [call.name for call in reply.tool_calls] == ["rich"]


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(OWN, FORMATS))
def test_a_call_that_the_model_chooses_is_strict_and_single(name, controls):
    for reply in random_replies(family(name, controls), name, tools=[RICH], parallel_tool_calls=False):
        assert len(reply.tool_calls) <= 1
        if reply.tool_calls:
            check_calls(reply)


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(OWN, FORMATS))
def test_a_schema_with_tools_gives_a_call_or_a_valid_answer(name, controls):
    for reply in random_replies(family(name, controls), name, tools=[RICH], json_schema=ANSWER):
        if reply.tool_calls:
            check_calls(reply)
        else:
            assert json.loads(reply.text) == {"name": "x"}


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(OWN, FORMATS))
def test_what_a_template_writes_is_allowed(name, controls):
    model = family(name, controls)
    output = re.sub(r', "id": "\w+"', "", written(model)[0]).replace(" </tool_call>", "")
    tools = [*OPTIONS["tools"], RICH]
    for options in ({}, {"tool_choice": "required"}, {"json_schema": ANSWER}):
        assert allows(model, output, tools=tools, **options), options
    header = getattr(model.prompt()[1].parser_config.reasoning, "content_prefix", "")
    opening = "hm</think>\n\n" if name == "qwen-xml" else header
    assert allows(model, opening + "Just <text>.", tools=tools)
    assert allows(model, opening + '{"name": "x"}', tools=tools, json_schema=ANSWER)


@with_and_without_controls
@pytest.mark.parametrize(
    ("constraint", "good"),
    [
        ({"json_schema": {"type": "boolean"}}, "true"),
        ({"regex": r"^\d+/\d$"}, "12/3"),
        ({"choice": ["a.b", "é ?"]}, "é ?"),
        ({"grammar": 'root ::= "x" [0-9]+'}, "x12"),
        ({"grammar": 'start: "x" N\nN: /[0-9]+/'}, "x12"),
    ],
)
def test_reasoning_is_unconstrained_and_the_constraint_begins_after_it(constraint, good, controls):
    model = family("hermes", controls)
    assert allows(model, f"<think>Sure {{</think>\n\n{good}", **constraint)
    assert allows(model, good, **constraint)
    assert not allows(model, "<think>hm</think>\n\nSure", **constraint)


@pytest.mark.parametrize(
    ("regex", "text"), [("(?x) a b # a comment", "ab"), ("", ""), ("a/b|c", "a/b"), ("a)|(b", None)]
)
def test_a_regex_means_the_same_after_reasoning_as_alone(regex, text):
    model = family("hermes")
    if text is None:
        assert "unopened group" in LLMatcher.validate_grammar(model.params(regex=regex).ebnf)
    else:
        assert allows(model, f"<think>hm</think>\n\n{text}", regex=regex)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma"])
def test_deep_and_widely_recursive_schemas_give_a_grammar(name):
    deep = {"type": "null"}
    for _ in range(400):
        deep = {"type": "array", "items": deep}
    wide = tool("wide", True, **{f"k{index}": {"$ref": "#"} for index in range(12)})
    wide["function"]["parameters"]["required"] = []
    matcher(family(name), tools=[tool("deep", x=deep), wide], tool_choice="required")


def test_arguments_are_an_object_whatever_the_schema_says():
    model = family("hermes")
    non_strict = {"name": "say", "parameters": {"type": "string"}}
    for arguments, allowed in (('"a"', False), ("{}", True)):
        text = f'<tool_call>\n{{"name": "say", "arguments": {arguments}}}\n</tool_call>'
        assert allows(model, text, tools=[{"function": non_strict}], tool_choice="required") == allowed
    with pytest.raises(RequestError, match="'type' at #"):
        model.params(tools=[{"function": non_strict | {"strict": True}}])


def test_no_grammar_is_sent_where_nothing_needs_enforcing():
    assert family("hermes").params(tools=[ADD]).ebnf is None
    assert family("hermes").params(tools=[RICH], tool_choice="none").ebnf is None
    assert family("llama").params(tools=[ADD], parallel_tool_calls=False).ebnf is None
    assert json.loads(family("llama").params(json_schema=ANSWER).json_schema) == ANSWER


@pytest.mark.parametrize(
    ("schema", "fault"),
    [
        ({"type": "array", "items": {"type": "string", "pattern": "^(ab$"}}, "'pattern' at #/properties/x/items"),
        ({"$ref": "#/$defs/none"}, "'$ref' at #/properties/x"),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma"])
def test_a_schema_that_does_not_compile_is_named_unless_its_tool_is_not_strict(name, schema, fault):
    model = family(name)
    strict = tool("bad", True, x=schema)
    for options, param in (({"tools": [strict]}, "tools"), ({"json_schema": strict["function"]["parameters"]}, None)):
        with pytest.raises(RequestError, match=re.escape(fault)) as caught:
            model.params(**options)
        assert caught.value.param == (param or "json_schema")
    matcher(model, tools=[tool("bad", x=schema)], tool_choice="required")


@pytest.mark.parametrize(
    ("outer", "fault"),
    [("OBJECT", "at #: Invalid type: OBJECT"), ("object", "at #/properties/v: Invalid type: STRING")],
)
def test_an_invalid_type_is_named_with_its_own_path(outer, fault):
    with pytest.raises(RequestError, match=fault):
        family("hermes").params(json_schema={"type": outer, "properties": {"v": {"type": "STRING"}}})


@pytest.mark.parametrize("name", sampled(OWN, SYNTAXES))
def test_an_enum_respects_length_limits_in_every_format(name):
    model = family(name, False)
    pick = tool("pick", True, word={"type": "string", "enum": ["a", "abc"], "minLength": 2})
    pick["function"]["parameters"]["required"] = ["word"]
    for seed in range(2):
        for reply in random_replies(model, seed, tools=[pick], tool_choice="required"):
            assert {call.arguments["word"] for call in reply.tool_calls} == {"abc"}


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(6000)}
    CheckedLark({}).check({"$ref": "#/$defs/d0", "$defs": links | {"d6000": {"const": 7}}})
    with pytest.raises(UnenforceableError, match="limit"):
        CheckedLark({}).check({"const": "a" * (1 << 20)})
