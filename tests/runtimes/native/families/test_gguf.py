import re

import numpy as np
import pytest

from benchmarks.peers import LlamaCpp
from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from stoker.models.runtime_choice import native_obstacle
from stoker.runtimes.native.dry_run import graph_refusal
from tests.extras import need
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write
from tests.runtimes.native.families.tiny import (
    FAMILIES,
    FULL,
    SLIDING,
    VOCAB,
    seeded_tensors,
    text_config,
    write_family,
)

TOKENS = np.random.RandomState(5).randint(0, VOCAB, 150).tolist()  # longer than the windows and Phi's short context
CONVERTIBLE = [name for name in FAMILIES if name != "mistral_window"]  # the converter drops Mistral's window
# llama.cpp assumes that the last layers with keys of their own are a sliding and then a full one.
SHARED = {"layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, FULL]}
# llama.cpp looks GELU up in a 16-bit table, which is enough to turn a near tie between two experts the other way.
ALL_EXPERTS = {"top_k_experts": 8}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}


def converted(name, *, merged=True, **changes):
    config = text_config(name, **changes)
    metadata, tensors = convert(config, seeded_tensors(config), merged=merged)
    return metadata | plain_vocabulary(VOCAB), tensors


def logits(path, tokens=TOKENS, **options):
    return forward(load(path, context=len(tokens), threads=1, **options), tokens)


def distance(ours, theirs):
    """Returns the error at the worst position, relative to the logits' standard deviation."""
    return np.abs(ours - theirs).mean(axis=1).max() / theirs.std()


def erase_weights(path):
    for tensor in open_checkpoint(path).tensors.values():
        if not tensor.name.startswith("rope_"):
            with tensor.file.open("r+b") as stream:
                stream.seek(tensor.offset)
                stream.write(bytes(tensor.size))


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_a_gguf_file_gives_the_logits_of_its_source(tmp_path, name):
    file = write(tmp_path / "tiny.gguf", *converted(name))
    folder = write_family(name, tmp_path)
    assert distance(logits(file), logits(folder, weights="bf16")) < 0.001
    for path in (file, folder):  # Before a download, a model must be accepted from its headers alone.
        erase_weights(path)
        assert (native_obstacle(open_checkpoint(path)), graph_refusal(path)) == ("", "")


@pytest.mark.parametrize(
    ("name", "changes"),
    [*({name: {} for name in CONVERTIBLE} | {"gemma4": SHARED, "gemma4_moe": ALL_EXPERTS}).items(), ("qwen3", YARN)],
)
def test_llama_cpp_agrees(tmp_path, name, changes):
    need("llama_cpp", "llamacpp")
    file = write(tmp_path / "tiny.gguf", *converted(name, **changes))
    peer = LlamaCpp(file, threads=1, flash_attention=False)
    assert distance(logits(file), next(peer.logits(TOKENS, len(TOKENS)))) < 0.005


@pytest.mark.parametrize("name", ["phi3", "qwen3_moe", "gemma4_moe", "qwen3_5"])
def test_quantized_tensors_that_hold_several_matrices(tmp_path, name):
    exact, quantized = (write(tmp_path / f"{kind}.gguf", *converted(name), kind) for kind in ("F32", "Q8_0"))
    expected = logits(exact)
    errors = np.abs(logits(quantized) - expected).mean(axis=1) / expected.std()
    assert 0 < np.median(errors) < 0.08  # rounding sends a few tokens to other experts


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_nextn_tensors_give_the_logits_of_the_source_mtp_head(tmp_path, name):
    def draft_logits(path, **options):
        runtime = load(path, speculate="mtp", context=64, threads=1, **options)
        forward(runtime, TOKENS[:20], state := runtime.new_state())
        return np.array([runtime.predict([state], [token], ahead)[0].copy() for ahead, token in enumerate(TOKENS[:4])])

    file = write(tmp_path / "tiny.gguf", *converted(name))
    assert distance(draft_logits(file), draft_logits(write_family(name, tmp_path), weights="bf16")) < 0.001


def test_a_delta_net_from_an_older_converter(tmp_path):
    metadata, tensors = converted("qwen3_5", merged=False)
    del metadata["qwen35.attention.recurrent_layers"]
    old, new = write(tmp_path / "old.gguf", metadata, tensors), write(tmp_path / "new.gguf", *converted("qwen3_5"))
    np.testing.assert_array_equal(logits(old), logits(new))


