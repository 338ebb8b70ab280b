import json
import logging
import random

import numpy as np
import pytest

from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from tests.checkpoints import write_gguf, write_tiny
from tests.runtimes.forward import forward, load


@pytest.fixture
def packs(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    return lambda: list(tmp_path.glob("home/cache/weights/*.pack"))


def refusal(path, **options):
    with pytest.raises(ModelError) as caught:
        load(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_weights_are_packed_once_and_again_when_their_source_changes(tmp_path, packs):
    logits = forward(load(write_tiny(tmp_path)), [1, 2])
    (first,) = packs()
    written = first.stat().st_mtime_ns
    load(tmp_path)
    assert first.stat().st_mtime_ns == written

    write_tiny(tmp_path, edit=lambda tensors: tensors["lm_head.weight"].__imul__(2))
    np.testing.assert_allclose(forward(load(tmp_path), [1, 2]), 2 * logits, rtol=1e-5)
    assert len(packs()) == 1
    load(tmp_path, weights="q4")
    assert len(packs()) == 2


def test_a_truncated_cache_file_is_rebuilt(tmp_path, packs):
    logits = forward(load(write_tiny(tmp_path)), [1, 2])
    packs()[0].write_bytes(b"cut")
    np.testing.assert_array_equal(forward(load(tmp_path), [1, 2]), logits)


def test_an_unwritable_home_only_disables_the_weight_cache(tmp_path, monkeypatch, caplog):
    logits = forward(load(write_tiny(tmp_path)), [1, 2])
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "config.json"))
    np.testing.assert_array_equal(forward(load(tmp_path), [1, 2]), logits)
    assert "cannot be cached" in caplog.text


def test_the_context_is_lowered_to_kv_memory_unless_it_was_asked_for(tmp_path, caplog):
    kv_memory = load(write_tiny(tmp_path)).cost(96)
    with caplog.at_level(logging.WARNING):
        assert load(tmp_path, kv_memory=kv_memory).capabilities.context == 96
    assert "lowered from 1024" in caplog.text
    assert "raise kv_memory or lower context" in refusal(tmp_path, kv_memory=kv_memory, context=97)
    assert "1024 tokens" in refusal(tmp_path, context=1025)
    assert "kv_memory" in refusal(tmp_path, kv_memory=2**60)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"head_dim": 100}, "head_dim"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"num_hidden_layers": 1}, "model.layers.1."),
        ({"intermediate_size": 128}, "gate_proj"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tmp_path, changes, named):
    edit_config(write_tiny(tmp_path), **changes)
    message = refusal(tmp_path)
    assert named in message
    assert str(tmp_path) in message


def test_an_unsupported_tensor_type_is_refused_by_name(tmp_path):
    file = write_gguf(write_tiny(tmp_path, hidden_size=256, intermediate_size=256), tmp_path / "tiny.gguf", "TQ2_0")
    assert f"{file}: tensor token_embd.weight has the unsupported type TQ2_0" in refusal(file)


def test_options_that_cannot_apply_are_refused(tmp_path, monkeypatch):
    assert "weights" in refusal(write_gguf(write_tiny(tmp_path), tmp_path / "tiny.gguf"), weights="q4")
    monkeypatch.setenv("STOKER_ISA", "mmx")
    assert "STOKER_ISA" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00002.safetensors", "tiny.gguf"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    write_gguf(write_tiny(tmp_path, shards=2), tmp_path / "tiny.gguf")
    file = tmp_path / name
    path, data = file if name == "tiny.gguf" else tmp_path, file.read_bytes()
    for length in [0, 3, 7, 20, 100, len(data) // 30, len(data) // 2, len(data) - 33]:
        file.write_bytes(data[:length])
        assert str(file) in refusal(path)
    file.unlink()
    assert refusal(path) == f"{file} is missing"


@pytest.mark.parametrize("name", ["model.safetensors", pytest.param("tiny.gguf", marks=pytest.mark.slow)])
def test_a_damaged_header_is_refused_or_harmless(tmp_path, name):
    write_gguf(write_tiny(tmp_path), tmp_path / "tiny.gguf")
    file = tmp_path / name
    path, data = file if name == "tiny.gguf" else tmp_path, file.read_bytes()
    header = min(tensor.offset for tensor in open_checkpoint(path).tensors.values())
    rng, refused = random.Random(0), 0
    for _ in range(250):
        damaged = bytearray(data)
        damaged[rng.randrange(header)] = rng.choice([0, 1, 9, 0x39, 0xFF])
        file.write_bytes(damaged)
        try:
            forward(load(path, threads=1, kv_memory=2**16), [1, 2])
        except ModelError:
            refused += 1
    assert refused > 100


def test_end_tokens_and_sampling_defaults_come_from_every_config(tmp_path):
    write_tiny(tmp_path)
    generation = {"eos_token_id": [5, 6], "temperature": 0.6, "top_p": 0.9, "top_k": None}
    tokenizer = {"eos_token": "<end>", "added_tokens_decoder": {"8": {"content": "<end>"}, "9": {"content": "<x>"}}}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation), encoding="utf-8-sig")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer), encoding="utf-16")
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.end_tokens == {2, 5, 6, 8}
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_p": 0.9}


def test_a_model_sets_only_some_sampling_fields_within_a_requests_ranges(tmp_path):
    file = write_tiny(tmp_path) / "generation_config.json"
    file.write_text(json.dumps({"top_p": 0, "presence_penalty": 1}))
    assert open_checkpoint(tmp_path).sampling_defaults == {"top_p": 0}
    for name, value in {"temperature": 1e7, "top_k": 0.5, "top_p": 1.5, "min_p": -1, "repetition_penalty": 0}.items():
        file.write_text(json.dumps({name: value}))
        assert name in refusal(tmp_path)


def test_the_pack_of_a_deleted_model_is_removed_when_another_is_made(tmp_path, packs):
    for name in "abc":
        load(write_tiny(tmp_path / name))
        (tmp_path / "a" / "model.safetensors").unlink(missing_ok=True)
    assert len(packs()) == 2


def test_an_orphaned_pack_of_an_older_release_is_removed(tmp_path, packs):
    load(write_tiny(tmp_path / "a"))
    (note,) = packs()[0].parent.glob("*.source")
    note.replace(note.with_suffix(".lock"))
    (tmp_path / "a" / "model.safetensors").unlink()
    load(write_tiny(tmp_path / "b"))
    assert len(packs()) == 1


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_an_end_token_that_only_the_tokenizer_names_is_found(tmp_path, file):
    (write_tiny(tmp_path) / file).write_text('{"eos_token": "<end>"}')
    (tmp_path / "tokenizer.json").write_text('{"added_tokens": [{"id": 9, "content": "<end>"}]}')
    assert open_checkpoint(tmp_path).end_tokens == {2, 9}
