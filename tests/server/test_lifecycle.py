"""Start-up, shutdown, disconnects and failures, each with its own server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import CHAT, COMPLETIONS, MESSAGES, read_until, serving, user, wait_until

# Left running, this would take hours, and hold up whatever waits behind it.
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "n": 200}


@pytest.fixture(scope="module")
def serial_server(small_model_path, tmp_path_factory):
    """It runs one request at a time."""
    flags = ("--max-running", 1, "--max-queue", 1000)
    with serving(tmp_path_factory.mktemp("server"), small_model_path, *flags, key="secret") as server:
        yield server


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_disconnect_cancels_the_request(serial_server, stage, stream):
    server = serial_server
    with server.open(prompt="First", stream=True, **ENDLESS) as first:
        read_until(first, b"data: ")
        prompt = [[token] * 7000 for token in range(20, 25)] if stage == "prefill" else "Second"
        with server.open(prompt=prompt, stream=stream, **ENDLESS | {"n": 20}) as second:
            if stage != "queued":
                first.close()
            if stream:
                read_until(second, b"data: " if stage == "decode" else b"200 OK")
            else:  # there is nothing to read; once a later request is accepted, this one has had its chance
                with server.open(prompt="Third", stream=True) as third:
                    read_until(third, b"200 OK")
    assert server.post(COMPLETIONS, prompt="Last", max_tokens=1).status_code == 200
    wait_until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)
    assert server.metric("kv_active_pages") == 0


def test_a_stop_string_ends_the_engines_work(serial_server, tokenizer):
    bias = {str(tokenizer.encode("x")[0]): 100}
    response = serial_server.post(COMPLETIONS, prompt="a", stop="xx", logit_bias=bias, **ENDLESS | {"n": 8})
    assert response.json()["usage"]["completion_tokens"] == 16


@pytest.mark.slow
def test_conversations_that_share_a_prefix_in_a_small_cache_do_not_mix(small_model_path, tmp_path):
    prompts = [f"{'Keep the code word safe. ' * 6}The word is W{number}X. Again, the word is" for number in range(16)]
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 0}
    with serving(tmp_path, small_model_path, "--context", 128, "--kv-memory", "8M") as server:

        def run(prompt):
            with server.open(prompt=prompt, stream=True, max_tokens=64) as cancelled:
                read_until(cancelled, b"data: ")
            return server.complete(prompt, **options).choices[0].logprobs.token_logprobs

        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(run, prompts))
        alone = [server.complete(prompt, extra_body={"cache_salt": prompt}, **options) for prompt in prompts]
    assert {reply.usage.prompt_tokens_details.cached_tokens for reply in alone} == {0}
    assert together == [reply.choices[0].logprobs.token_logprobs for reply in alone]


def test_health_and_the_model_list(server, small_model_path):
    assert server.http.get("/health").json() == {"status": "ok"}
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == (small_model_path.name, 512)
    assert server.client.models.retrieve(model.id) == model


@pytest.mark.slow
def test_two_models_with_a_template_that_breaks_the_sandbox_rules(small_model_path, tmp_path):
    (template := tmp_path / "escape.jinja").write_text("{{ messages.__class__.__name__ }}")
    (twin := tmp_path / "twin").symlink_to(small_model_path)
    with serving(tmp_path, small_model_path, twin, "--chat-template", template, "--context", 64) as server:
        assert server.post(COMPLETIONS, model="twin", prompt="a", max_tokens=1).json()["model"] == "twin"
        assert server.post(COMPLETIONS, model="other", prompt="a").status_code == 404
        for stream in (False, True):
            response = server.post(CHAT, model="twin", messages=user("Hi"), stream=stream)
            assert (response.status_code, response.json()["error"]["code"]) == (400, "template_error")
        renderers = (MESSAGES, f"{MESSAGES}/count_tokens", "/api/chat", "/apply-template")
        for path, fields in (
            {"/api/generate": {"prompt": "Hi"}} | {p: {"messages": user("Hi")} for p in renderers}
        ).items():
            response = server.post(path, model="twin", **fields)
            assert (response.status_code, "cannot render" in response.text) == (400, True)
        assert server.ollama.generate("twin:latest").model == "twin"
        assert server.post(MESSAGES, model="other", messages=user("Hi")).json()["error"]["type"] == "not_found_error"
        assert server.http.get("/props?model=twin").json()["chat_template"] == template.read_text()
        server.ollama.generate(small_model_path.name)
        engines = server.engines
    assert server.process.returncode == 0
    assert [engine.is_running() for engine in engines] == [False, False]
