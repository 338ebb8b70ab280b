"""Granite 4, LFM2 and Qwen3-Next: their other file layouts, their state slots, and what is refused."""

import json

import numpy as np
import pytest

from stoker.engine.engine import Engine
from stoker.engine.speculation.loading import load_with_speculator
from stoker.errors import ModelError
from stoker.models.families.lfm2 import Lfm2MoeConfig
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from tests.engine.driving import request, run_one, with_free_drafts
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.engines import hybrid_engine
from tests.runtimes.native.families.gguf_writer import plain_vocabulary, write
from tests.runtimes.native.families.oracle import write_variant
from tests.runtimes.native.families.test_gguf import TOKENS, converted, distance, logits
from tests.runtimes.native.families.test_warm_turns import check_every_ending
from tests.runtimes.native.families.tiny import VOCAB, seeded_tensors, text_config, write_family
from tests.runtimes.native.families.tiny_models import granite, qwen3_next

NEW_STATES = ["granitemoehybrid", "lfm2"]


def test_a_granite_4_without_mamba_layers_is_stored_as_granite_3(tmp_path):
    metadata, tensors = converted("granitemoehybrid", **granite.ATTENTION_ONLY)
    assert metadata["general.architecture"] == "granite"
    file, folder = write(tmp_path / "tiny.gguf", metadata, tensors), write_variant("granite4_attention", tmp_path)
    assert distance(logits(file), logits(folder, weights="bf16")) < 0.001
    assert load(file).capabilities.can_truncate


def test_the_scale_of_lfm2s_experts_is_read_from_gguf(tmp_path):
    metadata, tensors = converted("lfm2_moe")
    file = write(tmp_path / "tiny.gguf", metadata | {"lfm2moe.expert_weights_scale": 2.5}, tensors)
    assert open_checkpoint(file).parse_config(Lfm2MoeConfig).routed_scaling_factor == 2.5


def test_qwen3_next_from_an_older_converter(tmp_path):
    config = text_config("qwen3_next")
    metadata, tensors = qwen3_next.convert(config, seeded_tensors(config), split=False)
    old = write(tmp_path / "old.gguf", metadata | plain_vocabulary(VOCAB), tensors, "Q8_0")
    np.testing.assert_array_equal(logits(old), logits(write(tmp_path / "new.gguf", *converted("qwen3_next"), "Q8_0")))


@pytest.mark.parametrize("family", NEW_STATES)
def test_quantized_projections_are_split(tmp_path, family):
    exact, quantized = (write(tmp_path / f"{kind}.gguf", *converted(family), kind) for kind in ("F32", "Q8_0"))
    expected = logits(exact)
    assert 0 < np.median(np.abs(logits(quantized) - expected).mean(axis=1)) / expected.std() < 0.08


@pytest.mark.parametrize("family", NEW_STATES)
def test_a_turn_is_warm_and_exact_after_a_restart(tmp_path, home, family):
    check_every_ending(write_family(family, tmp_path / "model"), 290, ([], [110]), restarts=True)


@pytest.mark.parametrize("family", NEW_STATES)
def test_accepted_and_rejected_drafts_change_no_bit(tmp_path, family):
    path = write_family(family, tmp_path / "model")
    drafter = write_family(family, tmp_path / "drafter", rms_norm_eps=0.03, norm_eps=0.03)
    options = EngineOptions(speculate=f"draft:{drafter}", kv_memory=1 << 24, threads=1)
    runtime, speculator = load_with_speculator(open_checkpoint(path), options)
    with_free_drafts(speculator).drafters = speculator.drafters[-1:]
    one = request("a", TOKENS[:40], 80, ignore_eos=True)
    drafted = run_one(Engine(runtime, frozenset({2}), speculator), one)
    assert drafted == run_one(hybrid_engine(path), one)
    assert 0 < drafted.speculation["accepted"] < drafted.speculation["drafted"]


def test_qwen3_nexts_mtp_head_drafts_alike_from_both_formats(tmp_path):
    def draft_logits(path, **options):
        runtime = load(path, speculate="mtp", context=64, threads=1, **options)
        forward(runtime, TOKENS[:20], state := runtime.new_state())
        return runtime.predict([state], [9], 0).copy()

    file, folder = write(tmp_path / "tiny.gguf", *converted("qwen3_next")), write_family("qwen3_next", tmp_path)
    assert distance(draft_logits(file), draft_logits(folder, weights="bf16")) < 0.001


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite", {"layer_types": ["mamba", "attention"]}),
        ("granite", {"logits_scaling": 0}),
        ("granitemoe", {"num_experts_per_tok": 0}),
        ("granitemoehybrid", {"mamba_n_groups": 2}),
        ("granitemoehybrid", {"mamba_d_head": 16}),
        ("granitemoehybrid", {"time_step_limit": [0.001, 0.1]}),
        ("lfm2", {"conv_L_cache": 5}),
        ("lfm2_moe", {"num_experts_per_tok": 9}),
        ("qwen3_next", {"mlp_only_layers": [0]}),
        ("qwen3_next", {"norm_topk_prob": False}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, changes):
    (write_family(family, tmp_path) / "config.json").write_text(json.dumps(text_config(family, **changes)))
    with pytest.raises(ModelError, match=next(iter(changes))):
        load(tmp_path)


@pytest.mark.parametrize("heads", [[0, 1], [1, 2, 0], [[0], [1], [0]]])
def test_a_list_of_kv_heads_must_have_one_number_and_fit_the_layers(tmp_path, heads):
    metadata, tensors = converted("lfm2")
    with pytest.raises(ModelError, match="head_count_kv"):
        load(write(tmp_path / "tiny.gguf", metadata | {"lfm2.attention.head_count_kv": heads}, tensors))
