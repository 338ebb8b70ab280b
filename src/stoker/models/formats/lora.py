"""Reads the headers of a LoRA adapter: a folder that peft saved, or a GGUF file that llama.cpp converted."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.models.checkpoint import read_json, validate
from stoker.models.formats import safetensors
from stoker.models.formats.gguf import checkpoint as gguf
from stoker.models.formats.gguf.translation import architecture_names, module_name
from stoker.models.formats.lora_files import PEFT_CONFIG, PEFT_PICKLE, PEFT_WEIGHTS
from stoker.models.tensors import FLOAT_TYPES, TensorInfo
from stoker.options import format_size

MAX_RANK = 512
MAX_ADAPTER_BYTES = 4 << 30
MERGE_ADVICE = "merge the adapter into its model, and load the result"

_PEFT_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_PEFT_COPY = re.compile(r"(?:base_model\.model\.)?(.*(?:lm_head|embed_tokens))(?:\.base_layer)?\.weight")
_GGUF_TENSOR = re.compile(r"(.+)\.weight\.lora_([ab])")
# These matter only in training, or choose the adapted modules, which the tensors show too.
_IGNORED_SETTINGS = frozenset({
    "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "runtime_config",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying",
    "fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size", "loftq_config", "eva_config",
    "corda_config", "astra_config", "lora_ga_config",
})  # fmt: skip
# Any other setting must be unset. The other initializations, such as PiSSA and LoftQ, also change the base weights.
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_METHODS = {"use_dora": "DoRA", "alora_invocation_tokens": "aLoRA", "adapter.alora.invocation_tokens": "aLoRA"}
_GGUF_KEYS = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name", "adapter.lora.prompt_prefix")

_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class _PeftConfig(msgspec.Struct):
    r: int = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None


class LoraModule(NamedTuple):
    """Adds `scale * b @ a` to a module's weights."""

    a: TensorInfo  # [rank, inputs]
    b: TensorInfo  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Lora:
    path: Path
    modules: dict[str, LoraModule]  # by Hugging Face name
    architecture: str = ""  # Only a GGUF file has one. Its rows are then in the order of a GGUF model's.
    interleaved_rope: bool = False
    # peft saves the whole head beside its factors, and sometimes the embeddings. They must still be the model's.
    copies: dict[str, TensorInfo] = field(default_factory=dict)


def read_lora(path: Path) -> Lora:
    try:
        lora = _read_peft(path) if path.is_dir() else _read_gguf(path)
    except FileNotFoundError as error:
        raise ModelError(f"{error.filename} is missing") from None
    except OSError as error:
        raise ModelError(f"{error.filename or path} cannot be read: {error.strerror}") from None
    if not lora.modules:
        raise ModelError(f"{path} holds no LoRA weights")
    return lora


def read_factor(tensor: TensorInfo) -> NDArray[np.float32]:
    if tensor.type == "Q8_0":
        blocks = tensor.rows().view([("scale", "<f2"), ("codes", "i1", 32)])
        values = np.multiply(blocks["codes"], blocks["scale"][..., None], dtype=np.float32).reshape(tensor.shape)
    else:
        values = tensor.floats()
    if not np.isfinite(values).all():
        raise ModelError(f"{tensor.file}: tensor {tensor.name} holds a value that is not finite")
    return np.asarray(values, np.float32)


