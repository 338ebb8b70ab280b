"""Reads how a checkpoint is quantized from its config, and refuses what is not implemented."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from stoker.models.checkpoint import JsonObject

_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized",
    "nvfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip
_MLX_MODES = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "nvfp4": (4,), "mxfp8": (8,)}  # with their bits


class Scheme(NamedTuple):
    bits: int
    columns: int = 0  # how many share a scale; 0 means all
    rows: int = 1
    number: str = "int"  # the kind of code: int, float, or an MLX mode


class Settings(NamedTuple):
    """The tensors' shapes show which scheme a matrix has, so no pattern from the config is ever run."""

    method: Literal["awq", "compressed-tensors", "fp8", "gptq", "mlx", "mxfp4"]
    schemes: Sequence[Scheme] = ()
    by_module: dict[str, Scheme] = {}  # noqa: RUF012 - never changed
    symmetric: bool = False  # whether all zero points are in the middle of the codes' range
    act_order: bool = False  # whether a group's columns may lie apart
    zeros_less_one: bool = False


def is_mlx(config: JsonObject) -> bool:
    return isinstance(quantization := config.get("quantization"), dict) and "group_size" in quantization


def read_settings(config: JsonObject) -> Settings | None:
    """Returns None if the config names no quantization. A ValueError says what is not supported."""
    if is_mlx(config):  # MLX may leave the original model's quantization_config in place
        return _mlx(_Section("quantization", config["quantization"]))
    if config.get("quantization_config") is None:
        return None
    section = _Section("quantization_config", config["quantization_config"])
    readers = {"awq": _awq, "compressed-tensors": _compressed, "fp8": _fp8, "gptq": _gptq, "mxfp4": _mxfp4}
    unnamed = "bitsandbytes" if section.values.keys() & {"load_in_4bit", "load_in_8bit"} else None
    return readers[section.choice("quant_method", list(readers), unnamed)](section)


class _Section:
    def __init__(self, name: str, values: object) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{name} must be an object")
        self.name = name
        self.values: JsonObject = {key: value for key, value in values.items() if value is not None}

    def child(self, key: str) -> "_Section":
        return _Section(f"{self.name}.{key}", self.values.get(key, {}))

    def choice(self, key: str, supported: Sequence[Any], default: object = None) -> Any:
        value = self.values.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in supported:
            raise self.refusal(key, value, ", ".join(json.dumps(one).strip('"') for one in supported))
        return supported[supported.index(value)]

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (True, False), default))

    def group_size(self) -> int:
        size = self.values.get("group_size", -1)
        if type(size) is not int or size < -1:
            raise self.refusal("group_size", size, "a positive integer, or -1")
        return max(size, 0)

    def block(self, key: str) -> tuple[int, int]:
        """Returns the columns and the rows that share a scale."""
        sizes = self.values[key]
        if isinstance(sizes, str) and sizes.replace("x", "", 1).isdecimal():  # older files write "128x128"
            sizes = [int(size or 0) for size in sizes.split("x")]
        if not isinstance(sizes, list) or len(sizes) != 2 or not all(type(one) is int and one > 0 for one in sizes):
            raise self.refusal(key, sizes, "two positive integers")
        return sizes[1], sizes[0]

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                raise ValueError(f"{self.name} sets {key}, which is not supported")

    def refusal(self, key: str, value: object, supported: str) -> ValueError:
        problem = f"lacks {key}" if value is None else f"sets {key} to {value!r:.60}, which is not supported"
        return ValueError(f"{self.name} {problem}; supported: {supported}")


def _awq(section: _Section) -> Settings:
    for key in ("version", "format", "checkpoint_format"):
        section.choice(key, ("gemm",), "gemm")
    if section.values.get("backend") == "llm-awq":
        raise section.refusal("backend", "llm-awq", "autoawq")
    return Settings("awq", [Scheme(section.choice("bits", (4,), 4), section.group_size())])


def _gptq(section: _Section) -> Settings:
    section.forbid("is_marlin_format", "adapter", "rotation")
    section.choice("pack_dtype", ("int32",), "int32")
    key = "checkpoint_format" if "checkpoint_format" in section.values else "format"
    version = section.choice(key, ("gptq", "gptq_v2"), "gptq")
    dynamic = section.child("dynamic")  # GPTQModel's settings for some modules
    overrides = (dynamic.child(pattern) for pattern, values in dynamic.values.items() if isinstance(values, dict))
    parts = [section, *(_Section(one.name, section.values | one.values) for one in overrides)]
    for part in parts:
        part.forbid("adapter")
    return Settings(
        "gptq",
        list(dict.fromkeys(Scheme(part.choice("bits", (2, 4, 8)), part.group_size()) for part in parts)),
        symmetric=all(part.flag("sym", False) for part in parts),
        act_order=any(map(_reorders_groups, parts)),
        zeros_less_one=version == "gptq",
    )


def _reorders_groups(gptq: _Section) -> bool:
    return gptq.flag("desc_act", True) and not gptq.flag("static_groups", False) and gptq.group_size() > 0


def _fp8(section: _Section) -> Settings:
    section.choice("expert_dtype", ("fp8",), "fp8")
    block = section.block("weight_block_size") if "weight_block_size" in section.values else (128, 128)
    return Settings("fp8", [Scheme(8, *block, "float")])


def _mxfp4(section: _Section) -> Settings:
    return Settings("mxfp4")


def _compressed(section: _Section) -> Settings:
    section.forbid("transform_config", "moe_sparsity_config")
    section.child("sparsity_config").choice("format", ("dense",), "dense")
    groups = section.child("config_groups")
    schemes, symmetric, act_order = [], True, False
    for group in map(groups.child, groups.values):
        if "weights" not in group.values:  # only activations are quantized
            continue
        (group if "format" in group.values else section).choice("format", _COMPRESSED_FORMATS)
        weights = group.child("weights")
        weights.forbid("sub_block_structure")
        number = weights.choice("type", ("int", "float"), "int")
        bits = weights.choice("num_bits", range(2, 9) if number == "int" else (4, 8), 8)
        strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"), "group")
        is_block = strategy == "block" and "block_structure" in weights.values
        columns, rows = weights.block("block_structure") if is_block else (weights.group_size(), 1)
        schemes.append(Scheme(bits, columns, rows, number))
        symmetric &= weights.flag("symmetric", True)
        act_order |= weights.values.get("actorder") in (True, "group", "dynamic")
    return Settings("compressed-tensors", list(dict.fromkeys(schemes)), symmetric=symmetric, act_order=act_order)


def _mlx(section: _Section) -> Settings:
    def scheme(part: _Section) -> Scheme:
        mode = part.choice("mode", list(_MLX_MODES), "affine")
        bits = part.choice("bits", _MLX_MODES[mode], 8 if mode == "mxfp8" else 4)
        sizes = {"affine": (64, 32, 128), "nvfp4": (16,)}.get(mode, (32,))
        return Scheme(bits, part.choice("group_size", sizes, sizes[0]), 1, mode)

    modules = [module for module, values in section.values.items() if isinstance(values, dict)]
    return Settings("mlx", [scheme(section)], {module: scheme(section.child(module)) for module in modules})
