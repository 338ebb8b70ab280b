"""Dropping old turns, with a tokenizer that has a token for each byte."""

import random
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from msgspec import structs

from stoker import RequestError
from stoker.generation.request.deferred_tools import Definitions, defer_tools
from stoker.generation.request.keywords import chat_request
from stoker.options import ChatDefaults
from stoker.request_warnings import collect_warnings
from stoker.text.template import ChatTemplate
from tests.text.families import ADD, PUT, exchange, family, past_call

CONTEXT = 4000
SYSTEM = [{"role": "system", "content": "Rules."}, {"role": "developer", "content": "More rules."}]
REFUSING = replace(family("hermes").input_processor, context=CONTEXT)
DROPPING = replace(REFUSING, chat_defaults=ChatDefaults(overflow="drop-oldest"))


def served(messages, inputs=DROPPING, **keywords):
    with collect_warnings() as warnings:
        (prompt,) = inputs.prompts(chat_request(messages, tools=[ADD], **keywords))
    return (
        inputs.tokenizer.decode(prompt.ids).replace("\u2581", " "),
        len(prompt.ids),
        [warning.code for warning in warnings],
    )


def question(number, size=50):
    return {"role": "user", "content": f"question{number}." + "q" * size}


def tool_round(number, size=50, calls=1):
    reply, *results = exchange(*(past_call("add", {"a": number}, f"id{number}x{one}") for one in range(calls)))
    return [reply, *(result | {"content": f"result{number}." + "r" * size} for result in results)]


def requests_of_a_session(seed, rounds_per_turn):
    choose, messages = random.Random(seed), list(SYSTEM)
    for number in range(0, 12_000, 200):
        messages = [*messages, question(number, choose.randrange(80))]
        yield messages
        for step in range(choose.randrange(rounds_per_turn)):
            messages = messages + tool_round(number + step, choose.randrange(80), choose.choice((1, 2)))
            messages += [{"role": "system", "content": "Note."}] * choose.randrange(2)
            yield messages
        messages = [*messages, {"role": "assistant", "content": f"answer{number}."}]


@pytest.mark.parametrize(
    ("seed", "rounds_per_turn"), [(1, 3), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((0, 1), (2, 40)))]
)
def test_a_growing_session_keeps_whole_rounds_and_mostly_its_prefix(seed, rounds_per_turn):
    prompts = []
    for messages, _ in zip(requests_of_a_session(seed, rounds_per_turn), range(60), strict=False):
        text, length, codes = served(messages)
        assert length <= CONTEXT * 7 // 8
        assert "Rules." in text
        assert "More rules." in text
        assert codes == ["truncated_input"] * ("question0." not in text or len(text) < len(whole(messages)))
        assert set(re.findall(r'"a": (\d+)', text)) == set(re.findall(r"result(\d+)", text))
        assert re.search(r"question|result|answer", text)[0] == "question"
        assert [one for one in messages if one["role"] == "user"][-1]["content"] in text
        prompts.append(text)
    moves = sum(not later.startswith(earlier) for earlier, later in pairwise(prompts))
    assert 1 <= moves <= len(whole(messages)) / (CONTEXT / 3)


def whole(messages):
    return family("hermes").render(messages, tools=[ADD])


def test_a_result_that_follows_a_users_message_stays_with_its_call():
    call, result = tool_round(1)
    text, _, _ = served([*SYSTEM, question(0, 2500), call, question(1), result, *tool_round(2, 600)])
    assert ('"a": 1' in text) == ("result1" in text)


LONG = [*SYSTEM, question(0, 3000), {"role": "assistant", "content": "a"}, question(1, 1000)]


@pytest.mark.parametrize(
    ("inputs", "truncation", "drops"),
    [(REFUSING, None, False), (REFUSING, "auto", True), (DROPPING, None, True), (DROPPING, "disabled", False)],
)
def test_the_request_overrides_the_models_setting(inputs, truncation, drops):
    if drops:
        assert served(LONG, inputs, truncation=truncation)[0] == whole([*SYSTEM, LONG[-1]])
    else:
        with pytest.raises(RequestError, match="maximum context length"):
            served(LONG, inputs, truncation=truncation)


def test_the_last_turn_is_never_cut():
    with pytest.raises(RequestError, match="maximum context length"):
        served([*LONG[:-1], question(1, CONTEXT)])


def test_nothing_is_dropped_for_room_that_dropping_cannot_give():
    messages = [question(0), {"role": "assistant", "content": "a"}, question(1, 3400)]
    assert served(messages) == (whole(messages), served(messages, REFUSING)[1], [])


def test_a_long_system_prompt_does_not_starve_the_reply():
    system = {"role": "system", "content": "s" * 3350}
    text, length, _ = served([system, question(0, 330), {"role": "assistant", "content": "a"}, question(1, 10)])
    assert ("question0" in text, length < CONTEXT - 300) == (False, True)


def test_consecutive_user_messages_can_be_dropped():
    text, _, codes = served([question(number, 400) for number in range(20)])
    assert ("question0." in text, "question19." in text, codes) == (False, True, ["truncated_input"])


def test_only_the_end_of_a_long_history_is_rendered(monkeypatch):
    lengths, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, one, *args, **more: lengths.append(len(one)) or render(self, one, *args, **more),
    )
    served([question(0), *(message for number in range(2000) for message in tool_round(number))])
    assert max(lengths) < 200


def test_a_deferred_tool_is_listed_once_its_definition_is_dropped():
    call, result = tool_round(1)
    result["content"] = Definitions({"put": PUT["function"]}, "messages").write("put")
    request = chat_request([question(0), call, result, *LONG[2:]], tools=[ADD, PUT])
    (prompt,) = DROPPING.prompts(structs.replace(request, prompt=defer_tools(request.prompt, {"put"})))
    text = DROPPING.tokenizer.decode(prompt.ids)
    assert ("called" in text, text.count('"put"')) == (False, 1)


def test_a_small_max_tokens_needs_only_that_much_room():
    messages = [question(0, 3400), {"role": "assistant", "content": "a"}, question(1)]
    assert (served(messages, max_tokens=10)[2], served(messages)[2]) == ([], ["truncated_input"])
