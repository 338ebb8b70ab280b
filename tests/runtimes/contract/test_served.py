"""Checks the server's shared features on each runtime other than native."""

import json
import string
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import TINY_CONFIG, write_gguf, write_tiny
from tests.extras import need
from tests.runtimes.contract.conftest import MODULES
from tests.runtimes.contract.onnx_exports import write_export
from tests.servers import CHAT, COMPLETIONS, serving, user

RUNTIMES = ["llamacpp", "onnx", "mlx"]
CONFIG = """
[models.llamacpp]
model = "tiny.gguf"
runtime = "llamacpp"

[models.onnx]
model = "export"
engines = 2

[models.mlx]
model = "tiny"
runtime = "mlx"
"""
PROMPT = list(range(3, 103))


def add_tokenizer(folder):
    letters = ["<unk>", "<s>", "</s>", *string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ"]
    merges = [[first, second] for first in "abcde" for second in string.ascii_lowercase]
    merges = merges[: TINY_CONFIG["vocab_size"] - len(letters)]
    vocabulary = {text: token for token, text in enumerate([*letters, *map("".join, merges)])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **flags} for token, text in enumerate(letters[:3])],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    template = "{% for message in messages %}{{ message.content }};{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


@pytest.fixture(scope="module", params=RUNTIMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    for runtime in RUNTIMES:
        need(MODULES[runtime].NEEDS, runtime)
    folder = tmp_path_factory.mktemp("served")
    write_gguf(add_tokenizer(write_tiny(folder / "tiny")), folder / "tiny.gguf", "F32")
    add_tokenizer(write_export("genai-fp32", folder / "export"))
    (folder / "stoker.toml").write_text(CONFIG)
    flags = "--config", folder / "stoker.toml", "--threads", 1
    with serving(folder, *RUNTIMES, *flags) as server:
        yield server


def complete(server, name, **fields):
    response = server.post(COMPLETIONS, **{"model": name, "prompt": PROMPT, "temperature": 0} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_the_model_lists_its_runtime_and_refuses_missing_capabilities(name, server):
    entry = server.post("/v1/models/load", model=name).json()
    assert (entry["runtime"], entry["max_model_len"]) == (name, 1024)
    assert not {"exact", "images"} & set(entry["capabilities"])
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    refusals = (
        server.post(CHAT, model=name, messages=user(image)),
        server.post("/v1/embeddings", model=name, input="a"),
    )
    for refusal, word in zip(refusals, ("image", "embed"), strict=True):
        assert refusal.status_code == 400
        assert word in refusal.json()["error"]["message"]


def test_requests_with_a_schema_run_together(name, server):
    schema = {"type": "object", "properties": {"a": {"enum": ["yes", "no"]}}, "required": ["a"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}

    def ask(seed):
        reply = server.post(CHAT, model=name, messages=user("Well?"), seed=seed, response_format=wanted).json()
        return json.loads(reply["choices"][0]["message"]["content"])["a"]

    with ThreadPoolExecutor() as pool:
        assert set(pool.map(ask, range(4))) <= {"yes", "no"}


def test_a_session_continues_from_the_disk_cache_after_its_model_was_unloaded(name, server):
    session = {"id": server.post("/v1/sessions").json()["id"]}
    first = complete(server, name, session=session, prompt=PROMPT[::-1], max_tokens=4, ignore_eos=True)
    assert server.post("/v1/models/unload", model=name).json()["status"] == "unloaded"
    usage = complete(server, name, session=session, prompt=[7], max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == first["usage"]["total_tokens"] + 1
    assert usage["prompt_tokens_details"]["cached_tokens"] == 96


def test_a_stream_survives_an_engine_crash(name, server):
    server.post("/v1/models/unload", model=name)
    others = set(server.engines)
    request = {"model": name, "prompt": PROMPT, "max_tokens": 900, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", COMPLETIONS, json=request | {"stream_options": {"include_usage": True}}) as reply:
        lines = reply.iter_lines()
        next(lines)
        for engine in set(server.engines) - others:
            engine.kill()
        *_, last, done = filter(None, lines)
    assert (json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"], done) == (900, "data: [DONE]")
    assert complete(server, name, max_tokens=1)["usage"]["completion_tokens"] == 1
    assert f"The engine of {name} " in server.log
    assert all(engine.is_running() for engine in others)
