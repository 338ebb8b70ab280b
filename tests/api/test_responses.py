import json
import re
from types import SimpleNamespace

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import stoker
from stoker.api.openai.responses.handler import BODY, ResponseRequest, ResponsesHandler
from stoker.api.openai.responses.output import CustomInput
from stoker.errors import EngineError
from stoker.generation.frames import Delta, Frame, ToolCallDelta, Usage
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.turns.store import open_store
from tests.fim_models import write_fim_model
from tests.servers import CHAT, user
from tests.sessions.files import on_disk

RESPONSES = "/v1/responses"
SHORT = {"model": "any", "max_output_tokens": 4, "temperature": 0}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
NUMBER = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
ADD = {"type": "function", "name": "add", "parameters": NUMBER, "strict": True}
MATH = {"type": "namespace", "name": "math", "description": "Sums", "tools": [ADD]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: x"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def make_handler(**fields):
    return ResponsesHandler(BODY.decode(fields), SchedulingOptions(None, ""), open_store())


def parse(text):
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    return events


def test_a_cut_stream_is_incomplete_and_equals_its_deltas(server):
    fields = {"input": "Describe owls", "max_output_tokens": 8, "temperature": 0, "top_logprobs": 1}
    events = [EVENT.validate_python(event) for event in parse(server.post(RESPONSES, stream=True, **fields).text)]
    final = events[-1].response
    assert (events[-1].type, final.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert final.output_text == "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert "".join(entry.token for entry in final.output[0].content[0].logprobs) == final.output_text
    assert server.client.responses.retrieve(final.id).to_dict() == final.to_dict()

    whole = Response.model_validate(server.post(RESPONSES, **fields).json())
    chat = server.chat(user("Describe owls"), max_tokens=8, temperature=0)
    assert whole.output_text == final.output_text == chat.choices[0].message.content
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (chat.usage.prompt_tokens, 8)


def test_the_stream_helper_parses_structured_output(server):
    class Verdict(pydantic.BaseModel):
        nocturnal: bool

    with server.client.responses.stream(model="any", input="Owls?", text_format=Verdict, temperature=0) as stream:
        final = stream.get_final_response()
    assert (final.status, type(final.output_parsed)) == ("completed", Verdict)


def test_chaining_listing_and_deleting(server, stoker_home):
    responses = server.client.responses
    for event in responses.create(input="Remember samphire", instructions="Be curt.", stream=True, **SHORT):
        if event.type == "response.incomplete":
            first = event.response
            second = responses.create(input="Forget glasswort", previous_response_id=first.id, **SHORT)
    history = [*user("Remember samphire"), {"role": "assistant", "content": first.output_text}]
    chat = server.chat([*history, *user("Forget glasswort")], max_tokens=4, temperature=0)
    assert (second.output_text, second.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )
    replayed = [*user("Remember samphire"), {"id": first.output[0].id}, *user("Forget glasswort")]
    assert responses.create(input=replayed, store=False, **SHORT).output_text == second.output_text

    responses.delete(first.id)
    items = list(responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in items] == ["Remember samphire", first.output_text, "Forget glasswort"]
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(input="Hi", previous_response_id=first.id, stream=True, **SHORT)
    assert refusal.value.code == "previous_response_not_found"
    responses.delete(second.id)
    assert not any(word in on_disk(stoker_home / "data") for word in (b"samphire", b"glasswort", b"Be curt"))


def test_a_request_like_codex_s_keeps_its_order_and_is_not_stored(server, stoker_home):
    roles = {"rule one": "developer", "ask pennywort": "user", "rule two": "developer", "ask two": "user"}
    reply = server.post(
        RESPONSES,
        instructions="Top",
        input=[
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
            for text, role in roles.items()
        ],
        tools=[{"type": "web_search"}, {"type": "image_generation"}],
        store=False,
        include=["reasoning.encrypted_content"],
        reasoning=None,
        text={"verbosity": "low"},
        client_metadata={},
        **SHORT,
    ).json()
    messages = [{"role": role, "content": text} for text, role in ({"Top": "system"} | roles).items()]
    chat = server.post(CHAT, messages=messages, max_tokens=4, temperature=0).json()
    assert reply["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert reply["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert (reply["tools"], reply["stoker"]["skipped_tools"]) == ([], ["web_search", "image_generation"])
    assert server.http.get(f"{RESPONSES}/{reply['id']}").status_code == 404
    assert b"pennywort" not in on_disk(stoker_home / "data")


def test_a_strict_template_gets_late_developer_messages_in_place(tmp_path):
    folder = write_fim_model(tmp_path, "qwen")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
        "<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    items = [{"role": role, "content": f"#{n}"} for n, role in enumerate(["developer", "user"] * 2, 1)]
    with stoker.load(folder) as model:
        models = SimpleNamespace(find=lambda _name: model._pipeline)
        reply = make_handler(instructions="#0", input=items, max_output_tokens=0).submit(models).result()
        (turn,) = model.session(reply.session.id).export()["turns"]
        assert re.findall(r"#(\d)", model.detokenize(turn["token_ids"])) == list("01234")


def test_a_namespaced_tool_is_called_and_answered(server):
    common = {"model": "any", "tools": [MATH], "temperature": 0, "parallel_tool_calls": False}
    choice = {"type": "function", "name": "add"}
    with server.client.responses.stream(input="Add 1", tool_choice=choice, max_output_tokens=60, **common) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.type, call.namespace, call.name) == ("function_call", "math", "add")
    assert json.loads(call.arguments)["a"] in (1, 2)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": [{"type": "input_text", "text": "3"}]}
    second = server.client.responses.create(
        input=[result], previous_response_id=first.id, max_output_tokens=1, **common
    )
    assert second.usage.input_tokens > first.usage.total_tokens
    asked, answered = server.http.get(f"/v1/sessions/{second.id}").json()["turns"]
    assert asked["reply"]["tool_calls"][0]["id"] == answered["messages"][0]["tool_call_id"] == call.call_id


def test_a_custom_tool_is_constrained_by_its_regex(server):
    tool = {"type": "custom", "name": "hoot", "format": {"type": "grammar", "syntax": "regex", "definition": "ho{2}t"}}
    fields = {"tools": [tool], "tool_choice": {"type": "custom", "name": "hoot"}, "parallel_tool_calls": False}
    (call,) = server.client.responses.create(model="any", input="Hoot", temperature=0, **fields).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "hoot", "hoot")


def test_a_full_context_fails_the_stream_as_codex_expects(server):
    refusal = server.post(RESPONSES, input="owl " * 600)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "input")
    last = parse(server.post(RESPONSES, input="owl " * 600, stream=True).text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "add"}]}, "input[0]"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "#/$defs/none"}}}}, "text.format"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
        ({"tools": [MATH, ADD | {"name": "math__add"}]}, "tools[1].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [MATH], "tool_choice": {"type": "allowed_tools", "tools": [ADD | {"name": "sum"}]}}, "tool_choice"),
        ({"metadata": {"a": "b" * 70_000}}, "metadata"),
    ],
)
def test_refusals_name_the_field(server, fields, param):
    response = server.post(RESPONSES, **{"input": "Hi", "stream": True} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_references_cannot_multiply_a_large_item(server):
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "web_search", "note": "x" * 2**20}]}
    first = server.client.responses.create(input=[tools, *user("Hi")], **SHORT)
    item = server.http.get(f"{RESPONSES}/{first.id}/input_items?order=asc").json()["data"][0]
    response = server.post(RESPONSES, input=[{"type": "item_reference", "id": item["id"]}] * 1000)
    assert (response.status_code, response.json()["error"]["param"]) == (413, "input[31].id")