@pytest.mark.parametrize(
    ("name", "key"), [("smollm3", "smollm3.attention.rope_pattern"), ("gemma3", "gemma3.rope.freq_base_swa")]
)
def test_keys_that_older_files_omit_take_llama_cpps_defaults(tmp_path, name, key):
    metadata, tensors = converted(name)
    stated = open_checkpoint(write(tmp_path / "new.gguf", metadata, tensors)).config
    del metadata[key]
    assert open_checkpoint(write(tmp_path / "old.gguf", metadata, tensors)).config == stated


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3_moe", {"qwen3moe.expert_shared_feed_forward_length": 0}),  # as Qwen3-Coder has it
        ("gemma3", {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}),
    ],
)
def test_metadata_that_changes_nothing_is_accepted(tmp_path, name, keys):
    metadata, tensors = converted(name)
    plain, more = write(tmp_path / "a.gguf", metadata, tensors), write(tmp_path / "b.gguf", metadata | keys, tensors)
    np.testing.assert_array_equal(logits(more), logits(plain))


def test_phi_uses_its_short_factors_in_a_short_context(tmp_path):
    ours = logits(write(tmp_path / "tiny.gguf", *converted("phi3")), TOKENS[:100])
    assert distance(ours, logits(write_family("phi3", tmp_path), TOKENS[:100], weights="bf16")) < 0.001


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "qwen3.attention.causal", False),
        ("qwen3", "qwen3.attention.value_length", 64),
        ("qwen3", "qwen3.rope.scaling.attn_factor", 1.5),
        ("qwen3", "qwen3.block_count", "two"),
        ("qwen3", "prism.hadamard.version", 1),
        ("qwen2", "qwen2.logit_scale", 0.5),
        ("mistral", "llama.expert_used_count", 2),
        ("qwen3_moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3_moe", "qwen3moe.expert_shared_feed_forward_length", 32),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("gemma4", "gemma4.feed_forward_length", [96, 64, 96, 96, 192, 192]),
        ("gemma4", "gemma4.rope.dimension_count_swa", 16),
    ],
)
def test_metadata_that_would_change_the_logits_is_refused_by_name(tmp_path, name, key, value):
    metadata, tensors = converted(name)
    with pytest.raises(ModelError, match=re.escape(key.partition(".")[2])):
        load(write(tmp_path / "tiny.gguf", metadata | {key: value}, tensors))


def test_an_unknown_architecture_or_tensor_is_refused_by_name(tmp_path):
    metadata, tensors = converted("qwen3")
    with pytest.raises(ModelError, match="'qwen2vl' is not supported"):
        load(write(tmp_path / "a.gguf", metadata | {"general.architecture": "qwen2vl"}, tensors))
    with pytest.raises(ModelError, match=r"blk\.1\.attn_sinks\.weight"):
        load(write(tmp_path / "b.gguf", metadata, tensors | {"blk.1.attn_sinks.weight": np.ones(4, np.float32)}))


@pytest.mark.parametrize(
    ("texts", "ends"),
    [
        (["<|end|>", "<|user|>"], {0}),
        (["<|end|>", "<|return|>"], {1}),
        (["<eos>", "<|turn>", "<turn|>", "<|tool_response>", "</s>"], {0, 2, 3}),
    ],
)
def test_end_of_turn_tokens_are_recognized_by_their_text(tmp_path, texts, ends):
    metadata, tensors = converted("qwen3")
    metadata["tokenizer.ggml.tokens"][: len(texts)] = texts
    assert open_checkpoint(write(tmp_path / "tiny.gguf", metadata, tensors)).end_tokens == {*ends, VOCAB - 1}


def test_the_first_files_of_mixtral_have_a_tensor_for_each_expert(tmp_path):
    metadata, tensors = converted("mixtral")
    expected = logits(write(tmp_path / "stacked.gguf", metadata, tensors))
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): values for index, values in enumerate(tensors.pop(name))}
    np.testing.assert_array_equal(logits(write(tmp_path / "apart.gguf", metadata, tensors)), expected)
