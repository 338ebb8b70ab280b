"""Tools, reasoning and constraints on a real model."""

import json
import re

import jsonschema
import pytest

import stoker
from tests.text.families import ADD, PUT, calls, exchange, past_call, tool

JOKE = [{"role": "user", "content": "Tell a joke."}]
SUM = [{"role": "user", "content": "Add 2 and 3."}]
NAMED = {"type": "function", "function": {"name": "add"}}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SMALL_ADD = tool("add", True, a=DIGIT, b=DIGIT)
# SmolLM2's own turns, and reasoning that the prompt opens on request.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}{{ '<think>\n' if enable_thinking else '' }}"
)


@pytest.fixture(scope="module")
def model(small_model_path, tmp_path_factory):
    (file := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    with stoker.load(small_model_path, chat_template=file) as model:
        yield model


def allowing(*tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": list(tools)}}


def ask(model, messages=JOKE, **options):
    return model.chat(messages, **{"temperature": 0, "max_tokens": 60} | options).result()


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [SMALL_ADD], "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": [PUT, SMALL_ADD], "tool_choice": NAMED},
        {"tools": [PUT, SMALL_ADD, SMALL_ADD], "tool_choice": allowing(NAMED), "parallel_tool_calls": False},
    ],
)
def test_tool_choice_is_enforced(model, options):
    reply = ask(model, **options)
    ((name, arguments),) = calls(reply)
    assert (name, set(arguments), reply.text, reply.finish_reason) == ("add", {"a", "b"}, "", "tool_calls")


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": [ADD, SMALL_ADD]}, "tools[1]"),
        ({"tools": [PUT], "tool_choice": allowing(NAMED)}, "tool_choice"),
        ({"tools": [PUT], "tool_choice": allowing()}, "tool_choice"),
    ],
)
def test_a_name_must_mean_one_tool(model, options, param):
    with pytest.raises(stoker.RequestError) as refusal:
        ask(model, **options)
    assert refusal.value.param == param


def test_a_cut_call_finishes_as_length(model):
    options = {"tools": [SMALL_ADD], "tool_choice": NAMED}
    whole = ask(model, **options)
    cut = [model.chat(JOKE, temperature=0, max_tokens=n, **options) for n in range(1, len(whole.token_ids) - 1, 3)]
    for reply in (completion.result() for completion in cut):
        assert reply.finish_reason == "length"
        assert all(whole.tool_calls[0].raw_arguments.startswith(call.raw_arguments) for call in reply.tool_calls)


def test_the_next_turn_of_a_tool_loop_is_warm(model):
    first = ask(model, SUM, tools=[ADD], tool_choice=NAMED, max_tokens=1)
    second = ask(model, [*SUM, *exchange(past_call("add", '{"a":2,"b":3}'))], tools=[ADD], max_tokens=1)
    assert second.usage.cached_tokens > first.usage.prompt_tokens - 32


def test_a_budget_ends_the_reasoning_and_the_schema_follows(model):
    reply = ask(model, thinking=True, thinking_budget=6, json_schema={"type": "boolean"})
    assert reply.reasoning
    assert 6 <= reply.usage.reasoning_tokens < reply.usage.completion_tokens
    assert (reply.text in ("true", "false"), reply.finish_reason) == (True, "stop")


def test_a_raw_prompt_is_never_parsed(model):
    text = '<think>a</think><tool_call>[{"name": "add"}]'
    assert model.complete("Say:", choice=[text], max_tokens=60).result().text == text


def test_choice_regex_and_continuing(model):
    assert ask(model, choice=["yes.", "no (never)"]).text in ("yes.", "no (never)")
    assert re.fullmatch(r"\d{3}", ask(model, regex=r"\d{3}").text)
    begun = [{"role": "user", "content": "What is the capital of France?"}]
    begun.append({"role": "assistant", "content": "The capital of France is"})
    assert ask(model, begun, continue_final_message=True, max_tokens=1).text == " Paris"


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


NODE = closed(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})
A, B = {"$ref": "#/$defs/b"}, {"type": "boolean"}


@pytest.mark.parametrize(
    "schema",
    [
        closed(),
        closed(a=closed(b={"type": "string", "maxLength": 70000})),
        closed(a={"type": "array", "items": {"type": "string", "pattern": r"^\d+$"}, "maxItems": 1}),
        closed(x={"$ref": "#/$defs/a"}) | {"$defs": {"a": A, "b": B}},
        {"$defs": {"b": B, "a": A}} | closed(x={"$ref": "#/$defs/a"}),
        NODE | {"$defs": {"node": NODE}},
    ],
)
def test_valid_schemas_compile_and_the_output_fits(model, schema):
    endings = {model.tokenize(text)[0]: 100 for text in ('"', "null")}
    jsonschema.validate(json.loads(ask(model, json_schema=schema, logit_bias=endings).text), schema)


def test_whitespace_is_bounded(model):
    reply = ask(model, json_schema=closed(ok=B), logit_bias={model.tokenize("\n")[0]: 100})
    assert set(json.loads(reply.text)) == {"ok"}
    assert "\n" * 4 in reply.text
    assert "\n" * 5 not in reply.text
