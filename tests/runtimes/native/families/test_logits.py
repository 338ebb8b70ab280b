"""Each family against fp32 transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stoker._kernels import supported_isas
from stoker.errors import ModelError
from stoker.models.families.llama import Ministral3Config
from stoker.models.reader import open_checkpoint
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.oracle import (
    COLUMNS,
    POSITIONS,
    TOKENS,
    VARIANTS,
    recorded,
    write_variant,
)
from tests.runtimes.native.families.tiny import FAMILIES, FULL, LINEAR, SLIDING, WINDOW, text_config
from tests.runtimes.native.families.tiny_models import MODELS
from tests.runtimes.native.families.tiny_tensors import flatten

# With exact weights, only the 16-bit keys and values differ from the reference.
EXACT_WEIGHTS = 0.005


def logits(path, **options):
    runtime = load(path, **{"weights": "bf16", "context": len(TOKENS), "kv_memory": 1 << 24, "threads": 1} | options)
    state = runtime.new_state()
    rows = [forward(runtime, TOKENS[start : start + 150], state, start) for start in range(0, len(TOKENS), 150)]
    return np.concatenate(rows)[POSITIONS, :COLUMNS]


def error(path, variant, **options):
    return np.abs(logits(path, **options) - recorded(variant)["logits"]).mean()


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_config_as_published_and_as_transformers_now_saves_it(tmp_path, variant):
    published = logits(write_variant(variant, tmp_path))
    assert np.abs(published - recorded(variant)["logits"]).mean() < EXACT_WEIGHTS
    (tmp_path / "config.json").write_bytes(recorded(variant)["config"].item())
    assert np.array_equal(logits(tmp_path), published)


@pytest.mark.parametrize("isa", supported_isas()[1:])
@pytest.mark.parametrize("family", ["gemma4_moe", "qwen3_5_moe"])
def test_the_other_instruction_sets(tmp_path, monkeypatch, family, isa):
    monkeypatch.setenv("STOKER_ISA", isa)
    assert error(write_variant(family, tmp_path), family) < EXACT_WEIGHTS


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_weights(tmp_path, family):
    # Rounding may send a token to another expert, so this is the median. The logits' own spread is over 2.
    assert np.median(np.abs(logits(write_variant(family, tmp_path), weights="q8") - recorded(family)["logits"])) < 0.2


def rope(family, key, **changes):
    return {key: text_config(family)[key] | changes}


DETAILS = {
    "biases": ("qwen2", flatten("_proj.bias", 0)),
    "late windows": ("qwen2_window", {"max_window_layers": 0}),
    "key norms": ("qwen3", flatten("k_norm.weight", 1.3)),
    "the window": ("mistral_window", {"sliding_window": None}),
    "the window's last token": ("mistral_window", {"sliding_window": WINDOW - 1}),
    "no window": ("mistral", {"sliding_window": WINDOW}),
    "layers without RoPE": ("smollm3", {"no_rope_layers": [1] * 4}),
    "long factors": ("phi3", rope("phi3", "rope_scaling", long_factor=[1] * 12)),
    "short factors": ("phi3_short", rope("phi3", "rope_scaling", short_factor=[1] * 12)),
    "longrope's magnitude": ("phi3", rope("phi3", "rope_scaling", attention_factor=1)),
    "normalized routing": ("qwen3_moe", {"norm_topk_prob": False}),
    "the second expert": ("qwen3_moe", {"num_experts_per_tok": 1}),
    "which layers slide": ("gemma3", {"sliding_window_pattern": 5}),
    "the local RoPE base": ("gemma3", {"rope_local_base_freq": 5000.0}),
    "the global scaling": ("gemma3_multimodal", {"rope_scaling": None}),
    "the query scale": ("gemma3_capped", {"query_pre_attn_scalar": 32}),
    "norms after the MLP": ("gemma3", flatten("post_feedforward_layernorm.weight", 0)),
    "the soft cap": ("gemma4", {"final_logit_softcapping": None}),
    "proportional RoPE": ("gemma4", rope("gemma4", "rope_parameters", full_attention={"rope_theta": 5000.0})),
    "per-layer embeddings": ("gemma4", flatten("embed_tokens_per_layer.weight", 0)),
    "layer scalars": ("gemma4", flatten("layer_scalar", 1)),
    "the router's scale": ("gemma4_moe", flatten("router.scale", 8)),
    "the experts' scales": ("gemma4_moe", flatten("per_expert_scale", 1)),
    "partial RoPE": ("qwen3_5", rope("qwen3_5", "rope_parameters", partial_rotary_factor=1)),
    "decay rates": ("qwen3_5", flatten("A_log", -2)),
    "decay biases": ("qwen3_5", flatten("dt_bias", -1)),
    "beta": ("qwen3_5", flatten("in_proj_b.weight", 0)),
    "the shared expert's gate": ("qwen3_5_moe", flatten("shared_expert_gate.weight", 0)),
} | {f"{name}: {detail}": case for name, model in MODELS.items() for detail, case in model.details.items()}


@pytest.mark.parametrize("detail", DETAILS)
def test_each_detail_matters(tmp_path, detail):
    variant, changes = DETAILS[detail]
    assert error(write_variant(variant, tmp_path, **changes), variant) > 3 * EXACT_WEIGHTS


def test_a_window_that_covers_the_context_can_truncate_and_gives_the_same_bits(tmp_path):
    path = write_variant("mistral_window", tmp_path, sliding_window=len(TOKENS))
    assert [load(path, context=len(TOKENS) + more).capabilities.can_truncate for more in (0, 1)] == [True, False]
    assert np.array_equal(logits(path), logits(path, context=len(TOKENS) + 1))


def test_layers_that_share_keys_may_still_have_the_tensors(tmp_path):
    def add_unread(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.5.self_attn.{name}.weight"] = tensors[f"model.layers.2.self_attn.{name}.weight"]

    assert error(write_variant("gemma4", tmp_path, edit=add_unread), "gemma4") < EXACT_WEIGHTS


def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path):
    file = write_variant("qwen2", tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    assert error(tmp_path, "qwen2") < EXACT_WEIGHTS


def test_ministral_3_in_the_older_form_of_config_keeps_its_rope_theta(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 48.0}
    folder = write_variant("ministral3", tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=1e8)
    assert open_checkpoint(folder).parse_config(Ministral3Config).rope("full_attention").rope_theta == 1e8


def test_dual_chunk_attention_ends_the_context_with_its_first_chunk(tmp_path):
    path = write_variant("qwen2", tmp_path, dual_chunk_attention_config={"chunk_size": 512, "local_size": 32})
    assert load(path).capabilities.context == 480
    with pytest.raises(ModelError, match="more than the model's 480 tokens"):
        load(path, context=481)


def test_the_outer_config_adds_end_tokens_and_the_inner_may_lack_the_vocabulary(tmp_path):
    file = write_variant("mistral", tmp_path) / "config.json"
    inner = {key: value for key, value in json.loads(file.read_text()).items() if key != "vocab_size"}
    outer = {"model_type": "mistral3", "eos_token_id": [1, 106], "text_config": inner}
    file.write_text(json.dumps(outer))
    tensors = load_file(weights := tmp_path / "model.safetensors")
    save_file({f"language_model.{name}": values for name, values in tensors.items()}, weights)
    assert open_checkpoint(tmp_path).end_tokens == {1, 2, 106}
    assert error(tmp_path, "mistral") < EXACT_WEIGHTS

    for changes, named in [({"model_type": "paligemma"}, "paligemma"), ({"quantization_config": {}}, "quantization")]:
        file.write_text(json.dumps(outer | changes))
        with pytest.raises(ModelError, match=named):
            load(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"layer_types": [FULL, LINEAR]}),
        ("qwen2", {"layer_types": [FULL]}),
        ("qwen3", {"partial_rotary_factor": 0.5}),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 32, "local_size": 32}}),
        ("qwen3", {"is_causal": False}),
        ("mistral", {"sliding_window": None, "layer_types": [SLIDING, FULL]}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("qwen3_moe", {"num_experts_per_tok": 9}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"hidden_activation": "relu"}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"num_kv_shared_layers": 4}),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 8}}}),
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"linear_conv_kernel_dim": 5}),
        ("qwen3_5", {"mtp_num_hidden_layers": 2}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, changes):
    file = write_variant(family, tmp_path) / "config.json"
    config = json.loads(file.read_text())
    config.get("text_config", config).update(changes)
    file.write_text(json.dumps(config))
    with pytest.raises(ModelError, match=next(iter(changes))):
        load(tmp_path)
