"""Adapters in the library: their bits hold in any batch, cache and engine."""

import json
import shutil

import pytest

import stoker
from stoker.models.hub.repository import repository_folder
from tests.adapters import write_seeded
from tests.servers import engine_processes, wait_until

PROMPT = [3 + index % 50 for index in range(100)]
SAMPLING = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "logprobs": True}
NAMES = [None, "red", "blue"]


def bits(reply):
    return [(entry.token_id, entry.logprob) for entry in reply.choices[0].logprobs], reply.system_fingerprint


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: write_seeded(folder / name, tiny, seed, base_model_name_or_path=str(tiny))
        for seed, name in enumerate(NAMES[1:])
    }


@pytest.fixture(scope="module")
def model(tiny, adapters, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "chat.jinja").write_text("{{ messages[-1].content }}:")
    lora = [f"{name}={path}" for name, path in adapters.items()]
    with stoker.load(tiny, lora=lora, threads=1, speculate="off", chat_template=template) as model:
        yield model


@pytest.fixture(scope="module")
def expected(model):
    """Each reply is computed alone and cold."""
    replies = {name: model.complete(PROMPT, adapter=name, **SAMPLING).result() for name in NAMES}
    assert [reply.usage.cached_tokens for reply in replies.values()] == [0, 0, 0]
    return {name: bits(reply) for name, reply in replies.items()}


def test_each_adapter_has_its_own_reply_fingerprint_and_prefixes(model, expected):
    assert len({tuple(tokens) for tokens, _ in expected.values()}) == len({one for _, one in expected.values()}) == 3
    running = {name: model.complete(PROMPT, adapter=name, **SAMPLING) for name in NAMES}
    for name, completion in running.items():
        reply = completion.result()
        assert (bits(reply), reply.usage.cached_tokens, reply.model) == (expected[name], 96, name or model.name)


def test_the_disk_cache_knows_an_adapter_by_its_content(tiny, adapters, home, tmp_path):
    with stoker.load(tiny, lora=adapters, threads=1) as first:
        cold = first.complete(PROMPT, adapter="red", **SAMPLING).result()
    renamed = {"red": adapters["blue"], "copy": shutil.copytree(adapters["red"], tmp_path / "copy")}
    with stoker.load(tiny, lora=renamed, threads=1) as second:
        other, warm = (second.complete(PROMPT, adapter=name, **SAMPLING).result() for name in renamed)
    assert (other.usage.cached_tokens, warm.usage.cached_tokens, bits(warm)) == (0, 96, bits(cold))


def test_a_cache_salt_cannot_reach_an_adapters_prefixes(model):
    with pytest.raises(stoker.RequestError, match="cache_salt"):
        model.complete(PROMPT, cache_salt="\0adapter:0:", max_tokens=1).result()


def test_bits_hold_under_speculation_preemption_and_several_engines(tiny, adapters, model):
    long = SAMPLING | {"max_tokens": 150, "temperature": 0}
    alone = {name: bits(model.complete(PROMPT, adapter=name, **long).result()) for name in NAMES}
    options = {"speculate": "lookup", "context": 256, "kv_memory": "128K", "engines": 2, "disk_cache": 0}
    with stoker.load(tiny, lora=adapters, threads=2, **options) as crowded:
        running = [(name, crowded.complete(PROMPT, adapter=name, **long)) for name in NAMES * 8]
        assert all(bits(completion.result()) == alone[name] for name, completion in running)
        state = crowded._pipeline.engine.state()
        assert state.preemptions
        assert state.drafted_tokens


def test_a_reply_resumes_with_its_adapter_after_a_crash(model):
    long = SAMPLING | {"max_tokens": 3000}
    whole = bits(model.complete(PROMPT, adapter="red", **long).result())
    completion = model.complete(PROMPT, adapter="red", **long)
    frames = completion.frames()
    next(frame for frame in frames if frame.usage.completion_tokens)
    engine = model._pipeline.engine
    next(process for process in engine_processes() if process.pid in engine.pids).kill()
    assert bits(completion.result()) == whole
    assert wait_until(lambda: engine.restarts == 1)


