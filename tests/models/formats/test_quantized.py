"""Quantized safetensors give the weights that their own libraries decode."""

import json

import gguf
import numpy as np
import pytest

from stoker.errors import ModelError
from stoker.models.formats.quantized import fields
from stoker.models.reader import open_checkpoint, summarize
from stoker.options import EngineOptions
from tests.models.formats.quantized_cases import (
    CASES,
    EXPECTED,
    SAMPLED,
    Maker,
    Stored,
    config_entries,
    stored,
    write_tensors,
)


def checkpoint(folder, config, tensors):
    entries = {} if config is None else config_entries(config)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 8} | entries))
    write_tensors(folder / "model.safetensors", {f"m{suffix}": tensor for suffix, tensor in tensors.items()})
    return open_checkpoint(folder)


def matrix(folder, name, config=None, changes=None):
    found = checkpoint(folder, CASES[name].config | (config or {}), stored(name) | (changes or {}))
    assert not found.unsupported
    assert found.tensors.keys() - {"m.bias"} == {"m.weight"}
    return found.tensors["m.weight"]


def gptq_weights(config, tensors):
    codes, zeros, scales, groups = (tensors[name].array for name in (".qweight", ".qzeros", ".scales", ".g_idx"))
    bits = config["bits"]
    shifts = np.arange(0, 32, bits)
    zeros = zeros + (config["checkpoint_format"] == "gptq") * (1 << shifts).sum()
    zeros = (zeros[:, :, None] >> shifts).reshape(scales.shape) % 2**bits
    codes = (codes[:, None] >> shifts[:, None]).reshape(len(groups), -1) % 2**bits
    return ((codes - zeros[groups]) * scales.astype(np.float16)[groups].astype(np.float64)).T


@pytest.mark.parametrize("name", CASES)
def test_the_weights_and_the_layout_that_holds_them_exactly(tmp_path, monkeypatch, name):
    monkeypatch.setattr(fields, "_BAND_BYTES", 3000)
    monkeypatch.setattr(fields, "_READ_BYTES", 1000)
    tensor = matrix(tmp_path, name)
    weights = tensor.floats()
    if name.startswith("gptq"):
        assert np.array_equal(weights, gptq_weights(CASES[name].config, stored(name)))
    else:
        assert np.array_equal(weights.reshape(-1)[SAMPLED], np.load(EXPECTED)[name])

    assert tensor.layout == CASES[name].layout
    weights = weights.reshape(-1, weights.shape[-1])
    for type in {"F32", tensor.layout or "F32"}:
        bands = {}
        for start, stop in [(0, 5), (5, 6), (6, 41), (3, 9), (41, len(weights))]:
            rows = tensor.read_as(type).rows(start, stop, bands)
            assert np.array_equal(gguf.dequantize(rows, gguf.GGMLQuantizationType[type]), weights[start:stop])


def test_the_last_blocks_of_an_fp8_matrix_may_be_smaller(tmp_path):
    scales = np.array([[1, 2, 3], [4, 5, 6]])
    ones = Stored("F8_E4M3", np.full((130, 288), 0x38))
    tensor = matrix(
        tmp_path, "fp8 blocks", {"weight_block_size": [128, 128]}, {".weight": ones, ".weight_scale_inv": scales}
    )
    assert np.array_equal(tensor.floats(), np.kron(scales, np.ones((128, 128)))[:130, :288])


def test_static_groups_stay_in_order(tmp_path):
    assert matrix(tmp_path, "gptq", {"desc_act": True, "static_groups": True}).layout == "Q4_0"


