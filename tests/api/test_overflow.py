"""A server with `--overflow drop-oldest` and default template variables."""

import pytest

from tests.api.test_warnings import RESPONSES, warnings_of
from tests.servers import CHAT, MESSAGES, serving, user, write_long_model

TEMPLATE = (
    "{{ greeting }}{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}"
    "<think>{{ '</think>' if enable_thinking is false }}"
)
LONG = [{"role": role, "content": f"{number} " * 20} for number in range(30) for role in ("user", "assistant")]
LONG += user("And now?")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflow")
    (folder / "chat.jinja").write_text(TEMPLATE)
    flags = "--overflow", "drop-oldest", "--chat-template", folder / "chat.jinja", "--context", 1024
    variables = {"STOKER_CHAT_TEMPLATE_KWARGS": '{"greeting": "Hoot "}'}
    with serving(folder, write_long_model(folder / "tiny"), *flags, environment=variables) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "fields", "refusing", "param"),
    [
        (CHAT, {"messages": LONG, "max_tokens": 1}, {"truncation": "disabled"}, "messages"),
        (MESSAGES, {"messages": LONG, "max_tokens": 1}, {"truncation": "disabled"}, "messages"),
        (RESPONSES, {"input": LONG, "max_output_tokens": 1}, {"truncation": "disabled"}, "input"),
        (RESPONSES, {"input": LONG, "max_output_tokens": 1, "store": False}, {"truncation": "disabled"}, "input"),
        ("/api/chat", {"messages": LONG, "options": {"num_predict": 1}}, {"truncate": False}, "messages"),
    ],
)
def test_every_dialect_drops_old_turns_unless_it_is_told_not_to(server, path, fields, refusing, param):
    assert warnings_of(server.post(path, **fields)) == [("truncated_input", param)]
    assert server.post(path, **fields, **refusing).status_code == 400


def test_a_session_outgrows_the_context_and_stays_cached_between_cuts(server):
    session, misses = server.post("/v1/sessions").json()["id"], 0
    for number in range(24):
        fields = {"session": {"id": session}, "max_tokens": 2, "regex": "ab", "thinking": False}
        usage = server.post(CHAT, messages=user(f"{number:2} " * 30), **fields).json()["usage"]
        misses += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] > 200
    assert 1 <= misses <= 5
    assert len(server.http.get(f"/v1/sessions/{session}").json()["turns"]) == 24


@pytest.mark.parametrize("raw", [False, True])
def test_ollama_cuts_the_start_of_a_prompt_only_if_it_is_asked_to(server, raw):
    fields = {"prompt": "a" * 2000, "raw": raw, "stream": False, "options": {"num_predict": 4, "temperature": 0}}
    assert server.post("/api/generate", **fields).status_code == 400
    response = server.post("/api/generate", **fields, truncate=True)
    assert (warnings_of(response), response.json()["prompt_eval_count"]) == ([("truncated_input", "prompt")], 1020)


def test_ollama_drops_a_context_that_does_not_fit(server):
    fields = {"prompt": "a", "context": [100] * 1024, "options": {"num_predict": 1}}
    assert warnings_of(server.post("/api/generate", **fields)) == [("truncated_input", "context")]
    assert server.post("/api/generate", **fields, truncate=False).status_code == 400


def test_a_requests_template_variables_override_the_servers(server):
    for variables, start in ((None, "Hoot user"), ({"greeting": ""}, "user")):
        rendered = server.post("/apply-template", messages=user("Hi"), chat_template_kwargs=variables)
        assert rendered.json()["prompt"].startswith(start)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({}, "text"),
        ({"output_config": {"effort": "high"}}, "text"),
        ({"thinking": {"type": "adaptive"}}, "thinking"),
        ({"thinking": {"type": "enabled", "budget_tokens": 100}}, "thinking"),
    ],
)
def test_anthropic_thinks_only_when_it_is_asked_to(server, fields, kind):
    reply = server.post(MESSAGES, messages=user("Hi"), max_tokens=8, seed=1, **fields).json()
    assert reply["content"][0]["type"] == kind
