"""A Hugging Face model folder. The headers are read directly, because numpy has no type for bfloat16."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint, Format, read_json
from stoker.models.multimodal import text_half
from stoker.models.tensors import TensorInfo

_INDEX = "model.safetensors.index.json"

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _Vocabulary(_Ends, kw_only=True):
    vocab_size: Annotated[int, msgspec.Meta(ge=1)]


class _Generation(_Ends):
    do_sample: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0, le=2)] | None = None


class _AddedToken(msgspec.Struct):
    content: str
    id: int = -1


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


class _TokenizerConfig(msgspec.Struct):
    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] = {}


def read_safetensors(folder: Path) -> Checkpoint:
    whole, files = read_json(folder / "config.json"), _weight_files(folder)
    config, tensors = text_half(whole, [tensor for file in files for tensor in _read_header(file)])
    by_mlx = isinstance(quantization := whole.get("quantization"), dict) and "group_size" in quantization
    kind: Format = "mlx" if by_mlx else "safetensors"
    return folder_checkpoint(folder, kind, config, whole, weight_files=tuple(files), tensors=tensors)


def holds_safetensors(folder: Path) -> bool:
    return (folder / _INDEX).exists() or (folder / "model.safetensors").exists()


def folder_checkpoint(
    folder: Path,
    kind: Format,
    config: dict[str, Any],
    whole: dict[str, Any],
    *,
    weight_files: tuple[Path, ...],
    tensors: dict[str, TensorInfo] | None = None,
    metadata: dict[str, Any] | None = None,
    described_by: Path | None = None,
    generation: dict[str, Any] | None = None,
) -> Checkpoint:
    """Add what the folder says of ends and sampling. `config` is the text model's part of the `whole` one.

    `generation` stands in for a generation_config.json that is not there.
    """
    config_file, generation_file = described_by or folder / "config.json", folder / "generation_config.json"
    vocabulary: _Vocabulary = convert(config_file, config, _Vocabulary)
    outer: _Ends = convert(config_file, whole, _Ends)
    sampling: _Generation = (
        _read(generation_file, _Generation)
        if generation_file.exists()
        else convert(config_file, generation or {}, _Generation)
    )

    end_tokens = _tokenizer_end_tokens(folder)
    for ids in (vocabulary.eos_token_id, outer.eos_token_id, sampling.eos_token_id):
        end_tokens.update([ids] if isinstance(ids, int) else ids or [])

    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: value for name in names if (value := getattr(sampling, name)) is not None}
    if sampling.do_sample is False:
        defaults["temperature"] = 0.0

    return Checkpoint(
        path=folder,
        format=kind,
        config=config,
        tensors=tensors or {},
        metadata=metadata or {},
        vocab_size=vocabulary.vocab_size,
        end_tokens=frozenset(token for token in end_tokens if 0 <= token < vocabulary.vocab_size),
        sampling_defaults=defaults,
        weight_files=weight_files,
        described_by=described_by,
    )


def _read(file: Path, schema: type) -> Any:
    return convert(file, read_json(file, required=False), schema)


def convert(file: Path, content: dict[str, Any], schema: type) -> Any:
    try:
        return msgspec.convert(content, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise ModelError(f"{file}: {error}") from None


def _tokenizer_end_tokens(folder: Path) -> set[int]:
    """Fine-tunes often name their end-of-turn token only here."""
    config: _TokenizerConfig = _read(folder / "tokenizer_config.json", _TokenizerConfig)
    named = config.eos_token or _read(folder / "special_tokens_map.json", _TokenizerConfig).eos_token
    if not (text := named.content if isinstance(named, _AddedToken) else named):
        return set()
    listed = {token for token, added in config.added_tokens_decoder.items() if added.content == text}
    # tokenizer.json always has the ids, but takes much longer to read.
    return listed or {t.id for t in _read(folder / "tokenizer.json", _TokenizerFile).added_tokens if t.content == text}


def _weight_files(folder: Path) -> list[Path]:
    if (index := folder / _INDEX).exists():
        return [folder / name for name in sorted(set(_read(index, _Index).weight_map.values()))]
    return [folder / "model.safetensors"]


def _read_header(file: Path) -> list[TensorInfo]:
    file_size = file.stat().st_size
    with file.open("rb") as stream:
        data_start = 8 + int.from_bytes(stream.read(8), "little")
        if data_start > file_size:
            raise ModelError(f"{file} is truncated, or is not a safetensors file")
        header = stream.read(data_start - 8)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(raw[name], type=_Entry) for name in raw if name != "__metadata__"}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} has a damaged header: {error}") from None
    tensors = [TensorInfo(name, e.dtype, e.shape, file, data_start + e.data_offsets[0]) for name, e in entries.items()]
    for tensor in tensors:
        tensor.check_within(file_size)
    return tensors
