"""Scripted output through the parser and the output processor."""

import json

import pytest

from tests.text.families import ADD, PUT, Family, calls, family, template, tool

HERMES, XML = family("hermes"), family("qwen-xml")
TOOLS = {"tools": [PUT, ADD]}


def call(arguments='{"a":1,"b":2}', name="add"):
    return f'<tool_call>{{"name":"{name}","arguments":{arguments}}}</tool_call>'


def xml_call(*arguments, name="put"):
    inner = "".join(f"<parameter={key}>{value}</parameter>" for key, value in arguments)
    return f"</think><tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def test_text_buffered_by_the_parser_survives_a_stop_string():
    reply = HERMES.reply("see <tool##", stop="##", **TOOLS)
    assert (reply.text, reply.finish_reason) == ("see <tool", "stop")


def test_stop_strings_apply_to_content_only():
    reply = XML.reply("Q: sum?</think>4Q: next", stop="Q:")
    assert (reply.reasoning, reply.text) == ("Q: sum?", "4")
    reply = HERMES.reply("a#" + call('{"text":"##"}', "put") + "#b", stop="##", **TOOLS)
    assert (reply.text, calls(reply)) == ("a##b", [("put", {"text": "##"})])


@pytest.mark.parametrize("per_row", [1, 5, 999])
def test_each_token_has_one_logprob_and_the_models_order_is_kept(per_row):
    output = "<think>hm</think>Hi" + call() + "Bye"
    deltas = HERMES.deltas(output, per_row=per_row, **TOOLS)
    assert [entry.token_id for delta in deltas for entry in delta.logprobs] == HERMES.ids(output)
    order = "".join(d.reasoning + d.text + "".join(c.name or c.arguments for c in d.tool_calls) for d in deltas)
    assert order == 'hmHiadd{"a":1,"b":2}Bye'


def test_calls_are_numbered_in_order_and_open_with_id_and_name():
    deltas = HERMES.deltas(call() + "\n" + call('{"a":3,"b":4}'), **TOOLS)
    parts = [part for delta in deltas for part in delta.tool_calls]
    for index in (0, 1):
        first, *rest = (part for part in parts if part.index == index)
        assert (first.name, len(first.id), len(rest)) == ("add", 9, 12)  # A comma waits for the next character.
        assert not any(part.id or part.name for part in rest)
    assert len({part.id for part in parts if part.id}) == 2
    assert deltas[-1].finish_reason == "tool_calls"


def test_the_models_own_ids_are_kept_unless_they_repeat():
    reply = family("mistral-small").reply("[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{}" * 2, **TOOLS)
    assert reply.tool_calls[0].id == "abcdefghi" != reply.tool_calls[1].id


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "put", "arguments": {"text":"a\\"}b"}}',
        '{"arguments": {"text":"a\\"}b"}, "name": "put"}',
        '{"type": "function", "name": "put", "parameters": {"text":"a\\"}b"}, "id": [1]}',
        json.dumps({"name": "put", "arguments": '{"text":"a\\"}b"}'}),
    ],
)
def test_the_ways_in_which_models_write_a_json_call(body):
    reply = HERMES.reply(f"<tool_call>{body}</tool_call>", **TOOLS)
    assert (calls(reply), reply.text) == ([("put", {"text": 'a"}b'})], "")


@pytest.mark.parametrize("rest", ["", ', "arguments": null', ', "arguments": ""'])
def test_a_call_without_arguments_has_an_empty_object(rest):
    assert calls(HERMES.reply(f'<tool_call>{{"name": "put"{rest}}}</tool_call>', **TOOLS)) == [("put", {})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Use <tool_call> tags.\n"),
        ("hermes", '<tool_call>\n{"nam'),
        ("hermes", "  a <think>b</think>"),
        ("glm-4.7", "<tool_call> tags are used"),
        ("ministral", "[TOOL_CALLS] are used"),
        ("llama", '{"name": "Ann", "parameters": {}}'),
        ("llama", '{"name": "add", "age": 3}'),
        ("llama", 'So: {"name": "add", "parameters": {}}'),
    ],
)
@pytest.mark.parametrize("controls", [False, True])
def test_what_only_looked_like_a_call_is_content(name, text, controls):
    reply = family(name, controls).reply(text, **TOOLS)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


def test_plain_text_never_matches_a_control_token_marker_and_other_control_tokens_are_dropped():
    model = family("hermes", True)
    assert model.reply(HERMES.ids(call()), **TOOLS).text == call()
    assert model.reply("a<|turn|>b", **TOOLS).text == "ab"


