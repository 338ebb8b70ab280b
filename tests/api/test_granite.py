"""Tool calls and fill-in-the-middle on the real granite-4.0-350m, through the server and the official clients."""

import json

import pytest

from stoker._kernels import BLOCK_TOKENS
from stoker.models.hub.locate import locate
from tests.servers import serving, user

MODEL = "ibm-granite/granite-4.0-350m"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gets the current weather in a city."}
GREEDY = {"temperature": 0, "max_tokens": 80}
CHAT = GREEDY | {"tools": [{"type": "function", "function": WEATHER | {"parameters": CITY}}]}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("granite"), locate(MODEL).path, "--kv-memory", "128M") as server:
        yield server


def made(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_it_calls_a_tool_answers_from_the_result_and_stays_warm(granite):
    messages = user("What is the weather in Oslo?")
    calling = granite.chat(messages, **CHAT)
    (choice,) = calling.choices
    assert (choice.finish_reason, made(choice.message)) == ("tool_calls", [("get_weather", {"city": "Oslo"})])
    assert not choice.message.content
    assert "warnings" not in calling.stoker

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": '{"celsius": -7}'}
    answer = granite.chat([*messages, choice.message, result], **CHAT)
    assert answer.choices[0].finish_reason == "stop"
    assert "-7" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens >= calling.usage.total_tokens - BLOCK_TOKENS


def test_parallel_calls_stream_to_the_anthropic_client(granite):
    request = {
        "messages": user("What is the weather in Oslo and in Lima?"),
        "tools": [WEATHER | {"input_schema": CITY}],
    }
    with granite.anthropic.messages.stream(model="any", max_tokens=80, extra_body=GREEDY, **request) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    assert [block.input for block in message.content] == [{"city": "Oslo"}, {"city": "Lima"}]


def test_it_answers_without_a_call_unless_one_is_required(granite):
    messages = user("Say hello to my friend in Rome.")
    free = granite.chat(user("Hello!"), **CHAT).choices[0].message
    assert (made(free), bool(free.content)) == ([], True)
    required = granite.chat(messages, tool_choice="required", **CHAT).choices[0].message
    assert made(required) == [("get_weather", {"city": "Rome"})]


def test_it_fills_in_the_middle_and_stops(granite):
    prefix, suffix = "import math\n\ndef hypotenuse(a, b):\n    return math.", "(a * a + b * b)\n"
    (choice,) = granite.complete(prefix, suffix=suffix, **GREEDY).choices
    assert (choice.text, choice.finish_reason) == ("sqrt", "stop")
    assert granite.ollama.generate("any", prefix, suffix=suffix, options={"temperature": 0}).response == "sqrt"


def test_the_middle_uses_the_suffix_and_other_files(granite):
    def infill(prefix, suffix, **more):
        response = granite.post("/infill", input_prefix=prefix, input_suffix=suffix, n_predict=8, temperature=0, **more)
        return response.json()["content"]

    assert infill("def ", "(n):\n    return n * 3\n\nprint(thrice(2))\n") == "thrice"
    shop = {"filename": "shop.py", "text": "def frobnicate_total(order):\n    return sum(order.prices)\n"}
    found = infill("from shop import *\n\ntotal = ", "(order)\nprint(total)\n", input_extra=[shop])
    assert found == "frobnicate_total"