def test_compressed_tensors_may_reorder_columns(tmp_path):
    config = json.loads(json.dumps(CASES["packed"].config))
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    unscaled = matrix(tmp_path, "packed", None, {".weight_scale": np.ones((72, 4))}).floats()
    groups = np.arange(256) % 4
    changes = {".weight_scale": np.tile([1, 2, 3, 4], (72, 1)), ".weight_g_idx": Stored("I32", groups)}
    assert np.array_equal(matrix(tmp_path, "packed", config, changes).floats(), unscaled * (groups + 1))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mlx 5 bits", {"bits": 4, "group_size": 32, "m": {"bits": 5, "group_size": 64}, "other": False}),
        ("mlx 5 bits", {"bits": 4, "group_size": 32, "mode": "mxfp4", "m": {"bits": 5, "group_size": 64}}),
        ("gptq uneven", {"bits": 8, "sym": True, "dynamic": {"+:m": {"bits": 4, "sym": False}, "-:other": {}}}),
        (
            "packed",  # The first group would fit the shapes too.
            {
                "config_groups": {
                    str(bits): {"weights": {"num_bits": bits, "group_size": 256 // bits}} for bits in (8, 4)
                }
            },
        ),
    ],
)
def test_a_module_may_have_settings_of_its_own(tmp_path, name, config):
    expected = matrix(tmp_path, name).floats()
    assert np.array_equal(matrix(tmp_path, name, config).floats(), expected)


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        (
            "awq",
            {"quant_method": "bitsandbytes"},
            "quant_method to 'bitsandbytes', which is not supported; supported: awq",
        ),
        ("awq", {"quant_method": None, "load_in_4bit": True}, "bitsandbytes"),
        ("awq", {"quant_method": ["awq"]}, "quant_method"),
        ("awq", {"version": "gemv"}, "version to 'gemv'"),
        ("awq", {"group_size": "64"}, "group_size"),
        ("gptq", {"bits": 3}, "bits to 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"dynamic": {"m": {"bits": 5}}}, "dynamic.m sets bits to 5"),
        ("fp8 blocks", {"weight_block_size": [128, 0]}, "weight_block_size"),
        ("packed", {"format": "marlin-24"}, "marlin-24"),
        ("packed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("packed", {"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "codebook"),
        ("packed", {"config_groups": 1}, "config_groups must be an object"),
        ("mlx", {"mode": "ternary"}, "ternary"),
        ("mlx", {"m": {"bits": 7}}, "bits to 7"),
    ],
)
def test_other_settings_are_refused_from_the_config_alone(tmp_path, name, config, named):
    assert named in checkpoint(tmp_path, CASES[name].config | config, {}).unsupported


@pytest.mark.parametrize("name", ["awq", "gptq desc_act", "fp8 stacked", "packed uneven", "nvfp4", "gpt-oss", "mlx"])
def test_a_tensor_of_another_shape_or_type_is_named(tmp_path, name):
    tensors = stored(name)
    assert "no quantization_config" in checkpoint(tmp_path, None, tensors).unsupported or name == "gpt-oss"
    for suffix in tensors.keys() - {".bias", ".activation_scale", ".weight_shape"}:
        type, array = tensors[suffix] if isinstance(tensors[suffix], Stored) else ("F32", tensors[suffix])
        wider = np.concatenate([array] * 3, axis=-1)
        for odd in (Stored(type, wider), Stored(type, array[:0]), Stored("BOOL", array), Stored(type, np.ones((5, 7)))):
            assert "tensor m" in checkpoint(tmp_path, CASES[name].config, tensors | {suffix: odd}).unsupported


@pytest.mark.parametrize(
    ("name", "config", "changes", "problem"),
    [
        ("gptq uneven", {"sym": True}, {}, "calls the quantization symmetric"),
        ("gptq desc_act", {"desc_act": False}, {}, "reorders the columns"),
        ("gptq desc_act", {}, {".g_idx": Stored("I32", np.full(256, 8))}, "names a group that has no scale"),
        ("packed", {}, {".weight_scale": np.full((72, 4), 1e6)}, "not a finite fp16"),
        ("fp8 tensor", {}, {".weight": Stored("F8_E4M3", np.full((8, 32), 127))}, "not a finite number"),
    ],
)
def test_values_that_contradict_the_config_are_refused(tmp_path, name, config, changes, problem):
    tensor = matrix(tmp_path, name, config, changes)
    with pytest.raises(ModelError, match=problem):
        tensor.read_as(tensor.layout or "F32").rows()


def test_truncated_codes_are_found_in_the_header(tmp_path):
    checkpoint(tmp_path, CASES["mlx"].config, {".weight": Maker("", (1, 1)).ints("U32", 8, 8)})
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ModelError, match="truncated"):
        open_checkpoint(tmp_path)


def test_a_summary_counts_weights_and_not_words(tmp_path):
    matrix(tmp_path, "awq")
    summary = summarize(tmp_path, EngineOptions())
    assert (summary.parameters, summary.element_type) == (72 * 256, "INT4")
