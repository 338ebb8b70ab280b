"""The native runtime against fp32 transformers."""

import numpy as np
import pytest

from stoker._kernels import supported_isas
from stoker.models.families.rope import Rope
from tests.checkpoints import write_gguf, write_tiny
from tests.oracle import EXPECTED, TINY_POSITIONS, TINY_TOKENS, TINY_VARIANTS
from tests.runtimes.forward import forward, load

expected = dict(np.load(EXPECTED))
# With exact weights, only the 16-bit keys and values differ from the reference.
EXACT_WEIGHTS = 0.005


def error(path, variant, **options):
    logits = forward(load(path, context=len(TINY_TOKENS), **options), TINY_TOKENS)
    return np.abs(logits[TINY_POSITIONS] - expected[variant]).mean()


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("variant", TINY_VARIANTS)
def test_safetensors_variants(tmp_path, monkeypatch, variant, isa):
    monkeypatch.setenv("STOKER_ISA", isa)
    assert error(write_tiny(tmp_path, **TINY_VARIANTS[variant]), variant, weights="bf16") < EXACT_WEIGHTS


@pytest.mark.parametrize("variant", ["linear", "dynamic", "llama3", "yarn"])
def test_each_rope_scaling_matters(tmp_path, variant):
    assert error(write_tiny(tmp_path), variant, weights="bf16") > 20 * EXACT_WEIGHTS


def test_sharded_half_precision_files(tmp_path):
    assert error(write_tiny(tmp_path, shards=3, dtype=np.float16), "plain", weights="bf16") < EXACT_WEIGHTS


def test_rows_that_do_not_fill_blocks_stay_floats(tmp_path):
    assert error(write_tiny(tmp_path, **TINY_VARIANTS["ragged"]), "ragged", weights="q8") < 0.03


@pytest.mark.parametrize("variant", ["plain", "tied", "biases", "wide_heads"])
@pytest.mark.parametrize(
    ("kind", "limit"), [("F16", EXACT_WEIGHTS), ("BF16", EXACT_WEIGHTS), ("Q8_0", 0.08), ("Q4_0", 0.8)]
)
def test_gguf_variants(tmp_path, variant, kind, limit):
    file = write_gguf(write_tiny(tmp_path, **TINY_VARIANTS[variant]), tmp_path / "tiny.gguf", kind)
    assert error(file, variant) < limit


@pytest.mark.parametrize("variant", ["linear", "yarn", "llama3"])
def test_gguf_rope_scalings(tmp_path, variant):
    def add_scaling(writer):
        if variant == "llama3":
            scaled = Rope(**TINY_VARIANTS[variant]["rope_scaling"]).frequencies(16, 1024, 1024)
            writer.add_tensor(
                "rope_freqs.weight", np.float32(Rope(rope_theta=500).frequencies(16, 1024, 1024) / scaled)
            )
        else:
            writer.add_string("llama.rope.scaling.type", variant)
            writer.add_rope_scaling_factor(4.0)
            writer.add_rope_scaling_orig_ctx_len(64)

    file = write_gguf(write_tiny(tmp_path), tmp_path / "tiny.gguf", "F16", edit=add_scaling)
    assert error(file, variant) < EXACT_WEIGHTS


def test_a_split_gguf_opens_from_any_part(tmp_path):
    write_gguf(write_tiny(tmp_path), tmp_path / "tiny.gguf", "F16", split_max_tensors=8)
    assert error(tmp_path / "tiny-00002-of-00003.gguf", "plain") < EXACT_WEIGHTS


@pytest.mark.parametrize(
    ("options", "limit"),
    [({"weights": "bf16"}, 0.003), ({"weights": "bf16", "kv_bits": 8}, 0.05), ({}, 0.08), ({"weights": "q4"}, 0.25)],
)
def test_the_real_model(small_model_path, options, limit):
    tokens = expected["small_tokens"].tolist()
    logits = forward(load(small_model_path, **options), tokens)[:-1].astype(np.float64)
    logprobs = logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1))
    assert np.abs(logprobs - expected["small_logprobs"]).mean() < limit
