"""A quantized checkpoint runs as its twin in floats does, which holds the same weights."""

import json
import re

import numpy as np
import pytest

from stoker.errors import ModelError
from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.native.weights.plan import WeightPlan
from tests.models.formats.quantized_cases import CASES, Maker, config_entries, write_tensors
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.tiny import write_family

TOKENS = list(range(3, 250, 6))


def stored_floats(folder):
    return {tensor.name: tensor.floats() for tensor in open_checkpoint(folder).tensors.values()}


def quantize(folder, tensors, name, pattern=r"_proj\w*\.weight"):
    """Replaces the matrices that match by random codes. Returns their values, under their usual names."""
    written = {}
    for key, values in tensors.items():
        module = key.removesuffix(".weight")
        made = CASES[name].make(Maker(key, values.shape)) if re.search(pattern, key) else None
        written |= {module + suffix: tensor for suffix, tensor in made.items()} if made else {key: values}
    write_tensors(folder / "model.safetensors", written)
    edit_config(folder, config_entries(CASES[name].config))
    return {key: tensor.floats() for key, tensor in open_checkpoint(folder).tensors.items()}


def edit_config(folder, changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def twins(tmp_path, family, name, **changes):
    folder, twin = (write_family(family, tmp_path / one, **changes) for one in ("quantized", "floats"))
    values = quantize(folder, stored_floats(folder), name)
    write_tensors(twin / "model.safetensors", {key: values[key] for key in stored_floats(twin)})
    return folder, twin


def logits(folder, **options):
    runtime = load(folder, device="cpu", context=64, kv_memory=1 << 24, kv_bits=16, threads=1, **options)
    return forward(runtime, TOKENS, runtime.new_state(), 0)


@pytest.fixture
def plans(monkeypatch):
    found, compile = [], WeightPlan.map_weights
    monkeypatch.setattr(WeightPlan, "map_weights", lambda plan: found.append(plan) or compile(plan))
    return found


def formats(plan, part="_proj"):
    return {spec.format for spec in plan._specs if part in spec.tensor.name}


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen2", "packed 8 bits"), ("phi3", "awq"), ("qwen3_moe", "gptq uneven"), ("mistral", "mlx"), ("qwen3", "mxfp4")],
)
def test_exact_layouts_are_used_unless_floats_are_asked_for(tmp_path, plans, family, name):
    folder, twin = twins(tmp_path, family, name, intermediate_size=128)
    exact = logits(twin, weights="bf16")
    assert np.median(np.abs(logits(folder) - exact)) < 0.05  # The activations are rounded. The logits' spread is 2.
    assert formats(plans[-1]) == {CASES[name].layout}
    assert estimate(open_checkpoint(folder), EngineOptions(runtime="native")).weights == pytest.approx(
        plans[-1].weight_bytes, rel=0.04
    )
    assert np.array_equal(logits(folder, weights="bf16"), exact)


@pytest.mark.parametrize(("name", "weights"), [("fp8 blocks", None), ("gptq desc_act", None), ("mlx mxfp8", "q4")])
def test_other_matrices_are_converted_as_floats_are(tmp_path, plans, name, weights):
    folder, twin = twins(tmp_path, "qwen3_moe", name)
    assert np.array_equal(logits(folder, weights=weights), logits(twin, weights=weights))
    sizes = [estimate(open_checkpoint(one), EngineOptions(weights=weights, runtime="native")) for one in (folder, twin)]
    assert sizes[0].weights == pytest.approx(sizes[1].weights, rel=0.1)  # GPTQ has biases too


def test_a_weights_option_that_leaves_matrices_alone_says_so(tmp_path, plans, caplog):
    logits(twins(tmp_path, "phi3", "awq", intermediate_size=128)[0], weights="q4")
    assert (formats(plans[-1]), formats(plans[-1], "lm_head")) == ({"Q5_0"}, {"Q8_0"})
    assert "weights=q4 does not apply to the matrices that Q5_0 holds without loss" in caplog.text