def _read_peft(folder: Path) -> Lora:
    file = folder / PEFT_CONFIG
    if not file.exists() and (folder / "config.json").exists():
        raise ModelError(f"{folder} is a whole model, with no {PEFT_CONFIG}; load a merged fine-tune as the model")
    settings = read_json(file)
    for name, value in settings.items():
        known = name in _IGNORED_SETTINGS or name in _PeftConfig.__struct_fields__
        if not known and value and value not in _ALLOWED_VALUES.get(name, ()):
            raise _unsupported_setting(file, name, value)
    if "peft_type" not in settings:
        raise ModelError(f"{file} has no peft_type; an adapter must be saved by peft, or be a GGUF file")
    config = validate(file, settings, _PeftConfig)
    if not (folder / PEFT_WEIGHTS).exists() and (folder / PEFT_PICKLE).exists():
        raise ModelError(
            f"{folder} holds {PEFT_PICKLE}, and pickled weights are not read; save the adapter as {PEFT_WEIGHTS}"
        )
    _check_size(folder / PEFT_WEIGHTS)
    modules, copies, factors = {}, {}, []
    for tensor in safetensors.read_header(folder / PEFT_WEIGHTS):
        if match := _PEFT_COPY.fullmatch(tensor.name):
            copies[safetensors.text_model_name(match[1])] = tensor
        else:
            factors.append(tensor)
    for name, (a, b) in _pairs(factors, _PEFT_TENSOR).items():
        rank = _for_module(file, config.rank_pattern, name, config.r)
        if rank != a.shape[0]:
            raise ModelError(f"{file} gives {name} the rank {rank}, but its tensors have the rank {a.shape[0]}")
        alpha = _for_module(file, config.alpha_pattern, name, config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        modules[safetensors.text_model_name(name)] = LoraModule(a, b, scale)
    return Lora(folder, modules, copies=copies)


def _for_module(file: Path, patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """As in peft, the first pattern that matches the last parts of the module's name decides."""
    try:
        matching = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, default)
    except (re.error, OverflowError, RecursionError) as error:
        raise ModelError(f"{file}: a key of rank_pattern or alpha_pattern is no regular expression: {error}") from None


def _read_gguf(file: Path) -> Lora:
    _check_size(file)
    if file.suffix == ".safetensors" or not file.is_file():
        raise ModelError(f"{file} is not an adapter; name a GGUF file, or the folder that holds {PEFT_CONFIG}")
    metadata, tensors = gguf.read_header(file)
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise ModelError(f"{file} is not a LoRA adapter: its general.type is not adapter, or its adapter.type not lora")
    for key, value in metadata.items():
        if key.startswith("adapter.") and key not in _GGUF_KEYS and value:
            raise _unsupported_setting(file, key, value)
    alpha = validate(file, {"lora_alpha": metadata.get("adapter.lora.alpha", 0)}, _PeftConfig).lora_alpha
    architecture = str(metadata.get("general.architecture"))
    if (names := architecture_names(architecture)) is None:
        raise ModelError(f"{file}: the architecture {architecture!r} is not supported")
    modules = {
        module_name(stored, names): LoraModule(a, b, alpha / a.shape[0] if alpha else 1)  # This is llama.cpp's rule.
        for stored, (a, b) in _pairs(tensors, _GGUF_TENSOR).items()
    }
    return Lora(file, modules, names.architecture, names.interleaved_rope)


def _unsupported_setting(file: Path, name: str, value: object) -> ModelError:
    method = f" ({_METHODS[name]})" if name in _METHODS else ""
    setting = f"{name}={json.dumps(value)[:80]}{method}"
    return ModelError(f"{file}: {setting} is not supported; {MERGE_ADVICE}")


def _check_size(file: Path) -> None:
    if (size := file.stat().st_size) > MAX_ADAPTER_BYTES:
        raise ModelError(f"{file} has {format_size(size)}; an adapter may have {format_size(MAX_ADAPTER_BYTES)}")


def _pairs(tensors: Iterable[TensorInfo], pattern: re.Pattern[str]) -> dict[str, tuple[TensorInfo, TensorInfo]]:
    """Returns each module's two factors, by its stored name."""
    factors: defaultdict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for tensor in tensors:
        where = f"{tensor.file}: tensor {tensor.name}"
        if not (match := pattern.fullmatch(tensor.name)) or len(tensor.shape) != 2:
            others = "embeddings, biases, norms, experts or whole weights"
            raise ModelError(f"{where} is not a LoRA factor of a linear layer; an adapter cannot change {others}")
        if tensor.type not in (*FLOAT_TYPES, "Q8_0"):
            raise ModelError(f"{where} has the type {tensor.type}; supported: {', '.join(FLOAT_TYPES)}, Q8_0")
        factors[match[1]][match[2].lower()] = tensor
    for name, pair in factors.items():
        where = f"{next(iter(pair.values())).file}: {name}"
        if len(pair) != 2 or pair["a"].shape[0] != pair["b"].shape[1]:
            raise ModelError(f"{where} needs two LoRA factors of the same rank")
        if not 0 < (rank := pair["a"].shape[0]) <= MAX_RANK:
            raise ModelError(f"{where} has the rank {rank}; a rank must be from 1 to {MAX_RANK}")
    return {name: (pair["a"], pair["b"]) for name, pair in factors.items()}
