import pytest

from tests.servers import CHAT, COMPLETIONS, user

BASE = {CHAT: {"messages": user("Hi"), "max_tokens": 1}, COMPLETIONS: {"prompt": "Hi", "max_tokens": 1}}

ON_BOTH_ROUTES = [
    ("logit_bias", {"900000": 1}),
    ("logit_bias", {"owl": 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"1": float("inf")}),
    ("stop_token_ids", [900000]),
    ("stop_token_ids", [10**30]),
    ("stop", [1]),
    ("temperature", float("nan")),
    ("temperature", -1),
    ("temperature", 10**400),
    ("temperature", "hot"),
    ("top_p", 1.5),
    ("top_k", -2),
    ("repetition_penalty", 0),
    ("max_tokens", -2),
    ("max_tokens", True),
    ("max_completion_tokens", 1.5),
    ("min_tokens", 2),
    ("n", 0),
    ("n", 10**30),
    ("seed", "x"),
    ("logprobs", 21),
    ("top_logprobs", 2),
    ("model", 7),
    ("stream_options", {"include_usage": "yes"}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": "#/$defs/none"}}}),
    ("guided_json", "{"),
    ("guided_regex", "(ab"),
    ("guided_choice", []),
    ("grammar", "root ::= missing"),
    ("structured_outputs", "json"),
    ("tools", "add"),
    ("tool_choice", "required"),
    ("suffix", 7),
    ("fim_mode", "owl"),
    ("session", {"id": 7}),
    ("thinking_budget", -2),
    ("best_of", 3),
    ("max_completion_tokens", 2),
    ("repeat_penalty", 0),
    ("mirostat", 2),
]
CASES = [(path, {name: value}, name) for path in BASE for name, value in ON_BOTH_ROUTES] + [
    *((COMPLETIONS, {"prompt": value}, "prompt") for value in (None, "", [], [[]], [1, "a"], [-1], [10**30])),
    *((CHAT, {"messages": value}, "messages") for value in (None, [], "Hi", ["Hi"])),
    (CHAT, {"messages": [{"role": "owl", "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": user(None)}, "messages[0].content"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages[0].content[0]"),
    (CHAT, {"messages": user([{"type": "input_audio", "input_audio": {}}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
    (CHAT, {"regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    (CHAT, {"structured_outputs": {"regex": "(ab"}}, "structured_outputs.regex"),
    (CHAT, {"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    (CHAT, {"reasoning": {"effort": "vast"}}, "reasoning.effort"),
    (CHAT, {"thinking": {"type": "enabled"}, "enable_thinking": False}, "enable_thinking"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
    (COMPLETIONS, {"suffix": "end", "echo": True}, "echo"),
    (COMPLETIONS, {"echo": True, "logprobs": 0, "logprob_start_len": 400}, "logprob_start_len"),
    (COMPLETIONS, {"suffix": "end", "prompt": ["a", "b"]}, "prompt"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert (error.keys(), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
    return error


@pytest.mark.parametrize(("path", "fields", "param"), CASES, ids=[case[2] for case in CASES])
def test_a_bad_field_is_named_before_any_stream_starts(server, path, fields, param):
    error = refusal(server.post(path, **BASE[path] | fields, stream=True))
    assert error["param"] == param
    assert param.partition("[")[0] in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert refusal(server.http.post(CHAT, content=body))["code"] == "invalid_json"


def test_other_mistakes_have_the_same_error_shape(server):
    assert "/v1/owls" in refusal(server.http.get("/v1/owls"), 404)["message"]
    assert "GET" in refusal(server.http.get(CHAT), 405)["message"]
    assert refusal(server.http.post(CHAT, content=b" " * (33 << 20)), 413)["code"] == "request_too_large"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [600, 1_000_000])
def test_an_over_long_prompt_is_refused_with_the_wording_that_clients_match(server, stream, words):
    for path, fields in ((CHAT, {"messages": user(" a" * words)}), (COMPLETIONS, {"prompt": " a" * words})):
        error = refusal(server.post(path, stream=stream, **fields))
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 512 tokens")


def test_max_tokens_is_lowered_to_fit_the_context(server):
    reply = server.complete([9] * 509, max_tokens=10**30, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")
    assert server.complete([9] * 512, max_tokens=0).usage.total_tokens == 512
    assert refusal(server.post(COMPLETIONS, prompt=[9] * 512))["code"] == "context_length_exceeded"


def test_bad_and_extreme_requests_leave_a_neighbouring_stream_alone(server):
    options = {"max_tokens": 48, "temperature": 0, "extra_body": {"ignore_eos": True}}
    expected = server.complete("Owls", **options).choices[0].text
    neighbour = server.complete("Owls", stream=True, **options)
    for name, value in ON_BOTH_ROUTES[:6]:
        refusal(server.post(CHAT, **BASE[CHAT], **{name: value}))
    for fields in ({"top_k": 10**9}, {"top_k": 10**30}, {"temperature": 1e-30}, {"top_p": 0}, {"seed": -(10**30)}):
        assert server.post(CHAT, **BASE[CHAT], **fields).status_code == 200
    assert "".join(chunk.choices[0].text for chunk in neighbour) == expected
