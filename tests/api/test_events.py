"""How each dialect writes scripted frames, as the official SDKs read them over a socket."""

import json
from http.client import HTTPResponse
from itertools import islice
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest

from stoker.api.anthropic import messages
from stoker.api.openai.chat import ChatHandler
from stoker.errors import EngineError
from stoker.generation.frames import Delta, Frame, ToolCallDelta, Usage
from stoker.generation.input.processor import Prompt
from stoker.generation.output.completion import Completion, FrameLog
from stoker.server import endpoints
from tests.servers import CHAT, serving_here, user

ASK = {"model": "any", "messages": user("Hi")}
USAGE = Usage(prompt_tokens=40, cached_tokens=32, completion_tokens=9, reasoning_tokens=2)
ARGUMENTS = [{"a": 1, "b": -2.5e-3}, {"text": 'é\n"}', "more": [True, None]}]


class Script:
    """A fake for both the catalog and its model. Every request reads the same frames."""

    name, context = "scripted", 1000
    input_processor = SimpleNamespace(prompts=lambda _request: [Prompt([1])])

    def find(self, _name):
        return self

    def submit(self, request, prompts=None):
        self.request = request
        return Completion(self.log, self.name, None)

    def start(self, *deltas, finish=None):
        self.log = FrameLog()
        self.log.cancel = lambda: None
        self.log.append(Frame(choices=[], usage=USAGE))
        self.add(*deltas, finish=finish)

    def add(self, *deltas, finish=None):
        for delta in deltas:
            self.log.append(Frame(choices=[Delta(index=0, **delta)], usage=USAGE))
        if finish:
            self.log.append(Frame(choices=[Delta(index=0, finish_reason=finish)], usage=USAGE, last=True))


def call(index, pieces):
    opening = ToolCallDelta(index=index, id=f"id{index}", name="add")
    return [{"tool_calls": [opening]}, *({"tool_calls": [ToolCallDelta(index=index, arguments=p)]} for p in pieces)]


@pytest.fixture(scope="module")
def script():
    return Script()


@pytest.fixture(scope="module")
def clients(script):
    with serving_here(script) as clients:
        yield clients


@pytest.fixture
def everything(script):
    calls = [delta for index, arguments in enumerate(ARGUMENTS) for delta in call(index, json.dumps(arguments))]
    script.start({"reasoning": "h"}, {"reasoning": "m", "text": "O"}, {"text": "k"}, *calls, finish="tool_calls")


def both_messages(clients, **fields):
    with clients.anthropic.messages.stream(**ASK, max_tokens=99, **fields) as stream:
        return clients.anthropic.messages.create(**ASK, max_tokens=99, **fields), stream.get_final_message()


def test_openai_reasoning_text_and_parallel_calls(clients, everything):
    with clients.client.chat.completions.stream(**ASK, stream_options={"include_usage": True}) as stream:
        replies = clients.chat(user("Hi")), stream.get_final_completion()
    for reply in replies:
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content, reply.choices[0].finish_reason) == (
            "hm",
            "Ok",
            "tool_calls",
        )
        assert [(c.id, json.loads(c.function.arguments)) for c in message.tool_calls] == [
            *zip(["id0", "id1"], ARGUMENTS, strict=True)
        ]
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2


def test_openai_names_a_call_only_in_its_first_delta(clients, everything):
    deltas = [chunk["choices"][0]["delta"] for chunk in clients.events(CHAT, **ASK)]
    for index, arguments in enumerate(ARGUMENTS):
        first, *later = (call for delta in deltas for call in delta.get("tool_calls", ()) if call["index"] == index)
        assert first == {
            "index": index,
            "id": f"id{index}",
            "type": "function",
            "function": {"name": "add", "arguments": ""},
        }
        assert later == [{"index": index, "function": {"arguments": piece}} for piece in json.dumps(arguments)]


def test_unicode_line_breaks_do_not_split_a_streamed_line(clients, script):
    text = "a\x85b\u2028c\u2029d\\\u2028"
    script.start({"text": text}, finish="stop")
    assert "".join(part.message.content for part in clients.ollama.chat(**ASK, stream=True)) == text
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in clients.events(CHAT, **ASK)) == text
    for path in (CHAT, "/v1/messages"):
        assert clients.post(path, **ASK, max_tokens=9, stream=True).text.isascii()


