"""Seeded quantized matrices, as each method stores them. `scripts/write_quantized.py` decodes them."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

EXPECTED = Path(__file__).parents[2] / "data" / "quantized.npz"
ROWS, COLUMNS = 72, 256
SAMPLED = np.s_[::43]  # of the flattened weights
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I32": "<i4", "U32": "<u4", "I64": "<i8"}


class Stored(NamedTuple):
    type: str
    array: np.ndarray  # the bits, if numpy lacks the type


def write_tensors(file, tensors):
    header, data = {}, b""
    for name, tensor in tensors.items():
        type, array = tensor if isinstance(tensor, Stored) else ("F32", tensor)
        raw = np.asarray(array).astype(_TYPES.get(type, "u1")).tobytes()
        header[name] = {"dtype": type, "shape": np.shape(array), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


class Maker:
    """Any bits are valid codes. The scales give the weights a spread near 0.05."""

    def __init__(self, name, shape):
        self.random = np.random.RandomState(zlib.crc32(name.encode()))
        *self.outer, self.columns = shape

    def ints(self, type, *shape, low=0, high=None):
        high = high or (2**32 if "32" in type else 256)
        return Stored(type, self.random.randint(low, high, shape, np.int64))

    def floats(self, type, shape, size, signed=False):
        values = size * self.random.uniform(0.5, 1.5, shape) * (self.random.choice([-1, 1], shape) if signed else 1)
        return as_type(type, values)

    def fp8(self, type="F8_E4M3"):
        codes = self.random.randint(0, 124, (*self.outer, self.columns))  # leaves out the infinities and NaN
        return Stored(type, codes + 128 * self.random.randint(0, 2, codes.shape))

    def grid(self, size):
        return (*self.outer, self.columns // (size or self.columns))


def as_type(type, values):
    values = np.asarray(values, np.float32)
    return Stored(type, values.view(np.uint32) >> 16 if type == "BF16" else values)


class Case(NamedTuple):
    config: dict  # config.json's quantization_config
    make: object  # given a Maker, returns the tensors by the ends of their names
    layout: str  # the type that holds it without loss
    stack: tuple = ()


def awq(size):
    def make(m):
        rows, groups = m.outer[0], m.columns // size
        codes, zeros = m.ints("I32", m.columns, rows // 8), m.ints("I32", groups, rows // 8)
        return {".qweight": codes, ".qzeros": zeros, ".scales": m.floats("F16", (groups, rows), 0.008)}

    return Case(
        {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM", "zero_point": True}, make, "Q5_0"
    )


def gptq(bits, size, layout, *, sym=True, desc_act=False, version="gptq"):
    def make(m):
        rows, count = m.outer[0], m.grid(max(size, 0))[-1]
        zeros = np.full((count, rows), 2 ** (bits - 1)) if sym else m.random.randint(0, 2**bits, (count, rows))
        shifts = np.arange(0, 32, bits)
        words = (zeros.reshape(count, -1, len(shifts)) << shifts).sum(-1) - (version == "gptq") * (1 << shifts).sum()
        groups = np.arange(m.columns) * count // m.columns
        return {
            ".qweight": m.ints("I32", m.columns * bits // 32, rows),
            ".qzeros": Stored("I32", words),
            ".scales": m.floats("F16", (count, rows), 0.15 / 2**bits),
            ".g_idx": Stored("I32", m.random.permutation(groups) if desc_act else groups),
            ".bias": np.zeros(rows),
        }

    config = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act, "checkpoint_format": version}
    return Case({"quant_method": "gptq", **config}, make, layout)


def fp8(block, stack=()):
    def make(m):
        grid = (*m.outer[:-1], -(-m.outer[-1] // block[0]), -(-m.columns // block[1])) if block else ()
        scales = m.floats("F32" if block else "BF16", grid, 0.001)
        return {".weight": m.fp8(), ".weight_scale_inv": scales, ".activation_scale": np.ones(())}

    return Case({"quant_method": "fp8", "weight_block_size": block}, make, "", stack)


def compressed(format, make, layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return Case({"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, make, layout)


def packed(bits, size, layout, symmetric=True):
    def make(m):
        tensors = {
            ".weight_packed": m.ints("I32", *m.outer, m.columns * bits // 32),
            ".weight_scale": m.floats("BF16", m.grid(size), 0.15 / 2**bits),
            ".weight_shape": Stored("I64", np.array([*m.outer, m.columns])),
        }
        zeros = m.ints("I32", -(-m.outer[0] * bits // 32), m.grid(size)[-1])
        return tensors if symmetric else tensors | {".weight_zero_point": zeros}

    strategy = "group" if size else "channel"
    return compressed(
        "pack-quantized", make, layout, num_bits=bits, group_size=size, strategy=strategy, symmetric=symmetric
    )


def unpacked(number, strategy, layout="", symmetric=True, **more):
    def make(m):
        blocks = (-(-m.outer[0] // 32), m.columns // 64)
        grid = {"tensor": (1,), "channel": m.grid(0), "block": blocks}[strategy]
        codes = m.fp8() if number == "float" else m.ints("I8", *m.outer, m.columns)
        tensors = {".weight": codes, ".weight_scale": m.floats("BF16", grid, 0.001), ".input_scale": np.ones(1)}
        return tensors if symmetric else tensors | {".weight_zero_point": m.ints("I8", *grid)}

    return compressed(f"{number}-quantized", make, layout, type=number, strategy=strategy, symmetric=symmetric, **more)


def _exponents(m):
    return m.ints("U8", *m.grid(32), low=119, high=124)


def _mxfp4(m):
    return {".weight_packed": m.ints("U8", *m.grid(2)), ".weight_scale": _exponents(m)}


def _nvfp4(m):
    scales = m.ints("F8_E4M3", *m.grid(16), high=126)
    return {
        ".weight_packed": m.ints("U8", *m.grid(2)),
        ".weight_scale": scales,
        ".weight_global_scale": np.array([4096]),
    }


def _gpt_oss(m):
    return {"_blocks": m.ints("U8", *m.grid(32), 16), "_scales": _exponents(m)}


def mlx(bits, size, layout, type="F16", mode="affine", stack=()):
    def make(m):
        tensors = {".weight": m.ints("U32", *m.outer, m.columns * bits // 32)}
        if mode == "mxfp8":
            tensors[".weight"] = Stored("U32", m.fp8().array.astype(np.uint8).view(np.uint32))
        if mode != "affine":
            return tensors | {".scales": m.ints("U8", *m.grid(16), high=24) if mode == "nvfp4" else _exponents(m)}
        scales = m.floats("F32", m.grid(size), 0.2 / 2**bits, signed=True).array
        return tensors | {".scales": as_type(type, scales), ".biases": as_type(type, scales * (0.3 - 2 ** (bits - 1)))}

    return Case({"group_size": size, "bits": bits, "mode": mode}, make, layout, stack)


_FP4 = {"type": "float", "num_bits": 4}
CASES = {
    "awq": awq(64),
    "gptq": gptq(4, 64, "Q4_0"),
    "gptq uneven": gptq(4, 32, "Q5_0", sym=False),
    "gptq v2": gptq(4, 128, "Q5_0", sym=False, version="gptq_v2"),
    "gptq 2 bits": gptq(2, 32, "Q4_0", sym=False),
    "gptq 8 bits": gptq(8, -1, "Q8_0", desc_act=True),
    "gptq 8 bits uneven": gptq(8, 128, "", sym=False),
    "gptq desc_act": gptq(4, 32, "", sym=False, desc_act=True),
    "fp8 tensor": fp8(None),
    "fp8 blocks": fp8([24, 128]),
    "fp8 stacked": fp8([24, 128], (3,)),
    "packed": packed(4, 64, "Q4_0"),
    "packed uneven": packed(4, 128, "Q5_0", symmetric=False),
    "packed 3 bits uneven": packed(3, 32, "Q4_0", symmetric=False),
    "packed 6 bits uneven": packed(6, 32, "Q8_0", symmetric=False),
    "packed 8 bits": packed(8, None, "Q8_0"),
    "packed small groups": packed(4, 16, ""),
    "int8": unpacked("int", "channel", "Q8_0"),
    "int8 uneven": unpacked("int", "channel", symmetric=False),
    "float tensor": unpacked("float", "tensor"),
    "float channel": unpacked("float", "channel"),
    "float blocks": unpacked("float", "block", block_structure=[32, 64]),
    "mxfp4": compressed("mxfp4-pack-quantized", _mxfp4, "MXFP4", strategy="group", group_size=32, **_FP4),
    "nvfp4": compressed("nvfp4-pack-quantized", _nvfp4, "", strategy="tensor_group", group_size=16, **_FP4),
    "gpt-oss": Case({"quant_method": "mxfp4"}, _gpt_oss, "MXFP4", (3,)),
    "mlx 2 bits": mlx(2, 32, "Q4_1"),
    "mlx 3 bits": mlx(3, 128, "Q4_1"),
    "mlx": mlx(4, 32, "Q4_1", "BF16", stack=(3,)),
    "mlx 5 bits": mlx(5, 64, "Q5_1"),
    "mlx 6 bits": mlx(6, 64, ""),
    "mlx 8 bits": mlx(8, 64, "", "BF16"),
    "mlx mxfp4": mlx(4, 32, "MXFP4", mode="mxfp4"),
    "mlx nvfp4": mlx(4, 16, "", mode="nvfp4"),
    "mlx mxfp8": mlx(8, 32, "", mode="mxfp8"),
}


def stored(name):
    case = CASES[name]
    return case.make(Maker(name, (*case.stack, 80 if name == "gptq 2 bits" else ROWS, COLUMNS)))


def config_entries(config):
    return {"quantization_config": config} | ({} if "quant_method" in config else {"quantization": config})
