import json
import re

import anthropic
import pytest

from tests.api.tools import BIRDS, PICK, PUT, for_anthropic
from tests.servers import MESSAGES, user

QUESTION = user("What is the capital of France?")


def ask(server, messages, stream=False, max_tokens=1, **fields):
    options = {
        "model": "claude",
        "messages": messages,
        "max_tokens": max_tokens,
        "extra_body": {"temperature": 0} | fields,
    }
    if not stream:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


def total_input(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def count(server, messages, **fields):
    return server.anthropic.messages.count_tokens(model="claude", messages=messages, **fields).input_tokens


def test_a_question_gets_the_same_answer_streamed_or_not(server, small_model_path):
    whole, streamed = (ask(server, QUESTION, stream, max_tokens=32000) for stream in (False, True))
    assert "Paris" in whole.content[0].text
    for message in (whole, streamed):
        assert [block.text for block in message.content] == [whole.content[0].text]
        assert (message.stop_reason, message.stop_sequence, message.model) == ("end_turn", None, small_model_path.name)
        assert message.usage.output_tokens == whole.usage.output_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_sequence_and_the_limit_have_their_own_stop_reasons(server, stream):
    stopped = ask(server, QUESTION, stream, max_tokens=30, stop_sequences=["zzz", "Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert ask(server, QUESTION, stream).stop_reason == "max_tokens"


@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_count_once_and_the_billing_header_does_not_break_the_cache(server, stream):
    shared = {"type": "text", "text": f"{stream} egrets fish. " * 40, "cache_control": {"type": "ephemeral"}}
    cold, warm = (
        ask(
            server, QUESTION, stream, system=[{"type": "text", "text": f"x-anthropic-billing-header: cch={n};"}, shared]
        )
        for n in ("00001", "00002")
    )
    assert total_input(cold) == total_input(warm) == count(server, QUESTION, system=shared["text"]) > 200
    assert cold.usage.cache_read_input_tokens == 0
    assert 0 < warm.usage.input_tokens <= 32


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "pick"}])
def test_tool_choice_forces_a_call(server, stream, choice):
    fields = {
        "tools": list(map(for_anthropic, [PICK] if choice["type"] == "any" else [PUT, PICK])),
        "tool_choice": choice | {"disable_parallel_tool_use": True},
    }
    message = ask(server, user("Tell a joke"), stream, max_tokens=80, **fields)
    (call,) = message.content
    assert (message.stop_reason, call.name, call.input["bird"] in BIRDS) == ("tool_use", "pick", True)
    assert total_input(message) == count(server, user("Tell a joke"), **fields)


def test_output_config_constrains_the_text(server):
    config = {"effort": "high", "format": {"type": "json_schema", "schema": {"const": {"bird": "owl"}}}}
    assert json.loads(ask(server, QUESTION, max_tokens=40, output_config=config).content[0].text) == {"bird": "owl"}


def test_a_final_assistant_message_is_a_prefill(server):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert ask(server, begun).content[0].text == " Paris"


@pytest.mark.parametrize("thinking", [{"type": "adaptive"}, {"type": "enabled", "budget_tokens": 31999}])
def test_what_claude_code_adds_is_accepted(server, thinking):
    tool = for_anthropic(PICK) | {"defer_loading": True, "eager_input_streaming": True, "cache_control": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "pick"}]}
    call = {"type": "tool_use", "id": "1", "name": "pick", "input": {"bird": "owl"}}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        *user([result]),
        {"role": "system", "content": [{"type": "text", "text": "Hurry."}]},
    ]
    hints = {"context_management": {"edits": []}, "metadata": {"user_id": "u"}, "output_config": {"effort": "max"}}
    response = server.post(
        f"{MESSAGES}?beta=true", messages=messages, max_tokens=1, tools=[tool], thinking=thinking, **hints
    )
    assert [warning["code"] for warning in response.json()["stoker"]["warnings"]] == ["omitted_content"]  # redacted


@pytest.mark.parametrize("stream", [False, True])
def test_an_over_long_prompt_is_refused_with_both_counts(server, stream):
    messages = user(" a" * 600)
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(server, messages, stream)
    message = f"prompt is too long: {count(server, messages)} tokens > 512 maximum"
    assert caught.value.body == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


DOCUMENT = {"type": "document", "source": {}}
BAD = {
    "messages": {"messages": []},
    "messages[0].role": {"messages": [{"role": "tool", "content": "7"}]},
    "messages[0].content": {"system": "s", "messages": user(None)},
    "messages[0].content[0].type": {"system": "s", "messages": user([DOCUMENT])},
    "system": {"system": 7},
    "stop_sequences": {"stop_sequences": [1]},
    "max_tokens": {"max_tokens": -2},
    "tools[0]": {"tools": [{"name": "add"}]},
    "tools[0].type": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    "tool_choice": {"tool_choice": {"type": "any"}},
    "tool_choice.name": {"tool_choice": {"type": "tool"}},
    "thinking.budget_tokens": {"thinking": {"type": "enabled", "budget_tokens": -2}},
    "output_config.effort": {"output_config": {"effort": "vast"}},
    "output_config.format": {"output_config": {"format": {"type": "json_schema", "schema": {"$ref": "#/$defs/no"}}}},
    "mcp_servers": {"mcp_servers": [{}]},
    "session": {"session": {"id": "a"}},
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_field_is_refused_under_anthropics_name_for_it(server, name):
    response = server.post(MESSAGES, **{"messages": QUESTION, "max_tokens": 1, "stream": True} | BAD[name])
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert re.search(rf"{re.escape(name)}(?![\w.])", error["message"]), error


def test_an_unknown_route_has_anthropics_error_shape(server):
    assert server.post(f"{MESSAGES}/batches").json()["error"]["type"] == "not_found_error"
