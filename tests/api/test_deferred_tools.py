"""Loading a tool during a session extends the prompt, and leaves its start alone."""

import pytest

from stoker import RequestError
from stoker.api.anthropic.request import CountTokensBody, read_request
from stoker.api.body import BodyDecoder
from stoker.api.openai.responses.handler import BODY, ResponseRequest
from stoker.generation.request.types import SchedulingOptions
from stoker.request_warnings import collect_warnings
from tests.servers import user
from tests.text.families import family

SCHEMA = {"type": "object", "properties": {"wingspan": {"type": "integer"}}}
INPUTS = family("hermes").input_processor
SEARCH = {"type": "tool_search", "execution": "client"}


def anthropic_tool(name, **more):
    return {"name": name, "input_schema": SCHEMA if more else {"type": "object"}, **more}


def responses_tool(name, **more):
    return {"type": "function", "name": name, "parameters": SCHEMA, **more}


def anthropic(messages, tools, **fields):
    return read_request(BodyDecoder(CountTokensBody).decode({"messages": messages, "tools": tools, **fields}))[0]


def responses(items, tools):
    body = BODY.decode({"input": items, "tools": tools})
    return ResponseRequest(body, SchedulingOptions(None, ""), store=None).request.prompt


def served(dialect, *arguments, **fields):
    with collect_warnings() as warnings:
        chat = dialect(*arguments, **fields)
        return INPUTS.render(chat), {tool["function"]["name"] for tool in chat.tools}, [one.code for one in warnings]


def assert_extends(before, after, name):
    assert after[0].startswith(before[0])
    assert ("wingspan" in before[0], after[0].count("wingspan")) == (False, 1)
    assert (name in after[1], after[2]) == (True, [])


def test_anthropic_defines_a_tool_at_its_reference():
    search, last = anthropic_tool("search"), anthropic_tool("zoom")
    placeholder, owl = (anthropic_tool(name, defer_loading=True) for name in ("DeferredToolPlaceholder", "owl"))
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "owl"}]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]}
    after = served(anthropic, [*user("Hi"), call, *user([result])], [search, placeholder, owl, last])
    for tools, codes in (([search, placeholder, last], []), ([search, owl, last], ["omitted_content"])):
        before = served(anthropic, user("Hi"), tools)
        assert before[2] == codes
        assert_extends(before, after, "owl")


@pytest.mark.parametrize("listed", [False, True])
def test_responses_defines_a_tool_in_the_output_of_the_search(listed):
    group = {"type": "namespace", "name": "birds", "tools": [responses_tool("owl", defer_loading=True)]}
    tools = [SEARCH, group] if listed else [SEARCH]
    items = [
        {"type": "tool_search_call", "call_id": "1", "arguments": {}},
        {"type": "tool_search_output", "call_id": "1", "tools": [group]},
    ]
    assert_extends(served(responses, user("Hi"), tools), served(responses, user("Hi") + items, tools), "birds__owl")


def test_responses_defines_additional_tools_where_they_arrive_unless_that_is_the_start():
    added = {"type": "additional_tools", "tools": [responses_tool("owl")]}
    later = [*user("Hi"), {"role": "assistant", "content": "Ho"}, added, *user("Go")]
    assert_extends(served(responses, user("Hi"), [SEARCH]), served(responses, later, [SEARCH]), "owl")
    assert served(responses, [added, *user("Hi")], []) == served(responses, user("Hi"), added["tools"])


def test_references_cannot_multiply_a_long_definition():
    description = "long " * 20_000
    references = [{"type": "tool_reference", "tool_name": "owl"}] * 2000
    result = {"type": "tool_result", "tool_use_id": "1", "content": references}
    with pytest.raises(RequestError, match="definitions of loaded tools"):
        anthropic(user([result]), [anthropic_tool("owl", defer_loading=True, description=description)])
    tools = [*[responses_tool("owl")] * 2000, responses_tool("owl", description=description)]
    with pytest.raises(RequestError, match="definitions of loaded tools"):
        responses([*user("Hi"), {"type": "additional_tools", "tools": tools}], [])


def test_a_tool_that_nothing_could_load_or_that_is_forced_is_listed():
    owl = anthropic_tool("owl", defer_loading=True)
    for text, _, codes in (
        served(anthropic, user("Hi"), [owl]),
        served(anthropic, user("Hi"), [anthropic_tool("search"), owl], tool_choice={"type": "tool", "name": "owl"}),
        served(responses, user("Hi"), [responses_tool("owl", defer_loading=True), {"type": "function", "name": "a"}]),
    ):
        assert ("wingspan" in text, codes) == (True, [])
