"""Tool calls and reasoning on the real SmolLM3-3B. Its 6 GB are downloaded only with STOKER_TEST_SMOLLM3=1."""

import os

import pytest

import stoker
from stoker.models.hub.repository import find_cached
from tests.text.families import exchange, past_call

MODEL = "HuggingFaceTB/SmolLM3-3B"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gets the current weather in a city.", "parameters": PARAMETERS}
OPTIONS = {
    "tools": [{"type": "function", "function": WEATHER}],
    "temperature": 0,
    "max_tokens": 400,
    "thinking_budget": 160,
}
BLOCK = 32

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    if not (os.environ.get("STOKER_TEST_SMOLLM3") or find_cached(MODEL, None)):
        pytest.skip(f"{MODEL} is not on disk, and STOKER_TEST_SMOLLM3 is not set")
    with stoker.load(MODEL, context=2048) as model:
        yield model


@pytest.mark.parametrize("thinking", [False, True])
def test_it_calls_a_tool_answers_from_the_result_and_stays_warm(model, thinking):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

    def chat(**options):
        reply = model.chat(messages, thinking=thinking, **OPTIONS | options).result()
        print(f"thinking={thinking}", reply.usage, repr(reply.reasoning), repr(reply.text), reply.tool_calls)
        return reply

    calling = chat()
    (call,) = calling.tool_calls
    assert (call.name, call.arguments, bool(calling.reasoning)) == ("get_weather", {"city": "Oslo"}, thinking)

    made = past_call(call.name, call.raw_arguments, call.id)
    asked, result = exchange(made, content=calling.text, reasoning=calling.reasoning)
    messages += [asked, result | {"content": '{"celsius": -7, "sky": "snow"}'}]
    answer = chat()
    assert (answer.finish_reason, "7" in answer.text, "snow" in answer.text.lower()) == ("stop", True, True)

    messages += [{"role": "assistant", "content": answer.text, "reasoning": answer.reasoning}]
    messages += [{"role": "user", "content": "Thanks."}]
    thanked = chat(max_tokens=1)
    for before, after in [(calling, answer), (answer, thanked)]:
        assert after.usage.cached_tokens >= before.usage.prompt_tokens + before.usage.completion_tokens - 2 * BLOCK
        assert "omitted_content" not in [warning.code for warning in after.warnings]


def test_no_marker_reaches_the_content_after_a_spent_thinking_budget(model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 17 + 25?"}]
    reply = model.chat(messages, thinking=True, thinking_budget=6, temperature=0, max_tokens=120).result()
    print(reply.usage, repr(reply.reasoning), repr(reply.text))
    assert reply.reasoning
    assert "42" in reply.text
    assert "think>" not in reply.text
