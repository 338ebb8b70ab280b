"""Schemas and custom tools' grammars, on the real model."""

import json
import re

import pydantic
import pytest

from tests.servers import CHAT, MESSAGES, user

RESPONSES = "/v1/responses"
ASK = user("Describe an owl as JSON, with many details.")
NOTES = {"syntax": "lark", "definition": 'start: "NOTES" LF line~2\nline: "- \\"" /[^"\\n]{1,9}/ "\\"" LF\nLF: "\\n"'}


class Owl(pydantic.BaseModel):
    flies: bool
    sizes: set[pydantic.conint(ge=1, le=9)] = pydantic.Field(max_length=2)


SCHEMA = Owl.model_json_schema()
FORMAT = {"type": "json_schema", "schema": SCHEMA}
ROUTES = [
    (CHAT, "response_format", {"messages": ASK, "response_format": {"type": "json_schema", "json_schema": FORMAT}}),
    (RESPONSES, "text.format", {"input": ASK, "text": {"format": FORMAT}}),
    (MESSAGES, "output_config.format", {"messages": ASK, "max_tokens": 60, "output_config": {"format": FORMAT}}),
    ("/api/chat", "format", {"model": "any", "messages": ASK, "format": SCHEMA, "stream": False}),
    ("/completion", "json_schema", {"prompt": "An owl: ", "json_schema": SCHEMA}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("path", "param", "fields"), ROUTES)
def test_every_route_writes_only_listed_keys_and_warns_of_the_rest(server, path, param, fields):
    reply = server.post(path, **fields).json()
    (warning,) = reply["stoker"]["warnings"]
    assert (warning["code"], warning["param"]) == ("unenforced_constraint", param)
    assert "'uniqueItems' at #/properties/sizes" in warning["message"]
    text = json.loads(re.search(r'"\{(?:\\.|[^"\\])*flies(?:\\.|[^"\\])*"', json.dumps(reply))[0])
    assert list(json.loads(text)) == ["flies", "sizes"]


def test_a_strict_text_format_is_refused(server):
    error = server.post(RESPONSES, input=ASK, text={"format": FORMAT | {"strict": True}}).json()["error"]
    assert (error["param"], "'uniqueItems' at #/properties/sizes" in error["message"]) == ("text.format", True)


def test_a_custom_tool_follows_its_grammar_along_a_stored_chain(server):
    tools = [{"type": "custom", "name": "note", "format": {"type": "grammar", **NOTES}}]
    fields = {"input": "Take notes on owls.", "tools": tools, "tool_choice": {"type": "custom", "name": "note"}}
    for seed in range(2):
        reply = server.post(RESPONSES, seed=seed, **fields).json()
        (call,) = reply["output"]
        assert re.fullmatch(r'NOTES\n(- "[^"\n]{1,9}"\n){2}', call["input"])
        assert not reply["stoker"].keys() & {"unenforced_grammars", "warnings"}
        result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"}
        fields |= {"previous_response_id": reply["id"], "input": [result]}


def test_a_grammar_that_does_not_compile_is_listed_and_warned_of(server):
    tools = [{"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": "lark", "definition": "x"}}]
    notes = server.post(RESPONSES, input="Hi", tools=tools, max_output_tokens=1).json()["stoker"]
    assert (notes["unenforced_grammars"], notes["warnings"][0]["code"]) == (["note"], "unenforced_constraint")