def test_anthropic_reasoning_text_and_parallel_calls(clients, everything):
    for message in both_messages(clients):
        thinking, text, *calls = message.content
        assert (thinking.thinking, bool(thinking.signature), text.text) == ("hm", True, "Ok")
        assert ([call.id for call in calls], [call.input for call in calls]) == (["id0", "id1"], ARGUMENTS)
        assert (message.stop_reason, message.usage.output_tokens_details.thinking_tokens) == ("tool_use", 2)


def test_anthropic_thinking_that_was_omitted_comes_back_in_its_signature(clients, script, everything):
    for message in both_messages(clients, thinking={"type": "adaptive", "display": "omitted"}):
        assert message.content[0].thinking == ""
        history = [*user("Hi"), {"role": "assistant", "content": message.content}, *user("More")]
        clients.anthropic.messages.create(model="any", messages=history, max_tokens=99)
        assert script.request.prompt.messages[1]["reasoning_content"] == "hm"


def test_anthropic_input_flows_while_the_call_is_still_being_written(clients, script):
    script.start(*call(0, ['{"text": "']))
    with clients.anthropic.messages.stream(**ASK, max_tokens=99) as stream:
        pieces = (event.partial_json for event in stream if event.type == "input_json")
        assert next(pieces) == '{"text": "'
        for _ in range(20):
            script.add(call(0, ["x" * 1000])[1])
            assert next(pieces) == "x" * 1000
        script.add(call(0, ['"}'])[1], finish="tool_calls")
        assert stream.get_final_message().content[0].input == {"text": "x" * 20_000}


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_anthropic_does_not_read_a_long_input_again_for_each_piece(monkeypatch, size):
    lengths, check = [], messages._could_become_object
    monkeypatch.setattr(messages, "_could_become_object", lambda text: lengths.append(len(text)) or check(text))
    text = json.dumps({"old": 'é\n"}\\🦉\\u' * 50, "new": ["\\", "🦉🦉 x" * 50], "n": 1})
    stream, pieces = messages.BlockStream(False), [text[at : at + size] for at in range(0, len(text), size)]
    events = [event for delta in call(0, pieces) for event in stream.feed(Delta(index=0, **delta))]
    assert "".join(event["delta"]["partial_json"] for event in events[1:]) == text
    assert max(lengths) < 64


def test_ollama_reasoning_text_and_parallel_calls(clients, everything):
    for parts in ([clients.ollama.chat(**ASK)], list(clients.ollama.chat(**ASK, stream=True))):
        assert "".join(part.message.thinking or "" for part in parts) == "hm"
        assert "".join(part.message.content for part in parts) == "Ok"
        assert [call.function.arguments for part in parts for call in part.message.tool_calls or ()] == ARGUMENTS
        assert parts[-1].done_reason == "stop"


@pytest.mark.parametrize("text", ['{"a": tx, "b": 1}', '{"a": 1}}', '{"a": "\\q"}', "[1]", "7", "{a: 1}"])
def test_a_broken_call_is_reported_and_no_sdk_raises(clients, script, text):
    script.start(*call(0, text), finish="tool_calls")
    assert clients.chat(user("Hi")).choices[0].message.tool_calls[0].function.arguments == text
    assert [message.content[0].name for message in both_messages(clients)] == ["add", "add"]
    assert clients.anthropic.messages.create(**ASK, max_tokens=99).content[0].input == {"INVALID_JSON": text}
    function = clients.ollama.chat(**ASK).message.tool_calls[0].function
    assert (function.name, function.arguments) == ("add", {"INVALID_JSON": text})


