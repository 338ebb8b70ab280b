"""What is not served as written gets a warning, in every dialect, in the library and in the log."""

import json

import pytest

from stoker.api.peer_fields import PEER_FIELDS
from stoker.generation.request.constraints import Constraints
from stoker.request_warnings import MAX_WARNINGS_PER_CODE
from tests.images.samples import data_url, encoded, noise, saved
from tests.servers import CHAT, COMPLETIONS, MESSAGES, user

RESPONSES = "/v1/responses"
PNG = saved(noise((8, 8), 1), "PNG")
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(PNG)}}
ENCRYPTED = {"type": "reasoning", "encrypted_content": "x"}
# Each route's field for the text, and the path of its limit on the reply.
ROUTES = {
    CHAT: ("messages", "max_tokens"),
    COMPLETIONS: ("prompt", "max_tokens"),
    RESPONSES: ("input", "max_output_tokens"),
    MESSAGES: ("messages", "max_tokens"),
    "/api/chat": ("messages", "options.num_predict"),
    "/api/generate": ("prompt", "options.num_predict"),
    "/completion": ("prompt", "max_tokens"),
}


def body(path, text="Hi", limit=1):
    field, limit_name = ROUTES[path]
    *parents, name = limit_name.split(".")
    limits = {"options": {name: limit}} if parents else {name: limit}
    return {field: user(text) if field == "messages" else text, "stream": False, **limits}


def warnings_of(response):
    """Returns each code and field in a reply, or in the one event of a stream that has the `stoker` object."""
    assert response.status_code == 200, response.text
    (line,) = (line for line in response.text.splitlines() if '"stoker":{' in line)
    event = json.loads(line.removeprefix("data: "))
    warnings = (event if "stoker" in event else event["response"])["stoker"].get("warnings", [])
    assert all(warning.keys() == {"code", "param", "message"} for warning in warnings)
    return [(warning["code"], warning["param"]) for warning in warnings]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_every_dialect_warns_and_only_then(server, path, stream):
    assert warnings_of(server.post(path, **body(path) | {"stream": stream})) == []
    response = server.post(path, **body(path, "build passed \ud83c") | {"stream": stream, "crest": 1})
    assert sorted(warnings_of(response)) == [("ignored_field", "crest"), ("repaired_text", ROUTES[path][0])]


@pytest.mark.parametrize("path", ROUTES)
def test_a_limit_beyond_the_context_warns_under_the_dialects_name_and_no_limit_does_not(server, path):
    stop = {"stop": ["e", " "], "temperature": 0}
    if path == MESSAGES:
        stop["stop_sequences"] = stop.pop("stop")
    for limit, expected in ((10_000, [("lowered_value", ROUTES[path][1])]), (-1, [])):
        fields = body(path, limit=limit)
        fields.get("options", fields).update(stop)
        assert warnings_of(server.post(path, **fields)) == expected


def test_no_limit_is_not_the_default_limit_of_completions(server):
    reply = server.complete([9] * 480, max_tokens=-1, extra_body={"ignore_eos": True, "thinking_budget": -1})
    assert reply.usage.total_tokens == 512


def test_a_lone_surrogate_becomes_the_replacement_character_also_without_a_reply(server):
    rendered = server.post("/apply-template", messages=user("cut \ud83c, whole \U0001f989")).json()
    assert "cut \ufffd, whole \U0001f989" in rendered["prompt"]
    assert rendered["stoker"]["warnings"][0]["code"] == "repaired_text"
    assert "stoker" not in server.post("/tokenize", content="a").json()


def test_the_list_of_warnings_is_bounded_and_the_log_has_no_client_text(server):
    fields = {f"a secret {number}": 1 for number in range(1000)}
    warnings = warnings_of(server.post(CHAT, **body(CHAT, "\ud83c"), **fields))
    assert len(warnings) == MAX_WARNINGS_PER_CODE + 2
    assert {code for code, _ in warnings} == {"ignored_field", "repaired_text", "too_many_warnings"}
    server.http.get("/v1/models")  # A request is logged after its response.
    assert "too_many_warnings" in server.log
    assert "secret" not in server.log


@pytest.mark.parametrize("path", ROUTES)
def test_a_peers_field_that_asks_for_another_answer_is_refused_unless_it_is_off(server, path):
    for name in ("lora_request", "lora_path", "allowed_token_ids", "no_repeat_ngram_size", "stop_regex"):
        response = server.post(path, **body(path), **{name: ["x"]})
        assert (response.status_code, f"{name} is not supported" in response.text) == (400, True)
    response = server.post(path, **body(path), guided_regex="(")  # A route that declares it finds it invalid.
    assert (response.status_code, "guided_regex" in response.text) == (400, True)
    off = {
        name: values[0] for name, values in PEER_FIELDS.items() if values and name not in Constraints.__annotations__
    }
    assert warnings_of(server.post(path, **body(path), **off)) == []


