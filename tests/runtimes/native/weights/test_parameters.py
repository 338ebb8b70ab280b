"""Each way of storing a matrix gives the graph the same values."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from stoker.models.reader import open_checkpoint
from stoker.models.tensors import TensorInfo
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.weights.layouts import interleave
from stoker.runtimes.native.weights.packing import PackSpec, pack, stored_format
from stoker.runtimes.native.weights.parameters import ExpertLayout, Parameters
from stoker.runtimes.native.weights.views import View

COUNT, HIDDEN, INNER = 3, 64, 32
_random = np.random.RandomState(0)
GATE, UP = _random.standard_normal((2, COUNT, INNER, HIDDEN)).astype(np.float32)
DOWN = _random.standard_normal((COUNT, HIDDEN, INNER)).astype(np.float32)


def parameters(folder, tensors):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 8}))
    save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "model.safetensors")
    return Parameters(open_checkpoint(folder), "q8", 0)


def values(params, matrix):
    spec = next(spec for spec, offset in params.offsets.items() if offset == matrix.offset)
    return np.concatenate(list(spec.view.batches(5))).view(np.float32)


def apart(names, stacks, suffix):
    return {f"m.{i}.{name}.{suffix}": one[i] for name, one in zip(names, stacks, strict=True) for i in range(COUNT)}


_MIXED = np.stack([GATE, UP], 2).reshape(COUNT, 2 * INNER, HIDDEN)
_STACKS = {"gate_proj": GATE, "up_proj": UP, "down_proj": DOWN}
_BIASES = {"m.gate_up_proj_bias": _MIXED[..., 0], "m.down_proj_bias": DOWN[..., 0]}
_GPT_OSS = ExpertLayout(interleaved=True, transposed=True, bias=True)
LAYOUTS = {
    "other names": (ExpertLayout("w1", "w3", "w2"), apart(["w1", "w3", "w2"], _STACKS.values(), "weight")),
    "default names": (ExpertLayout("w1", "w3", "w2"), {"m.gate_up_proj": np.hstack([GATE, UP]), "m.down_proj": DOWN}),
    "stacked modules": (
        ExpertLayout(gate_up="input_linear", down="output_linear"),
        {"m.input_linear.weight": np.hstack([GATE, UP]), "m.output_linear.weight": DOWN},
    ),
    "transposed": (_GPT_OSS, _BIASES | {"m.gate_up_proj": _MIXED.swapaxes(1, 2), "m.down_proj": DOWN.swapaxes(1, 2)}),
    "interleaved": (_GPT_OSS, _BIASES | {"m.gate_up_proj.weight": _MIXED, "m.down_proj.weight": DOWN}),
    "biases apart": (
        _GPT_OSS,
        apart(_STACKS, _STACKS.values(), "weight") | apart(_STACKS, [one[..., 0] for one in _STACKS.values()], "bias"),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_experts_are_found_in_every_layout(tmp_path, name):
    layout, tensors = LAYOUTS[name]
    params = parameters(tmp_path, tensors)
    for index, expert in enumerate(params.experts("m", COUNT, HIDDEN, INNER, layout=layout)):
        for matrix, stack in zip(expert, _STACKS.values(), strict=True):
            assert np.array_equal(values(params, matrix), stack[index])
            assert np.array_equal(matrix.bias, stack[index, :, 0]) if layout.bias else matrix.bias is None
    params.check_all_used()


@pytest.mark.parametrize("rows", [range(40, 72), range(1, 96, 2), range(95, 0, -3), [7, 8, 9, 11, 13, 2, 2, 90, 91]])
def test_any_rows_can_be_selected_and_transposed(tmp_path, rows):
    params = parameters(tmp_path, {"m.weight": GATE, "m.bias": UP[..., 0]})
    expected = GATE.reshape(-1, HIDDEN)[list(rows)]
    matrix = params.select("m", GATE.shape, rows)
    assert np.array_equal(values(params, matrix), expected)
    assert np.array_equal(matrix.bias, UP[..., 0].reshape(-1)[list(rows)])
    assert np.array_equal(values(params, params.select("m", GATE.shape, rows, transposed=True)), expected.T)


def test_rows_of_a_quantized_gguf_tensor_are_transposed_into_f16(tmp_path):
    blocks = gguf.quantize(GATE, gguf.GGMLQuantizationType.Q4_1)
    blocks.tofile(tmp_path / "file")
    view = View.of(TensorInfo("m", "Q4_1", GATE.shape, tmp_path / "file", 0), range(40, 88), range(HIDDEN))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_1).reshape(-1, HIDDEN)[40:88].T
    packed = np.concatenate(list(pack(PackSpec(view, stored_format(view)), CpuBackend(1))))
    assert np.array_equal(packed, interleave(np.ascontiguousarray(expected, np.float16).view(np.uint8), "F16"))


def test_a_convolution_may_have_its_channels_last(tmp_path):
    kernel = GATE.reshape(32, 3, 8, 8)
    params = parameters(tmp_path, {"m.weight": np.moveaxis(kernel, 1, -1), "m.bias": UP[0, :, 0]})
    assert np.array_equal(values(params, params.convolution("m", 32, (3, 8, 8))), kernel.reshape(32, -1))