@pytest.mark.parametrize(
    "text", ['{"a": 1, "b": "x', '{"a": [1, {"b": "]"}', '{"a": 1, "b', '{"a":', '{"a": 1, ', "{", "7"]
)
def test_an_sdk_cannot_close_a_broken_stream_of_input_as_a_valid_call(clients, script, text):
    script.start(*call(0, text), *call(1, "{}"), finish="tool_calls")
    for message in both_messages(clients):
        broken, whole = (block.input for block in message.content)
        assert ({key: value for key, value in broken.items() if value is not None}, whole) == (
            {"INVALID_JSON": text},
            {},
        )


def test_an_unfinished_call_is_reported_as_unfinished(clients, script):
    script.start(*call(0, ['{"text": "ab']), finish="length")
    assert [message.stop_reason for message in both_messages(clients)] == ["max_tokens", "max_tokens"]
    reply = clients.ollama.chat(**ASK)
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)


def test_anthropic_tells_a_full_context_from_the_clients_limit(clients, script, monkeypatch):
    monkeypatch.setattr(script, "context", USAGE.prompt_tokens + USAGE.completion_tokens)
    script.start({"text": "Ok"}, finish="length")
    assert {message.stop_reason for message in both_messages(clients)} == {"model_context_window_exceeded"}


def test_keep_alives_reach_the_sdks_callers_and_change_nothing(clients, script, monkeypatch):
    monkeypatch.setattr(endpoints, "KEEP_ALIVE_SECONDS", 0.002)
    readers = [
        (lambda: clients.chat(user("Hi"), stream=True), lambda chunk: chunk.choices[0].delta.content or ""),
        (lambda: clients.complete("Hi", stream=True), lambda chunk: chunk.choices[0].text),
        (lambda: clients.ollama.chat(**ASK, stream=True), lambda part: part.message.content),
        (lambda: clients.ollama.generate("any", "Hi", stream=True), lambda part: part.response),
        (
            lambda: clients.anthropic.messages.create(**ASK, max_tokens=99, stream=True),
            lambda event: event.delta.text if event.type == "content_block_delta" else "",
        ),
    ]
    for open_stream, text_of in readers:
        script.start()
        stream = iter(open_stream())
        silent = list(islice(stream, 4))
        script.add({"text": "Ok"}, finish="stop")
        assert (len(silent), "".join(map(text_of, [*silent, *stream]))) == (4, "Ok")


def test_a_backlog_is_sent_in_few_writes_of_bounded_size(clients, script):
    texts = [f"{number} " for number in range(1000)]
    script.start(*({"text": text} for text in texts), finish="stop")
    with clients.open(prompt="Hi", stream=True) as connection, HTTPResponse(connection) as response:
        response.begin()
        writes = []
        while size := int(response.fp.readline(), 16):  # Each write is one HTTP chunk.
            writes.append(response.fp.read(size + 2)[:-2])
    *events, done = b"".join(writes).removesuffix(b"\n\n").split(b"\n\n")
    assert [json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events] == [*texts, ""]
    assert done == b"data: [DONE]"
    assert len(writes) < 20
    assert max(map(len, writes)) < endpoints._JOINED_BYTES + max(map(len, events)) + 2


def test_a_failure_in_a_backlog_follows_the_events_before_it(clients, script, monkeypatch):
    events = ChatHandler.events

    def faulty(handler, model, frame):
        if any(delta.text == "!" for delta in frame.choices):
            raise EngineError("It broke")
        return events(handler, model, frame)

    monkeypatch.setattr(ChatHandler, "events", faulty)
    script.start({"text": "O"}, {"text": "k"}, {"text": "!"}, finish="stop")
    *chunks, failure = clients.events(CHAT, **ASK)
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["", "O", "k"]
    assert failure["error"]["message"] == "It broke"


def test_a_failure_in_mid_stream_raises_in_every_sdk(clients, script):
    streams = {
        openai.APIError: lambda: clients.chat(user("Hi"), stream=True),
        anthropic.APIError: lambda: clients.anthropic.messages.create(**ASK, max_tokens=99, stream=True),
        ollama.ResponseError: lambda: clients.ollama.chat(**ASK, stream=True),
    }
    for error, open_stream in streams.items():
        script.start({"text": "O"})
        next(stream := iter(open_stream()))
        script.log.fail(EngineError("It broke"))
        with pytest.raises(error, match="It broke"):
            list(stream)
