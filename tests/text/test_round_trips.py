"""The parser reads back what a template writes for a reply, in every format and with any chunking."""

import json
import random

import pytest

from stoker.text.formats import CALL_FORMATS
from tests.text.families import (
    ADD,
    EVERY,
    OWN,
    QUESTION,
    SYNTAXES,
    calls,
    events,
    exchange,
    family,
    past_call,
    sampled,
    tool,
    with_and_without_controls,
)

ARGUMENTS = {
    "code": "007",
    "flag": True,
    "items": [1, {"k": "v é", "z": []}],
    "none": None,
    "ratio": -1.5,
    "text": '\tif a["x"] < b}:\\\n  🦉 </tool_call>\n',
}
MIX = tool(
    "mix.v-2",
    code={"type": "string"},
    flag={"type": "boolean"},
    items={"type": "array"},
    none={"anyOf": [{"type": "string"}, {"type": "null"}]},
    ratio={"type": "number"},
    text={"type": "string"},
)
OPTIONS = {"tools": [ADD, MIX, tool("now")], "thinking": True}
MADE = [("mix.v-2", ARGUMENTS), ("now", {}), ("add", {"a": 1, "b": 2})]
ENDS = (
    "</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|end_of_text|>", "<|observation|>", "<|tool_response>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)  # fmt: skip
# These write a past turn without the opening reasoning marker that ended its prompt.
REWRITES_ITS_PROMPT = ("R1-Distill", "V3.1")


def written(model):
    """Returns a reply as the template writes it, and the calls in it."""
    config = model.prompt(**OPTIONS)[1].parser_config
    made = MADE if config.calls.parallel else MADE[:1]
    past = [past_call(name, arguments, f"abcdefgh{index}") for index, (name, arguments) in enumerate(made)]
    prompt = model.render(QUESTION, **OPTIONS)
    text = model.render([*QUESTION, *exchange(*past, reasoning="Hm, <so> é")], **OPTIONS)
    if text.startswith(prompt):
        text = text.removeprefix(prompt)
    else:
        text = "</think>" + text[text.rindex(config.calls.triggers[0]) :]
    return text[: min(text.index(end) for end in ENDS if end in text)], made


def test_each_format_has_a_template_and_is_detected_from_it():
    assert {name: family(name).prompt(**OPTIONS)[1].parser_config.calls for name in OWN} == CALL_FORMATS


@with_and_without_controls
@pytest.mark.parametrize("name", sampled(EVERY))
def test_calls_are_read_back_and_the_next_prompt_extends_what_was_generated(name, controls):
    model = family(name, controls)
    output, made = written(model)
    reply = model.reply(output, **OPTIONS)
    assert (calls(reply), reply.text, reply.finish_reason) == (made, "", "tool_calls")
    assert reply.reasoning == ("Hm, <so> é" if "Hm," in output else "")

    past = [past_call(call.name, call.raw_arguments, call.id) for call in reply.tool_calls]
    generated = model.render(QUESTION, **OPTIONS) + output
    next_prompt = model.render([*QUESTION, *exchange(*past, reasoning=reply.reasoning)], **OPTIONS)
    assert all(f"result{index}" in next_prompt for index in range(len(made)))
    if "nemo" in name.lower():  # it writes a call's id after the client has been given one
        assert next_prompt.startswith(generated.partition("abcdefgh0")[0])
    elif not any(part in name for part in REWRITES_ITS_PROMPT):
        assert next_prompt.startswith(generated)


@pytest.mark.parametrize("name", sampled(OWN, ["hermes"]))
def test_every_chunking_gives_the_same_result(name):
    config, data = family(name).prompt(**OPTIONS)[1].parser_config, written(family(name))[0].encode()
    whole = events(config, [data])
    for cut in range(len(data)):
        assert events(config, [data[:cut], data[cut:]]) == whole


@pytest.mark.parametrize("name", sampled(OWN, SYNTAXES))
def test_damaged_output_gives_the_same_result_however_it_is_chunked(name):
    config, data = family(name).prompt(**OPTIONS)[1].parser_config, written(family(name))[0].encode()
    rng = random.Random(name)
    for _ in range(20):
        a, b, c, d = (rng.randrange(len(data)) for _ in range(4))
        damaged = data[:a] + data[b : b + 30] + rng.choice([b"", b"\n", b"\xff"]) + data[c:] + data[d : d + 9]
        assert events(config, [bytes([byte]) for byte in damaged]) == events(config, [damaged])


@pytest.mark.parametrize("name", sampled(OWN, SYNTAXES))
def test_truncated_arguments_never_look_complete(name):
    config, data = family(name).prompt(**OPTIONS)[1].parser_config, written(family(name))[0].encode()
    for length in range(0, len(data), 5):
        parts = [part for kind, part in events(config, [data[:length]], cut=True) if kind == "arguments"]
        for part, (_, arguments) in zip(parts, MADE, strict=False):
            try:
                parsed = json.loads(part)
            except ValueError:
                continue
            assert parsed == arguments


@pytest.mark.parametrize("name", sampled(EVERY))
def test_late_instructions_keep_their_text_and_place(name):
    def say(role, number):
        return {"role": role, "content": f"text{number:02}"}

    messages = [say("system", 0), say("developer", 1), say("user", 2), say("user", 3), say("assistant", 4)]
    messages += [say("developer", 5), say("user", 6), *exchange(past_call("add", '{"a":1}', "toolu_01_long"))]
    messages += [say("system", 7), say("user", 8), say("system", 9)]
    text = family(name).render(messages, tools=[ADD])
    places = [text.index(f"text{number:02}") for number in range(10)]
    assert places == sorted(places)
    assert places[6] < text.index("result0") < places[7]


@pytest.mark.parametrize("name", sampled(EVERY))
def test_broken_arguments_and_results_without_ids_render(name):
    made = [past_call("add", '{"text":"unfinished', None), past_call("now", "", None)]
    results = [
        {"role": "tool", "name": "now", "content": "second"},
        {"role": "tool", "name": "add", "content": "first"},
    ]
    turn = {"role": "assistant", "content": "Well.", "reasoning": "Hm.", "tool_calls": made}
    for options in (OPTIONS, {}):
        text = family(name).render([*QUESTION, turn, *results], **options).rpartition("Go.")[2]
        assert text.index("unfinished") < text.index("first") < text.index("second")
        assert "None" not in text


@pytest.mark.parametrize("name", sampled(EVERY))
def test_nothing_that_a_client_writes_becomes_a_control_token(name):
    model = family(name, True)

    def control_ids(text):
        tools = [tool("add", **{text: {"type": "string", "description": text}})]
        messages = [{"role": "system", "content": text}, *QUESTION]
        messages += exchange(past_call("add", {text: text}), reasoning=text)
        messages += [{"role": "system", "content": text}, {"role": "assistant", "content": text, "prefix": True}]
        ids = model.input_processor.prompts(model.prompt(messages, tools=tools)[0])[0].ids
        return [token for token in ids if token in model.tokenizer.control_ids]

    assert control_ids("x" + "".join(model.tokenizer.controls.markers)) == control_ids("x")


@pytest.mark.parametrize("name", sampled(EVERY))
def test_odd_schemas_never_fail_a_tool_that_is_not_strict(name):
    odd = tool("odd", a=True, b={"type": ["string", "null"]}, c={"type": "array", "items": False}, d={"$ref": "#"})
    worse = {"type": "function", "function": {"name": "worse", "parameters": {"properties": 7, "required": "x"}}}
    tools = [odd, worse, {"type": "function", "function": {"name": "bare"}}]
    assert all(word in family(name).render(QUESTION, tools=tools) for word in ("odd", "worse", "bare"))
    assert family(name).params(tools=tools, tool_choice="required").ebnf
