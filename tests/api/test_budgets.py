"""Input that would take too much memory or time is refused, with its field and the limit."""

import json
from typing import Any

import pytest

from stoker.api.body import parse_json
from stoker.api.llamacpp import tokenizing
from stoker.checks import MAX_COUNTED_LENGTH, checked
from stoker.errors import RequestError
from stoker.generation.input import processor
from stoker.generation.input.processor import InputProcessor
from stoker.generation.request.keywords import chat_request, raw_request
from stoker.json_limits import MAX_CONTAINERS, MAX_DIGITS, MAX_STRINGS, MAX_VALUES
from stoker.models.tokenizers.windows import WINDOW
from stoker.text.template import ChatTemplate
from tests.servers import CHAT, user


def array(item, count):
    return f"[{','.join([item] * count)}]"


@pytest.fixture
def inputs(tokenizer):
    template = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens, tokenizer.controls)
    return InputProcessor(tokenizer, template, 49152, 32768, {})


@pytest.mark.parametrize(
    ("item", "count", "words"),
    [
        ("[]", MAX_CONTAINERS, "131,072 JSON arrays and objects"),
        ('""', MAX_STRINGS, "300,000 JSON strings"),
        ("0", MAX_VALUES, "1,500,000 JSON values"),
        ("9" * (MAX_DIGITS + 1), 1, "512 digits"),
        (f'"é{"a" * 1023}"', MAX_COUNTED_LENGTH // 1024 + 1, "non-ASCII text"),
    ],
    ids=["arrays", "strings", "numbers", "digits", "wide"],
)
def test_a_body_with_too_many_values_is_refused_in_the_name_of_its_largest_field(server, item, count, words):
    body = f'{{"user": "a\\": [", "metadata" : {{"a": {array(item, count)}}}, "messages": {json.dumps(user("Hi"))}}}'
    response = server.http.post(CHAT, content=body.encode())
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (413, "metadata")
    assert words in error["message"]


def test_checking_copies_the_containers_but_not_the_text():
    given = [{"content": "Owls é" * 10}]
    copy = checked(given, list[dict[str, Any]], "messages")
    assert copy == given
    assert copy[0] is not given[0]
    assert copy[0]["content"] is given[0]["content"]


def test_a_body_is_counted_in_any_encoding():
    assert parse_json('{"a": "\u2200"}'.encode("utf-16")) == {"a": "\u2200"}  # One of its bytes is a quote.
    with pytest.raises(RequestError, match="arrays and objects"):
        parse_json(f'{{"a": "\u2200", "b": {array("[]", MAX_CONTAINERS)}}}'.encode("utf-16"))


def test_code_in_a_string_is_not_counted():
    text = '[{"a", \\' * MAX_STRINGS
    assert parse_json(json.dumps({"prompt": text}).encode()) == {"prompt": text}


def test_a_long_text_is_tokenized_and_counted_whole(server, tokenizer):
    text = "Owls hunt at 12345 o'clock. " * (WINDOW // 20)
    ids = tokenizer._encode_window(text)
    assert server.post("/tokenize", content=text).json() == {"tokens": ids, "count": len(ids), "max_model_len": 512}
    assert server.post("/detokenize", tokens=ids).json()["content"] == text
    short, long = (server.post("/v1/messages/count_tokens", messages=user(one)).json() for one in ("Owls", text))
    assert long["input_tokens"] - short["input_tokens"] == len(ids) - len(tokenizer.encode("Owls"))


def test_a_response_of_too_many_tokens_or_bytes_is_refused(server, tokenizer):
    with pytest.raises(RequestError, match="content is over the limit of 1,048,576 tokens with pieces"):
        tokenizing._write_tokens(tokenizer, iter([[1] * (tokenizing.MAX_PIECES + 1)]), "content", with_pieces=True)
    longest = max(range(49152), key=lambda token: len(tokenizer.token_bytes(token)))
    count = tokenizing.MAX_TEXT_BYTES // len(tokenizer.token_bytes(longest)) + 1
    assert "bytes of text" in server.post("/detokenize", tokens=[longest] * count).json()["error"]["message"]


@pytest.mark.parametrize("stored", [False, True])
def test_a_prompt_that_cannot_fit_is_refused_after_its_start(inputs, tokenizer, monkeypatch, stored):
    lengths, encode = [], tokenizer._encode_window
    monkeypatch.setattr(tokenizer, "_encode_window", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(RequestError, match="more than 32768 tokens") as error:
        inputs.prompts(chat_request(user("1" * 2_000_000)), tokenizer.encode_marked if stored else None)
    assert error.value.code == "context_length_exceeded"
    assert 0 < sum(lengths) < 4 * WINDOW


def test_the_prompts_of_a_request_have_a_limit_together(inputs, monkeypatch):
    monkeypatch.setattr(processor, "MAX_PROMPT_TOKENS", 6)
    assert len(inputs.prompts(raw_request(["123", [1, 2, 3]]))) == 2
    with pytest.raises(RequestError, match="prompt is over the limit of 6 tokens"):
        inputs.prompts(raw_request(["1234", [1, 2, 3]]))


def test_a_conversation_that_is_too_large_to_render_is_refused(inputs):
    def refusal(messages, **keywords):
        with pytest.raises(RequestError) as error:
            inputs.prompts(chat_request(messages, **keywords))
        return error.value.param, error.value.code

    deep = [0] * 30_000  # Indented, it would take 12 MB.
    for _ in range(100):
        deep = [deep]
    for values in ([0] * 300_000, deep):
        tool = {"function": {"name": "f", "parameters": {"enum": values}}}
        assert refusal(user("Hi"), tools=[tool]) == ("tools", "request_too_large")
    assert refusal(user("a" * (MAX_COUNTED_LENGTH + 1))) == ("messages", "context_length_exceeded")


def test_json_inside_strings_has_the_same_limits(server):
    half = f'{{"a": {array("[]", MAX_CONTAINERS // 2)}}}'
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": half}}]}
    assert server.post(CHAT, messages=[turn, turn]).json()["error"]["param"] == "messages[1].tool_calls"
    response = server.post(CHAT, messages=user("Hi"), guided_json=array(half, 2))
    assert (response.status_code, response.json()["error"]["param"]) == (413, "guided_json")