def test_every_kind_of_request_takes_an_adapter(model):
    def texts(call):
        return len({call(adapter=name, max_tokens=8, temperature=0, ignore_eos=True) for name in NAMES})

    assert texts(lambda **keywords: model.chat("Hello", **keywords).result().text) == 3
    assert texts(lambda **keywords: next(model.map(["Hello"], **keywords)).text) == 3
    assert texts(lambda **keywords: model.infill("a", "b", **keywords).result().text) == 3
    assert len({model.score("Hello", ["a"], adapter=name)[0].logprob for name in NAMES}) == 3
    assert len({model.classify("Hello", ["a", "b"], adapter=name)["a"] for name in NAMES}) == 3
    with pytest.raises(stoker.RequestError, match="adapter must be one of red, blue"):
        model.chat("Hello", adapter="green")


def test_a_session_resumes_with_its_adapter_and_erases_its_blocks(model):
    prompt = PROMPT[::-1]
    session = model.session()
    first = session.complete(prompt, adapter="blue", **SAMPLING | {"max_tokens": 5}).result()
    rest = session.resume(max_tokens=7).result()
    session.delete()
    whole = model.complete(prompt, adapter="blue", **SAMPLING).result()
    assert first.choices[0].token_ids + rest.choices[0].token_ids == whole.choices[0].token_ids
    assert whole.usage.cached_tokens == 0


def test_an_adapters_id_finds_its_base_and_brings_its_template(adapters, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    snapshot = shutil.copytree(adapters["red"], repository_folder("org/red") / "snapshots" / "abc")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text("abc")
    (snapshot / "chat_template.jinja").write_text("Tuned {{ messages[0].content }}")
    with stoker.load("org/red", threads=1) as tuned:
        assert (tuned.name, tuned.render("hi")) == ("org/red", "Tuned hi")
        assert bits(tuned.complete(PROMPT, **SAMPLING).result()) == expected["red"]


def test_a_bad_adapter_fails_the_load(tiny, adapters, tmp_path):
    lost = shutil.copytree(adapters["red"], tmp_path / "lost")
    config = json.loads((lost / "adapter_config.json").read_text())
    (lost / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "/no/such/model"}))
    with pytest.raises(stoker.ModelError, match=r"its base model cannot be used .*--lora NAME="):
        stoker.load(lost)
    (lost / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(stoker.ModelError, match=r"the adapter lost cannot be loaded: .*DoRA"):
        stoker.load(tiny, lora={"lost": lost})
    with pytest.raises(stoker.ModelError, match="the lora option is for the native runtime"):
        stoker.load(tiny, lora=adapters, runtime="mlx")


@pytest.mark.parametrize(
    ("lora", "message"),
    [("a=b", "list of NAME=PATH"), (["folder"], "as NAME=PATH"), (["a=b", "a=c"], "two adapters"), (["a b=c"], "name")],
)
def test_the_option_is_checked(tiny, lora, message):
    with pytest.raises(stoker.RequestError, match=message):
        stoker.load(tiny, lora=lora)


def test_an_adapters_own_eos_token_ends_its_replies(tiny, adapters, model, tmp_path):
    sampling = {"max_tokens": 40, "seed": 1}
    ids = model.complete(PROMPT, adapter="red", **sampling).result().choices[0].token_ids
    end = next(token for token in ids[3:] if model.tokenize(model.detokenize([token])) == [token])
    folder = shutil.copytree(adapters["red"], tmp_path / "tuned")
    templates = [{"name": "default", "template": "Plain{{ eos_token }}"}, {"name": "tool_use", "template": "Tools"}]
    saved = {"eos_token": model.detokenize([end]), "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(saved))
    with stoker.load(folder, lora={"same": folder, "red": adapters["red"]}, threads=1) as tuned:
        assert tuned.render("hi") == f"Plain{saved['eos_token']}"

        def generated(**keywords):
            return tuned.complete(PROMPT, **sampling, **keywords).result().choices[0].token_ids

        assert generated() == generated(adapter="same") == ids[: ids.index(end) + 1] != ids
        assert generated(adapter="red") == generated(ignore_eos=True)[: len(ids)] == ids
