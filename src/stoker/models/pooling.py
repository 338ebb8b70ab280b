"""Reads how a model embeds or reranks from its sentence-transformers files."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, read_json, read_json_as, validate
from stoker.models.families import ENCODERS
from stoker.models.families.numbers import Size

Mode = Literal["cls", "max", "mean", "lasttoken"]

_PIPELINES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
# Older files have a flag for each mode. Their vectors are concatenated in this order.
_MODE_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "lasttoken": "lasttoken"}


@dataclass(frozen=True, kw_only=True)
class Pooling:
    task: Literal["embed", "rerank"]
    dimensions: int  # 1 for a cross-encoder
    max_tokens: int  # with the tokenizer's special tokens
    modes: tuple[Mode, ...] = ("cls",)  # their vectors are concatenated
    normalize: bool = False
    lower_case: bool = False  # whether text is lower-cased before tokenizing
    prompt: str = ""  # a prefix for every text


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Config(msgspec.Struct):
    hidden_size: Size = 768
    max_position_embeddings: Size = 512
    id2label: dict[str, Any] | None = None  # absent if there are two labels


class _TextSettings(msgspec.Struct):
    max_seq_length: Size | None = None
    model_max_length: Annotated[float, msgspec.Meta(ge=1)] | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _Modes(msgspec.Struct):
    pooling_mode: Mode | Annotated[tuple[Mode, ...], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


def read_pooling(checkpoint: Checkpoint) -> Pooling | None:
    """Returns None for a model that generates text."""
    folder = checkpoint.path
    if checkpoint.format == "gguf":
        # A decoder that was trained to embed would otherwise be served for chat, and generate nonsense.
        if checkpoint.gguf_value("pooling_type") or "bert" in checkpoint.metadata["general.architecture"]:
            problem = f"{checkpoint.path} is made to embed or rerank, which is not supported from GGUF"
            raise ModelError(f"{problem}; use the model's original repository, in safetensors")
        return None
    encoder = ENCODERS.get(checkpoint.model_type)
    modules = _read_modules(folder / "modules.json")
    if not modules and not encoder:
        return None
    kinds = [module.type.rpartition(".")[2] for module in modules]
    config = checkpoint.parse_config(_Config)
    hidden_size, positions = config.hidden_size, config.max_position_embeddings
    if encoder:
        with suppress(ModelError):  # loading the model reports it
            parsed = checkpoint.parse_config(encoder)
            hidden_size, positions = parsed.hidden_size, parsed.max_context
    texts = read_json_as(folder / "sentence_bert_config.json", _TextSettings)
    prompts = read_json_as(folder / "config_sentence_transformers.json", _TextSettings)
    tokenizer = read_json_as(folder / "tokenizer_config.json", _TextSettings)
    common: dict[str, Any] = {
        "max_tokens": int(min(positions, texts.max_seq_length or tokenizer.model_max_length or positions)),
        "lower_case": texts.do_lower_case,
        "prompt": prompts.prompts.get(prompts.default_prompt_name or "") or "",
    }
    if "ForSequenceClassification" in str(checkpoint.config.get("architectures")) and kinds in ([], ["Transformer"]):
        if len(config.id2label or ()) != 1:
            raise ModelError(f"{checkpoint.config_file}: id2label must have one label, which is a reranker's score")
        return Pooling(task="rerank", dimensions=1, **common)
    if modules and (kinds not in _PIPELINES or modules[0].path):
        raise ModelError(
            f"{folder / 'modules.json'}: the modules {', '.join(kinds)} are not supported; "
            "supported: a Transformer in the model's own folder, Pooling, and optionally Normalize"
        )
    modes = _read_modes(folder / modules[1].path / "config.json", common["prompt"]) if modules else ("mean",)
    dimensions = len(modes) * hidden_size
    return Pooling(task="embed", dimensions=dimensions, modes=modes, normalize="Normalize" in kinds, **common)


def _read_modes(file: Path, prompt: str) -> tuple[Mode, ...]:
    content = read_json(file)
    flags = {key.removeprefix("pooling_mode_") for key, on in content.items() if on and key.startswith("pooling_mode_")}
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if flag in flags] + sorted(flags - set(_MODE_FLAGS))
    modes = validate(file, {"pooling_mode": flagged or None} | content, _Modes)
    if prompt and not modes.include_prompt:
        raise ModelError(f"{file}: include_prompt must be true for a model with a default prompt")
    return (modes.pooling_mode,) if isinstance(modes.pooling_mode, str) else modes.pooling_mode or ("mean",)


def _read_modules(file: Path) -> list[_Module]:
    try:
        return msgspec.json.decode(file.read_bytes().decode("utf-8-sig"), type=list[_Module])
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{file} cannot be read: {error}") from None
