"""Reads the modules that sentence-transformers applies to a model's output, as `modules.json` lists them."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import FileName, read_json, validate
from stoker.models.families.numbers import Count, Size
from stoker.models.families.text_encoder import Dense, HeadLayer, LayerNorm, LogitScore, Mode

_PIPELINE = re.compile(r"Transformer( LogitScore| Pooling( Dense| LayerNorm)*( Normalize)?)?")
# Older files have a flag for each mode. Their vectors are concatenated in this order.
_MODE_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "lasttoken": "lasttoken"}
_ACTIVATION = r"(?i)^torch\.nn\.(\w+\.)*(Identity|Tanh|ReLU|GELU|SiLU|Sigmoid)\Z"


class Modules(NamedTuple):
    modes: tuple[Mode, ...] = ()  # empty if no module pools
    head: tuple[HeadLayer, ...] = ()
    normalize: bool = False
    scores: bool = False  # whether the last module gives a reranker's logit


class _Module(msgspec.Struct):
    type: str
    path: FileName = ""


class _Modes(msgspec.Struct):
    pooling_mode: Mode | Annotated[tuple[Mode, ...], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    out_features: Size
    bias: bool = True
    activation_function: Annotated[str, msgspec.Meta(pattern=_ACTIVATION)] = "torch.nn.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None
    use_residual: bool = False


class _LogitScore(msgspec.Struct):
    true_token_id: Count
    false_token_id: Count | None = None


def read_modules(folder: Path, prompt: str, vocab_size: int) -> Modules | None:
    """Returns None if the folder lists none. `prompt` is the default one."""
    listed = _read_list(folder / "modules.json")
    if not listed:
        return None
    kinds = [module.type.rpartition(".")[2] for module in listed]
    if not _PIPELINE.fullmatch(" ".join(kinds)) or listed[0].path:
        raise ModelError(
            f"{folder / 'modules.json'}: the modules {', '.join(kinds)} are not supported; supported: a Transformer "
            "in the model's own folder, and then LogitScore, or Pooling, any Dense and LayerNorm, and Normalize"
        )
    modes: tuple[Mode, ...] = ()
    head: list[HeadLayer] = []
    scores = False
    for index, (kind, module) in enumerate(zip(kinds, listed, strict=True)):
        file, weights = (folder / module.path / name for name in ("config.json", "model.safetensors"))
        if kind == "Pooling":
            modes = _read_modes(file, prompt)
        elif kind == "LogitScore":
            ids = validate(file, read_json(file), _LogitScore)
            score = LogitScore("lm_head", vocab_size, ids.true_token_id, ids.false_token_id)
            return Modules(("lasttoken",), (score,), scores=True)
        elif kind == "LayerNorm":
            head.append(LayerNorm(f"{index}.norm", 1e-5, file=weights))
        elif kind == "Dense":
            dense = validate(file, read_json(file), _Dense)
            if dense.use_residual:
                raise ModelError(f"{file}: use_residual must be false")
            scores = dense.module_output_name == "scores"
            if scores and (dense.out_features != 1 or index != len(listed) - 1):
                raise ModelError(f"{file}: a reranker's score must be the one output of its last module")
            activation = dense.activation_function.rpartition(".")[2].lower()
            head.append(Dense(f"{index}.linear", dense.out_features, activation, weights, dense.bias))
    return Modules(modes, tuple(head), "Normalize" in kinds, scores)


def _read_modes(file: Path, prompt: str) -> tuple[Mode, ...]:
    content = read_json(file)
    flags = {key.removeprefix("pooling_mode_") for key, on in content.items() if on and key.startswith("pooling_mode_")}
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if flag in flags] + sorted(flags - set(_MODE_FLAGS))
    modes = validate(file, {"pooling_mode": flagged or None} | content, _Modes)
    if prompt and not modes.include_prompt:
        raise ModelError(f"{file}: include_prompt must be true for a model with a default prompt")
    return (modes.pooling_mode,) if isinstance(modes.pooling_mode, str) else modes.pooling_mode or ("mean",)


def _read_list(file: Path) -> list[_Module]:
    try:
        return msgspec.json.decode(file.read_bytes().decode("utf-8-sig"), type=list[_Module])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{file} cannot be read: {error}") from None
