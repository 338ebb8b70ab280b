"""Reads a Hugging Face model folder. Headers are parsed here because numpy lacks bfloat16."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import (
    MODEL_DEFAULT_FIELDS,
    Checkpoint,
    JsonObject,
    read_json,
    read_json_as,
    validate,
)
from stoker.models.families import DECODERS, VISION_CONFIGS
from stoker.models.families.vision.config import CONNECTOR, VISION, VISION_ENCODER
from stoker.models.formats.mlx import usual_name
from stoker.models.formats.quantized.fields import ELEMENT_BYTES
from stoker.models.formats.quantized.methods import join_quantized
from stoker.models.formats.quantized.settings import is_mlx, read_settings
from stoker.models.formats.safetensors_files import (
    INDEX,
    SHARD_GLOB,
    SINGLE,
    candidate_weight_sets,
    explain_other_weights,
)
from stoker.models.tensors import MAX_HEADER_BYTES, QUANT_BLOCKS, TensorInfo
from stoker.protocol.sampling import SAMPLER_FIELDS

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")  # peft's and mlx-lm's
_TEXT_TYPES = {outer: name for name, family in DECODERS.items() for outer in family.multimodal}
_INHERITED_KEYS = ("tie_word_embeddings",)
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)(language|text)_model\.")
_VISION_PREFIX = re.compile(r"^(model\.)?(vision_tower(\.vision_model)?|vision_model|vision_embedder|visual)(?=\.)")
_CONNECTOR_PREFIX = re.compile(r"^(model\.)?(multi_modal_projector|connector|embed_vision)(?=\.)")
_UNUSED_PREFIX = re.compile(
    r"(model\.)?(visual|(vision|audio)_tower|vision_embedder|embed_(vision|audio)|multi_modal_projector)\."
)

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class _EndTokens(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _Vocabulary(_EndTokens, kw_only=True):
    vocab_size: Annotated[int, msgspec.Meta(ge=1)]


_SAMPLING = [(name, SAMPLER_FIELDS[name] | None, None) for name in MODEL_DEFAULT_FIELDS]
_Generation: Any = msgspec.defstruct("_Generation", [("do_sample", bool | None, None), *_SAMPLING], bases=(_EndTokens,))


class _AddedToken(msgspec.Struct):
    content: str
    id: int = -1


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


class _TokenizerConfig(msgspec.Struct):
    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] = {}


def read_safetensors(folder: Path) -> Checkpoint:
    names = {file.name for file in folder.iterdir() if file.exists()}
    check_no_adapter(folder, names)
    file = folder / "config.json"
    whole = read_json(file)
    if other := explain_other_weights(names):
        raise ModelError(f"{folder} {other}")
    chosen, *others = candidate_weight_sets(folder, names)
    if others:
        firsts = f"{chosen[0]} and {others[0][0]}"
        raise ModelError(f"{folder} holds several sets of weights, and no {INDEX} chooses between {firsts}")
    files = [folder / name for name in chosen]
    config, tensors = extract_text_model(whole, [tensor for shard in files for tensor in read_header(shard)])
    unsupported = ""
    try:
        tensors = join_quantized(
            tensors, read_settings(config | {key: value for key, value in whole.items() if value is not None})
        )
    except ValueError as error:
        unsupported = str(error)
    return folder_checkpoint(
        *(folder, file, config, whole, {}),
        format="mlx" if is_mlx(whole) else "safetensors",
        weight_files=tuple(files),
        tensors={usual_name(name): tensor for name, tensor in tensors.items()},
        unsupported=unsupported,
    )


def holds_safetensors(folder: Path) -> bool:
    return (folder / INDEX).exists() or (folder / SINGLE).exists() or any(folder.glob(SHARD_GLOB))


def check_no_adapter(model: object, files: Collection[str]) -> None:
    """transformers applies an adapter that lies beside a model, so the base weights alone are another model."""
    if name := next((name for name in _ADAPTER_FILES if name in files), None):
        raise ModelError(
            f"{model} holds the adapter {name}, so it is not a plain model. Use a folder without that file as the "
            "model, and give an adapter from peft with --lora. One from mlx-lm must be merged with mlx_lm.fuse"
        )


def extract_text_model(whole: JsonObject, tensors: list[TensorInfo]) -> tuple[JsonObject, dict[str, TensorInfo]]:
    """Returns a text-only checkpoint's config and tensors. A supported vision encoder is kept under `VISION`."""
    outer_type = str(whole.get("model_type"))
    text_type = _TEXT_TYPES.get(outer_type)
    has_vision = outer_type in VISION_CONFIGS
    named = {}
    for tensor in tensors:
        name = tensor.name
        if has_vision:
            name = _CONNECTOR_PREFIX.sub(CONNECTOR, _VISION_PREFIX.sub(VISION_ENCODER, name))
        if not _UNUSED_PREFIX.match(name):
            named[text_model_name(name)] = tensor
    config = dict(whole)
    if isinstance(inner := whole.get("text_config"), dict):
        family = DECODERS.get(str(inner.get("model_type", text_type)))
        inherited = {key: whole[key] for key in _INHERITED_KEYS if key in whole}
        config = {"model_type": text_type, **(family.text_config_defaults if family else {}), **inherited, **inner}
        if text_type is None:  # an unknown outer model may change what its text model does, so it must be refused
            config["model_type"] = outer_type
        if has_vision and "vision_config" in whole and any(name.startswith(VISION_ENCODER) for name in named):
            config[VISION] = {key: value for key, value in whole.items() if key != "text_config"}
    embedding = named.get("model.embed_tokens.weight")
    if embedding and embedding.shape:
        config.setdefault("vocab_size", embedding.shape[0])
    return config, named


