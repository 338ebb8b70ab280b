"""Odd bodies that the released server accepted or refused. Programs may depend on either."""

import pytest

from tests.servers import CHAT, COMPLETIONS, MESSAGES, user

NAN = float("nan")
EMPTY = [None, False, 0, "", [], {}]
JUNK = [*EMPTY, True, 1, -1, "owl", ["a"], NAN]
RESPONSES = "/v1/responses"
ONE_TOKEN = {"max_tokens": 1, "temperature": 0}
BASE = {
    CHAT: ONE_TOKEN | {"messages": user("Hi")},
    MESSAGES: ONE_TOKEN | {"messages": user("Hi")},
    COMPLETIONS: ONE_TOKEN | {"prompt": "Hi"},
    RESPONSES: ONE_TOKEN | {"input": "Hi", "store": False},
    "/completion": ONE_TOKEN | {"prompt": "Hi"},
    "/apply-template": {"messages": user("Hi")},
    "/api/generate": {"prompt": "Hi", "stream": False},
    "/api/chat": {},
    "/api/show": {"model": "any"},
    "/tokenize": {"prompt": "Hi"},
}


def history(**fields):
    return {"messages": [*user("Hi"), {"role": "assistant", "content": "a", "reasoning": "r", **fields}, *user("Go")]}


def items(item):
    return {"input": [*user("Hi"), item, *user("Go")]}


def options(**fields):
    return {"options": {"num_predict": 1, "temperature": 0, **fields}}


# Each case has a route, a function that puts a value into a body, and values that all give the same reply.
UNUSED = [
    (CHAT, lambda value: history(reasoning_content=value), EMPTY),
    (CHAT, lambda value: history(reasoning_content="q", reasoning=value), JUNK),
    ("/apply-template", lambda value: history(reasoning_content=value), EMPTY),
    (RESPONSES, lambda value: {"top_logprobs": 1, "logprobs": value}, JUNK),
    (RESPONSES, lambda value: items({"type": "reasoning", "content": value, "summary": "s"}), EMPTY),
    (RESPONSES, lambda value: items({"type": "reasoning", "summary": value}), EMPTY),
    (RESPONSES, lambda value: items({"type": "reasoning", "content": "c", "summary": value}), JUNK),
    (RESPONSES, lambda value: items({"type": "tool_search_call", "call_id": value}), EMPTY),
    (RESPONSES, lambda value: items({"type": value, "role": "user", "content": "a"}), EMPTY),
    ("/completion", lambda value: {"n_probs": 1, "logprobs": value}, JUNK),
    ("/completion", lambda value: {"n_predict": 1, "max_tokens": value}, JUNK),
    ("/completion", lambda value: {"n_cmpl": 1, "n": value}, JUNK),
    ("/completion", lambda value: {"samplers": ["temperature"], "top_p": value}, JUNK),
    ("/completion", lambda value: {"repeat_last_n": 0, "repetition_penalty": value}, JUNK),
    ("/api/generate", lambda value: options(repeat_last_n=0, repeat_penalty=value), JUNK),
    ("/api/generate", lambda value: options(dynatemp_exponent=value), JUNK),
    ("/api/chat", lambda value: {"tools": value}, JUNK),
    ("/api/show", lambda value: {"name": value}, JUNK),
    ("/tokenize", lambda value: {"add_special": value}, JUNK),
]
REFUSED = [
    (CHAT, {"best_of": NAN}, "best_of"),
    (CHAT, {"add_generation_prompt": NAN}, "add_generation_prompt"),
    (CHAT, history(reasoning_content=1), "messages[1].reasoning_content"),
    (CHAT, {"messages": "", "session": {"id": "none"}}, "messages"),
    (COMPLETIONS, {"best_of": NAN}, "best_of"),
    (RESPONSES, {"n": NAN}, "n is not supported"),
    (RESPONSES, {"logprobs": "owl"}, "logprobs"),
    (RESPONSES, items({"type": "reasoning", "summary": 1}), "input[1].summary"),
    (RESPONSES, items({"type": "tool_search_call", "call_id": 1}), "input[1]"),
    *((MESSAGES, {"tools": [{"type": kind, "name": "f", "input_schema": {}}]}, "tools[0].type") for kind in EMPTY[1:]),
    ("/completion", {"max_tokens": "owl"}, "max_tokens"),
    ("/completion", {"samplers": ["min_p", "infill"], "min_p": "owl"}, "min_p"),
    ("/api/generate", options(repeat_penalty=0), "options.repeat_penalty"),
    ("/tokenize", {"add_special_tokens": 1}, "add_special_tokens"),
    ("/api/show", {"model": None, "name": 1}, "name"),
]


def without_volatile_fields(value):
    if isinstance(value, list):
        return list(map(without_volatile_fields, value))
    if not isinstance(value, dict):
        return value
    volatile = ("id", "created", "created_at", "timings", "stoker", "cached", "_count", "_duration", "_details")
    return {key: without_volatile_fields(one) for key, one in value.items() if not key.endswith(volatile)}


@pytest.mark.parametrize(("path", "fields", "values"), UNUSED, ids=[case[0] for case in UNUSED])
def test_a_value_that_is_never_used_may_have_any_type(server, path, fields, values):
    responses = [server.post(path, **BASE[path] | fields(value)) for value in values]
    assert [response.status_code for response in responses] == [200] * len(values)
    first, *others = (without_volatile_fields(response.json()) for response in responses)
    assert others == [first] * len(others)


@pytest.mark.parametrize(("path", "fields", "name"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_bad_value_that_would_be_used_is_refused(server, path, fields, name):
    response = server.post(path, **BASE[path] | fields)
    assert (response.status_code, name in response.text) == (400, True), response.text