def written(deltas):
    """The events for scripted frames, with a keep-alive after each."""
    handler = make_handler(input="Hi", stream=True, tools=[MATH, PATCH, SEARCH])
    usage, data = Usage(prompt_tokens=1, cached_tokens=0, completion_tokens=1), b""
    for delta in deltas:
        frame = Frame(choices=[Delta(index=0, **delta)], usage=usage, last="finish_reason" in delta)
        handler.observe(frame)
        data += handler.events("m", frame) + (b"" if frame.last else handler.ping_event("m"))
    events = parse((data if frame.last else data + handler.error_event(EngineError("gone"))).decode())
    for event in events:
        EVENT.validate_python(event)
    return events


def calling(index, name, *pieces):
    opening = ToolCallDelta(index=index, id=f"call_{index}", name=name)
    return [{"tool_calls": [call]} for call in (opening, *(ToolCallDelta(index=index, arguments=p) for p in pieces))]


def test_every_kind_of_item_is_written_in_turn_and_read_back():
    events = written(
        [
            {"reasoning": "hm"},
            {"reasoning": "m", "text": "On it"},
            *calling(0, "math__add", '{"a"', ": 1}"),
            *calling(1, "patch", '{"input": "a\\', 'nb"}'),
            *calling(2, "tool_search", '{"query": "owl"}'),
            {"finish_reason": "tool_calls"},
        ]
    )
    output = events[-1]["response"]["output"]
    edges = [(event["type"].split(".")[2], event["output_index"]) for event in events if "item" in event]
    assert edges == [(edge, index) for index in range(5) for edge in ("added", "done")]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    deltas = ["".join(e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]) for item in output]
    assert deltas == ["hmm", "On it", '{"a": 1}', "a\nb", ""]
    assert events[-1]["response"]["stoker"]["unenforced_grammars"] == ["patch"]

    found = {"type": "tool_search_output", "call_id": "call_2", "tools": [ADD]}
    chat = ResponseRequest(
        BODY.decode({"input": [*output, found]}), SchedulingOptions(None, ""), open_store()
    ).request.prompt
    reply, result = chat.messages
    assert (reply["reasoning_content"], reply["content"], result["tool_call_id"]) == ("hmm", "On it", "call_2")
    assert {call["function"]["name"]: call["function"]["arguments"] for call in reply["tool_calls"]} == {
        "math__add": {"a": 1},
        "patch": {"input": "a\nb"},
        "tool_search": {"query": "owl"},
    }
    assert [tool["function"]["name"] for tool in chat.tools] == ["add"]


def test_an_unfinished_call_and_a_failure_are_reported():
    cut = written([*calling(0, "math__add", '{"a"'), {"finish_reason": "length"}])[-1]
    (call,) = cut["response"]["output"]
    assert (cut["type"], call["status"], call["arguments"]) == ("response.incomplete", "incomplete", '{"a"')
    broken = written([*calling(0, "patch", '{"input": "rm -r a\\n</input>"'), {"finish_reason": "tool_calls"}])[-1]
    (call,) = broken["response"]["output"]
    assert (call["type"], call["status"], call["input"][:10]) == ("custom_tool_call", "incomplete", '{"input": ')
    failed = written([{"text": "So"}])[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'a"\\u\n🦉é'}), 'a"\\u\n🦉é'),
        ('{ "input" : "raw\n\\d \\ud800!"}', "raw\n\\d \ufffd!"),
        ('{"patch": "other"}', "other"),
        ("plain", "plain"),
    ],
)
def test_a_custom_input_does_not_depend_on_chunks(arguments, text):
    for chunks in [list(arguments), *([arguments[:cut], arguments[cut:]] for cut in range(len(arguments)))]:
        reader = CustomInput()
        assert "".join(map(reader.feed, chunks)) + reader.finish() == text
