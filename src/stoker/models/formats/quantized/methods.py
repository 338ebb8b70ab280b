"""Finds the tensors in which each method stores a matrix, and presents them as one tensor under its usual name."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from stoker.models.formats.quantized.fields import Field, Number, read_elements
from stoker.models.formats.quantized.settings import Scheme, Settings
from stoker.models.formats.quantized.tensor import QuantizedTensor
from stoker.models.tensors import FLOAT_TYPES, TensorInfo

_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_SCALE_TYPES = (*FLOAT_TYPES, "F8_E4M3", "F8_E8M0", "U8")
_QUANTIZED_NAMES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_proj_blocks", ".biases")
# Calibration for activations and KV, which the kernels quantize in their own way, with scales for each small block.
_CALIBRATION = re.compile(r"(\.(input|input_global|output|q|k|v|kv|prob)|[._]activation)_(scale|zero_point)$")
_MLX_NUMBERS: dict[str, tuple[Number, Number]] = {  # of the codes and the scales
    "mxfp4": ("F4_E2M1", "F8_E8M0"),
    "nvfp4": ("F4_E2M1", "F8_E4M3"),
    "mxfp8": ("F8_E4M3", "F8_E8M0"),
}


def join_quantized(tensors: dict[str, TensorInfo], settings: Settings | None) -> dict[str, TensorInfo]:
    """Reads only the headers. A ValueError says why the tensors do not fit the settings."""
    if settings is None:
        if name := next((name for name in tensors if name.endswith(_QUANTIZED_NAMES)), None):
            raise ValueError(f"tensor {tensors[name].name} is quantized, but config.json has no quantization_config")
        return tensors
    store = _Store({name: tensor for name, tensor in tensors.items() if not _CALIBRATION.search(name)})
    marker, join = _JOINERS[settings.method]
    for match in filter(None, map(re.compile(marker).search, list(store))):
        name, tensor = join(store, match.string[: match.start()], settings)
        if store.setdefault(name, tensor) is not tensor:
            raise ValueError(f"tensor {tensor.name} is stored a second time, as {store[name].name}")
    return dict(store)


class _Store(dict[str, TensorInfo]):
    def take(self, name: str, types: Sequence[str], shape: Sequence[int] | None = None) -> TensorInfo:
        if (tensor := self.pop(name, None)) is None:
            raise ValueError(f"tensor {name} is missing")
        if isinstance(tensor, QuantizedTensor):
            raise ValueError(f"tensor {tensor.name} has two sets of scales")
        if tensor.type not in types:
            raise ValueError(f"tensor {tensor.name} has the type {tensor.type}, but must have {' or '.join(types)}")
        if 0 in tensor.shape or (shape is not None and tensor.shape != tuple(shape)):
            raise _misfit(tensor)
        return tensor

    def matrix(self, name: str, *types: str) -> TensorInfo:
        if len((tensor := self.take(name, types)).shape) < 2:
            raise _misfit(tensor)
        return tensor

    def optional(self, name: str, types: Sequence[str], shape: Sequence[int] | None = None) -> TensorInfo | None:
        return self.take(name, types, shape) if name in self else None


def _column_major(store: _Store, module: str, settings: Settings) -> tuple[str, QuantizedTensor]:
    """AWQ and GPTQ. The first packs neighbouring rows into a word, and the second neighbouring columns."""
    awq = settings.method == "awq"
    codes, zeros = store.matrix(f"{module}.qweight", "I32"), store.matrix(f"{module}.qzeros", "I32")
    scales = store.matrix(f"{module}.scales", *FLOAT_TYPES)
    count, rows = scales.shape[0], scales.shape[-1]
    for bits, size, *_ in settings.schemes:
        columns = codes.shape[0] * (1 if awq else 32 // bits)
        words = -(-rows * bits // 32)
        found = (codes.shape[1:], zeros.shape, scales.shape)
        if found == ((words if awq else rows,), (count, words), (-(-columns // (size or columns)), rows)):
            break
    else:
        raise _misfit(codes)
    groups = store.optional(f"{module}.g_idx", ["I32"], [columns])
    less_one = settings.zeros_less_one
    return f"{module}.weight", _tensor(
        (rows, columns),
        Field(codes, bits, transposed=True, packs_rows=awq, awq_order=awq),
        Field(scales, transposed=True),
        (1, min(size, columns) or columns),
        zeros=Field(zeros, bits, transposed=True, packs_rows=True, awq_order=awq, less_one=less_one),
        middle=(1 << (bits - 1)) * settings.symmetric,
        groups=groups,
        act_order=settings.act_order and groups is not None,
    )


def _scaled(store: _Store, weight: str, settings: Settings) -> tuple[str, QuantizedTensor]:
    """FP8 and compressed-tensors. Despite its name, `scale_inv` is a factor too."""
    scales = store.take(f"{weight}_scale_inv" if f"{weight}_scale_inv" in store else f"{weight}_scale", _SCALE_TYPES)
    stored_shape = store.optional(f"{weight}_shape", ["I64", "I32"])
    if f"{weight}_packed" in store:
        stored = store.matrix(f"{weight}_packed", "I32", "U8")
        bits = 4 if stored.type == "U8" else _packed_bits(stored, scales, stored_shape, settings)
        codes = Field(_flat(stored), bits, "F4_E2M1" if stored.type == "U8" else "int")
        shape = (*stored.shape[:-1], stored.shape[-1] * (8 if stored.type == "U8" else 32) // bits)
    else:
        stored = store.matrix(weight, *_FP8_TYPES, *(["I8"] if settings.method != "fp8" else []))
        codes, shape = Field(_flat(stored), 8, _number(stored)), stored.shape
    block = _find_block(shape, scales, settings.schemes)
    count = -(-shape[-1] // block[1])
    zeros = _zero_points(store, f"{weight}_zero_point", codes, scales, count)
    is_even = codes.number == "int" and (settings.symmetric or not zeros)
    groups = store.optional(f"{weight}_g_idx", ["I32"], shape[-1:])
    divisor = store.optional(f"{weight}_global_scale", FLOAT_TYPES)
    if divisor and math.prod(divisor.shape) != 1:
        raise _misfit(divisor)
    return weight, _tensor(
        shape,
        codes,
        Field(_flat(scales, count), 8, "F8_E8M0" if scales.type == "U8" else _number(scales)),
        block,
        zeros=zeros,
        middle=(1 << (codes.bits - 1)) * is_even,
        groups=groups,
        act_order=settings.act_order and groups is not None,
        divisor=divisor,
    )


def _packed_bits(codes: TensorInfo, scales: TensorInfo, stored_shape: TensorInfo | None, settings: Settings) -> int:
    fitting = []
    for bits, size, _, number in settings.schemes:
        columns = codes.shape[-1] * 32 // bits
        if number == "int" and -(-columns // (size or columns)) == (scales.shape or (1,))[-1]:
            fitting.append(bits)
    if not fitting:
        raise _misfit(codes)
    if len(set(fitting)) > 1 and stored_shape and len(stored_shape.shape) == 1:  # only here is a value read
        columns = int(read_elements(stored_shape)[0, -1])
        return min(fitting, key=lambda bits: -(-columns * bits // 32) != codes.shape[-1])
    return fitting[0]


def _zero_points(store: _Store, name: str, codes: Field, scales: TensorInfo, count: int) -> Field | None:
    if name not in store:
        return None
    if codes.number != "int":
        zeros = store.take(name, (*_FP8_TYPES, *FLOAT_TYPES), scales.shape)
        return Field(_flat(zeros, count), 8, _number(zeros))
    if store[name].type == "I8":  # Older files leave them unpacked, and signed.
        return Field(_flat(store.take(name, ["I8"], scales.shape), count), codes.bits)
    if len(scales.shape) < 2 or (len(scales.shape) > 2 and scales.shape[-2] * codes.bits % 32):
        raise _misfit(scales)
    shape = (*scales.shape[:-2], -(-scales.shape[-2] * codes.bits // 32), scales.shape[-1])
    return Field(_flat(store.take(name, ["I32"], shape), count), codes.bits, packs_rows=True)


def _find_block(shape: tuple[int, ...], scales: TensorInfo, schemes: Sequence[Scheme]) -> tuple[int, int]:
    """Returns the rows and columns that share a scale: a whole matrix, a row, or a scheme's group or block."""
    *stack, rows, columns = shape
    found = [size for size in scales.shape if size != 1]
    for height, width in [*((one.rows, one.columns or columns) for one in schemes), (rows, columns), (1, columns)]:
        expected = (*stack, -(-rows // height), -(-columns // width))
        has_same_axes = len(scales.shape) != len(shape) or scales.shape == expected
        if has_same_axes and found == [size for size in expected if size != 1]:
            return min(height, rows), min(width, columns)
    raise _misfit(scales)


def _mxfp4(store: _Store, module: str, settings: Settings) -> tuple[str, QuantizedTensor]:
    """gpt-oss. Unlike its stacks of floats, these are not transposed, so they are named as a module's weight."""
    scales = store.matrix(f"{module}_scales", "U8")
    codes = store.take(f"{module}_blocks", ["U8"], (*scales.shape, 16))
    count = scales.shape[-1]
    fields = Field(_flat(codes, 16 * count), 4, "F4_E2M1"), Field(_flat(scales), 8, "F8_E8M0")
    return f"{module}.weight", _tensor((*scales.shape[:-1], 32 * count), *fields, (1, 32))


def _mlx(store: _Store, module: str, settings: Settings) -> tuple[str, QuantizedTensor]:
    codes = store.matrix(f"{module}.weight", "U32")
    bits, size, _, mode = settings.by_module.get(codes.name.removesuffix(".weight"), settings.schemes[0])
    columns, rest = divmod(codes.shape[-1] * 32, bits)
    if rest or columns % size:
        raise _misfit(codes)
    shape, grid = (*codes.shape[:-1], columns), (*codes.shape[:-1], columns // size)
    if mode == "affine":
        scales, biases = (
            Field(_flat(store.take(f"{module}.{one}", FLOAT_TYPES, grid))) for one in ("scales", "biases")
        )
        return f"{module}.weight", _tensor(shape, Field(_flat(codes), bits), scales, (1, size), minimums=biases)
    code_number, scale_number = _MLX_NUMBERS[mode]
    scales = Field(_flat(store.take(f"{module}.scales", ["U8"], grid)), 8, scale_number)
    return f"{module}.weight", _tensor(shape, Field(_flat(codes), bits, code_number), scales, (1, size))


# For each method, the end of the name that marks a quantized matrix, and what joins its tensors.
_SCALED = r"((?<=\.weight)|(?<=_proj))_scale(_inv)?$"
_JOINERS: dict[str, tuple[str, Callable[[_Store, str, Settings], tuple[str, QuantizedTensor]]]] = {
    "awq": (r"\.qweight$", _column_major),
    "gptq": (r"\.qweight$", _column_major),
    "fp8": (_SCALED, _scaled),
    "compressed-tensors": (_SCALED, _scaled),
    "mxfp4": (r"_blocks$", _mxfp4),
    "mlx": (r"\.scales$", _mlx),
}


def _tensor(
    shape: tuple[int, ...], codes: Field, scales: Field, block: tuple[int, int], **more: Any
) -> QuantizedTensor:
    stored = codes.tensor
    fp4 = "MXFP4" if scales.number == "F8_E8M0" else "NVFP4"
    type = {"int": f"INT{codes.bits}", "F4_E2M1": fp4}.get(codes.number, codes.number)
    return QuantizedTensor(stored.name, type, shape, stored.file, stored.offset, codes, scales, block, **more)


def _flat(tensor: TensorInfo, width: int = 0) -> TensorInfo:
    width = width or tensor.shape[-1]
    return replace(tensor, shape=(math.prod(tensor.shape) // width, width))


def _number(tensor: TensorInfo) -> Number:
    return cast(Number, tensor.type) if tensor.type.startswith("F8_") else "int"


def _misfit(tensor: TensorInfo) -> ValueError:
    return ValueError(f"tensor {tensor.name} has the shape {tensor.shape}, which does not fit its quantization")