@pytest.mark.parametrize("controls", [False, True])
def test_with_tool_choice_none_a_call_is_content(controls):
    reply = family("hermes", controls).reply(call(), tool_choice="none", **TOOLS)
    assert (reply.text, reply.tool_calls) == (call(), [])


def test_a_broken_call_is_reported_and_a_truncated_one_finishes_as_length():
    reply = HERMES.reply('<tool_call>{"name":"add","arguments":{"a":1\n</tool_call>', **TOOLS)
    assert (reply.tool_calls[0].raw_arguments, calls(reply), reply.text) == ('{"a":1\n', [("add", None)], "")
    reply = HERMES.reply(call()[:-4], "length", **TOOLS)
    assert (calls(reply), reply.text, reply.finish_reason) == ([("add", {"a": 1, "b": 2})], "", "length")


def test_bare_values_are_typed_by_the_schema():
    optional = {"anyOf": [{"type": "object"}, {"type": "null"}]}
    typed = tool("put", code={"$ref": "#/$defs/code"}, n={"type": "integer"}, opt=optional, m={"type": "integer"})
    typed["function"]["parameters"]["$defs"] = {"code": {"type": ["string", "null"]}}
    output = xml_call(("code", "12"), ("n", "12"), ("opt", '{"k":1}'), ("m", "soon"), ("x", "True"), ("y", "007"))
    wanted = {"code": "12", "n": 12, "opt": {"k": 1}, "m": "soon", "x": True, "y": "007"}
    assert calls(XML.reply(output, tools=[typed])) == [("put", wanted)]


@pytest.mark.parametrize(("value", "text"), [("\n\tx = 1\n\n", "\tx = 1\n"), ("ends in </tool_call> here",) * 2])
def test_a_bare_string_loses_only_its_padding(value, text):
    assert calls(XML.reply(xml_call(("text", value)), **TOOLS)) == [("put", {"text": text})]


def test_a_bare_string_streams_as_it_is_written():
    output = xml_call(("text", 'say "hi" and go on')).partition(" go on")[0]
    deltas = XML.deltas(output, "length", **TOOLS)[:-1]
    assert "".join(part.arguments for delta in deltas for part in delta.tool_calls) == '{"text": "say \\"hi\\" and'


def test_the_prompt_can_open_the_reasoning():
    reply = XML.reply("hm\n</think>\n\nYes")
    assert (reply.reasoning, reply.text) == ("hm", "Yes")
    reply = XML.reply("hm", "length")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("hm", "", "length")


def test_a_call_in_reasoning_counts_only_if_it_ends_the_reply():
    reply = HERMES.reply(f"<think>maybe {call()}</think>No.", **TOOLS)
    assert (reply.reasoning, reply.text, reply.tool_calls) == (f"maybe {call()}", "No.", [])
    reply = HERMES.reply(f"<think>ok {call()}\n", **TOOLS)
    assert (reply.reasoning, calls(reply)) == ("ok ", [("add", {"a": 1, "b": 2})])
    assert HERMES.reply(f"<think>ok {call()}", "length", **TOOLS).tool_calls == []
    assert HERMES.reply('<think><tool_call>{"name":"put","arguments":{"te</think>No.', **TOOLS).text == "No."


def test_harmony_messages_may_come_in_any_order():
    output = (
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>analysis<|message|>hm<|end|>"
        "<|start|>assistant to=functions.add<|channel|>commentary json<|message|>{}"
    )
    reply = family("harmony", True).reply(output, **TOOLS)
    assert (reply.text, reply.reasoning, calls(reply)) == ("Wait.", "hm", [("add", {})])


def test_only_the_templates_own_newlines_before_a_call_are_dropped():
    model = Family(template("<tool_call>{{ f | tojson }}</tool_call>", start="\n"))
    assert [model.reply(text + call(), **TOOLS).text for text in ("So.\n", "So.\n\n", "\n\n")] == ["So.", "So.\n", ""]


def test_constrained_content_is_never_parsed():
    answer = json.dumps({"text": call()})
    assert HERMES.reply(answer, response_format={"type": "json_object"}, **TOOLS).text == answer
    assert XML.reply("hm</think>\n\n\nx", regex="\nx").text == "\nx"


def test_a_resumed_reply_gives_only_what_is_new():
    output = "<think>é</think>a#é" + call('{"text":"é"}', "put")

    def flat(deltas):
        return "".join(d.reasoning + d.text + "".join(c.name or c.arguments for c in d.tool_calls) for d in deltas)

    whole = HERMES.deltas(output, stop="##", **TOOLS)
    for count in range(len(whole)):
        rest = HERMES.deltas(output, resumed=count, stop="##", **TOOLS)
        assert (flat(rest), rest[-1].finish_reason) == (flat(whole[count:]), "tool_calls")