def text_model_name(name: str) -> str:
    """Returns the name that a multimodal model's tensor or module has in its text model."""
    return _TEXT_PREFIX.sub("", name)


def folder_checkpoint(
    folder: Path, config_file: Path, config: JsonObject, whole: JsonObject, generation: JsonObject, **fields: Any
) -> Checkpoint:
    """Adds the folder's end tokens and sampling defaults to `fields`. `config` is the text model's part of `whole`.

    `generation` is used if the folder has no generation_config.json.
    """
    vocabulary = validate(config_file, config, _Vocabulary)
    outer = validate(config_file, whole, _EndTokens)
    if (generation_file := folder / "generation_config.json").exists():
        sampling = read_json_as(generation_file, _Generation)
    else:
        sampling = validate(config_file, generation, _Generation)

    family = DECODERS.get(str(config.get("model_type")))
    end_tokens = _tokenizer_end_tokens(folder, family.end_texts if family else ())
    for ids in (vocabulary.eos_token_id, outer.eos_token_id, sampling.eos_token_id):
        end_tokens.update([ids] if isinstance(ids, int) else ids or [])

    defaults = {name: value for name in MODEL_DEFAULT_FIELDS if (value := getattr(sampling, name)) is not None}
    if sampling.do_sample is False:
        defaults["temperature"] = 0.0

    return Checkpoint(
        path=folder,
        config=config,
        stored_config=whole,
        vocab_size=vocabulary.vocab_size,
        end_tokens=frozenset(token for token in end_tokens if 0 <= token < vocabulary.vocab_size),
        sampling_defaults=defaults,
        config_file=config_file,
        **fields,
    )


def _tokenizer_end_tokens(folder: Path, family_texts: tuple[str, ...]) -> set[int]:
    """Fine-tunes often name their end-of-turn token only here."""
    config = read_json_as(folder / "tokenizer_config.json", _TokenizerConfig)
    named = config.eos_token or read_json_as(folder / "special_tokens_map.json", _TokenizerConfig).eos_token
    eos_token = named.content if isinstance(named, _AddedToken) else named
    return added_token_ids(folder, set(filter(None, (*family_texts, eos_token))), config)


def added_token_ids(folder: Path, texts: set[str], config: _TokenizerConfig | None = None) -> set[int]:
    """Returns the ids of those of the `texts` that the folder's tokenizer has as added tokens."""
    config = config or read_json_as(folder / "tokenizer_config.json", _TokenizerConfig)
    listed = {token for token, added in config.added_tokens_decoder.items() if added.content in texts}
    if len(listed) >= len(texts):
        return listed
    added_tokens = read_json_as(folder / "tokenizer.json", _TokenizerFile).added_tokens  # complete, but slow to read
    return listed | {added.id for added in added_tokens if added.content in texts}


def read_header(file: Path) -> list[TensorInfo]:
    file_size = file.stat().st_size
    with file.open("rb") as stream:
        data_start = 8 + int.from_bytes(stream.read(8), "little")
        if data_start > min(file_size, MAX_HEADER_BYTES):
            raise ModelError(f"{file} is truncated, or is not a safetensors file")
        header = stream.read(data_start - 8)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(raw[name], type=_Entry) for name in raw if name != "__metadata__"}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} has a damaged header: {error}") from None
    tensors = [TensorInfo(name, e.dtype, e.shape, file, data_start + e.data_offsets[0]) for name, e in entries.items()]
    for tensor, entry in zip(tensors, entries.values(), strict=True):
        tensor.check_within(file_size)
        start, end = entry.data_offsets
        size = tensor.size if tensor.type in QUANT_BLOCKS else end - start
        if tensor.type in ELEMENT_BYTES:
            size = ELEMENT_BYTES[tensor.type] * math.prod(tensor.shape)
        if size != end - start:
            raise ModelError(f"{file} has a damaged header: the shape and type of {tensor.name} do not give its size")
        if (last := data_start + end) > file_size:
            raise ModelError(f"{file} is truncated: it has {file_size:,} bytes, but {tensor.name} ends at {last:,}")
    return tensors