def test_q4_shrinks_matrices_of_8_bits(tmp_path, plans):
    logits(twins(tmp_path, "mistral", "int8")[0], weights="q4")
    assert formats(plans[-1], "q_proj") == {"Q5_0"}


def test_the_same_bytes_under_other_settings_are_packed_again(tmp_path):
    folder, _ = twins(tmp_path, "mistral", "gptq uneven")
    before = logits(folder)
    edit_config(folder, config_entries(CASES["gptq uneven"].config | {"checkpoint_format": "gptq_v2"}))
    assert not np.array_equal(logits(folder), before)


def test_the_mxfp4_experts_of_gpt_oss(tmp_path, plans):
    folder, twin = (write_family("gpt_oss", tmp_path / name) for name in ("quantized", "floats"))
    floats = stored_floats(twin)
    stacks = {name: one.swapaxes(1, 2) for name, one in floats.items() if name.endswith("_proj")}
    values = quantize(folder, floats | stacks, "gpt-oss", "_proj$")
    floats |= {name: values[f"{name}.weight"].swapaxes(1, 2) for name in stacks}
    write_tensors(twin / "model.safetensors", floats)
    assert np.array_equal(logits(folder, weights="bf16"), logits(twin, weights="bf16"))
    assert np.median(np.abs(logits(folder) - logits(twin))) < 0.05
    assert formats(plans[-2], "experts") == {"MXFP4"}


@pytest.mark.parametrize(
    ("family", "renamed"),
    [
        ("lfm2_moe", {"forward.w1": "forward.gate_proj", "forward.w3": "forward.up_proj", "d.w2": "d.down_proj"}),
        ("granitemoe", {"input_linear": "switch_mlp.gate_up_proj", "output_linear": "switch_mlp.down_proj"}),
        ("gemma4_moe", {r"experts\.(\w+)": r"experts.switch_glu.\1.weight"}),
    ],
)
def test_the_names_of_mlx(tmp_path, family, renamed):
    expected, tensors = logits(write_family(family, tmp_path)), stored_floats(tmp_path)
    for old, new in renamed.items():
        tensors = {re.sub(old, new, name): values for name, values in tensors.items()}
    write_tensors(tmp_path / "model.safetensors", tensors)
    assert np.array_equal(logits(tmp_path), expected)


def test_an_experts_bias_is_not_dropped(tmp_path):
    bias = {f"model.layers.0.mlp.experts.{index}.up_proj.bias": np.ones(32, np.float32) for index in range(8)}
    with pytest.raises(ModelError, match="have biases"):
        logits(write_family("qwen3_moe", tmp_path, edit=lambda tensors: tensors.update(bias)))


def as_mlx_saves_it(tensors):
    saved = {}
    for name, values in tensors.items():
        name = name.replace("model.language_model.", "language_model.model.").replace(
            "lm_head", "language_model.lm_head"
        )
        if name.endswith("experts.gate_up_proj"):
            for half, kind in zip(np.split(values, 2, axis=1), ("gate", "up"), strict=True):
                saved[name.replace("experts.gate_up_proj", f"switch_mlp.{kind}_proj.weight")] = half
        elif name.endswith("experts.down_proj"):
            saved[name.replace("experts.down_proj", "switch_mlp.down_proj.weight")] = values
        elif name.startswith("language_model."):
            shifted = name.endswith("norm.weight") and "linear_attn" not in name
            saved[name] = values.swapaxes(1, 2) if "conv1d" in name else values + shifted
    return saved


def test_the_conventions_of_mlx(tmp_path):
    folder = write_family("qwen3_5_moe", tmp_path)
    expected, saved = logits(folder), as_mlx_saves_it(stored_floats(folder))
    write_tensors(folder / "model.safetensors", saved)
    assert np.array_equal(logits(folder), expected)

    values = quantize(folder, saved, "mlx", r"(_proj\w*|embed_tokens|lm_head|gate)\.weight")  # the routers too
    expected = logits(folder, weights="bf16")
    assert np.median(np.abs(logits(folder) - expected)) < 0.05
    write_tensors(folder / "model.safetensors", values)
    assert np.array_equal(logits(folder, weights="bf16"), expected)