@pytest.mark.parametrize(
    ("path", "fields", "warning"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["x"]}]}, ("omitted_content", "messages")),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": [], "cache_control": {"a": 1}}]}, None),
        (CHAT, {"messages": [{"role": "tool", "content": [{"type": "input_text", "text": "a"}]}]}, None),
        (CHAT, {"tools": [{"function": {"name": "a", "input_schema": {"a": 1}}}]}, ("omitted_content", "tools")),
        (
            MESSAGES,
            {"tools": [{"name": "a", "input_schema": {}, "input_examples": [{}]}]},
            ("omitted_content", "tools"),
        ),
        ("/api/chat", {"messages": [{"role": "user", "reasoning_content": "a"}]}, ("omitted_content", "messages")),
        (CHAT, {"verbosity": "low"}, ("ignored_field", "verbosity")),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, ("omitted_content", "tools")),
        (RESPONSES, {"input": [ENCRYPTED, *user("a")]}, ("omitted_content", "input")),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, ("ignored_field", "context_management")),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}, None),
        ("/api/chat", {"options": {"num_predict": 1, "num_ctx": 513}}, ("lowered_value", "options.num_ctx")),
        ("/api/chat", {"options": {"num_predict": 1, "num_ctx": 512}}, None),
    ],
)
def test_what_a_dialect_cannot_serve(server, path, fields, warning):
    assert warnings_of(server.post(path, **body(path) | fields)) == [warning] * bool(warning)


def result_with(path, part):
    if path == MESSAGES:
        return {"messages": user([{"type": "tool_result", "tool_use_id": "c", "content": [part]}])}
    if path == RESPONSES:
        return {"input": [{"type": "function_call_output", "call_id": "c", "output": [part]}]}
    return {"messages": [{"role": "tool", **({"content": [part]} if path == CHAT else part)}]}


@pytest.mark.parametrize(
    ("path", "part", "param"),
    [
        (MESSAGES, IMAGE, "messages[0].content[0].content[0]"),
        (MESSAGES, PDF, "messages[0].content[0].content[0]"),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "a"}}, "messages[0].content[0].content[0]"),
        (RESPONSES, {"type": "input_image", "file_id": "a"}, "input[0].output[0]"),
        (MESSAGES, {"type": "server_tool_use"}, "messages[0].content[0].content[0]"),
        (RESPONSES, {"type": "input_image", "image_url": data_url(PNG)}, "input[0].output[0]"),
        (RESPONSES, {"type": "input_image", "image_url": "file:///nothing.png"}, "input[0].output[0]"),
        (RESPONSES, {"type": "input_file", "file_data": "JVBERi0="}, "input[0].output[0]"),
        (CHAT, {"type": "image_url", "image_url": data_url(PNG)}, "messages[0].content[0]"),
        (CHAT, {"type": "file", "file": {}}, "messages[0].content[0]"),
        ("/api/chat", {"images": [encoded(PNG)]}, "messages[0].images[0]"),
    ],
)
def test_what_the_model_cannot_take_in_a_tools_result_warns(server, path, part, param):
    assert warnings_of(server.post(path, **body(path) | result_with(path, part))) == [("omitted_content", param)]


def test_the_model_gets_a_note_and_a_stored_response_goes_on(server):
    image = {"type": "image_url", "image_url": data_url(PNG)}
    prompt = server.post("/apply-template", **result_with(CHAT, image)).json()["prompt"]
    assert "left out: this model takes no images" in prompt
    first = server.post(RESPONSES, **body(RESPONSES) | result_with(RESPONSES, image | {"type": "input_image"})).json()
    assert warnings_of(server.post(RESPONSES, **body(RESPONSES), previous_response_id=first["id"])) == []


@pytest.mark.parametrize(("part", "words"), [(IMAGE, "Could not process image"), (PDF, "does not support PDF input")])
def test_a_users_own_image_or_pdf_is_refused_in_the_words_that_claude_code_knows(server, part, words):
    response = server.post(MESSAGES, messages=user([part]), max_tokens=1)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)


def test_response_fields_cannot_hide_a_warning(server):
    reply = server.post("/completion", **body("/completion"), response_fields=["content"], crest=1).json()
    assert (reply.keys(), len(reply["stoker"]["warnings"])) == ({"content", "stoker"}, 1)


def test_a_search_result_is_read(server):
    found = {"type": "search_result", "title": "Owls", "source": "book", "content": [{"type": "text", "text": "Hunt."}]}
    parts = found, {"type": "text", "text": "Owls\nbook\nHunt."}
    counts = [server.post(f"{MESSAGES}/count_tokens", **result_with(MESSAGES, part)).json() for part in parts]
    assert counts[0] == counts[1]


def test_a_document_of_plain_text_is_read(server):
    document = {"type": "document", "title": "Owls", "source": {"type": "text", "data": "They hunt."}}
    counts = [
        server.post(f"{MESSAGES}/count_tokens", messages=user(one)).json() for one in ([document], "Owls\nThey hunt.")
    ]
    assert counts[0] == counts[1]
