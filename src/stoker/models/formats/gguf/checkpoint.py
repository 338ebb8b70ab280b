"""Reads the headers of a GGUF model, which may be split over several files.

The `gguf` package's reader makes numpy views for every string, which takes seconds for a vocabulary.
"""

import logging
import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stoker.errors import ModelError
from stoker.models.checkpoint import MODEL_DEFAULT_FIELDS, Checkpoint
from stoker.models.formats.gguf.files import companion_on_disk
from stoker.models.formats.gguf.ollama_layout import adopt_ollama_layout
from stoker.models.formats.gguf.translation import gguf_config
from stoker.models.tensors import MAX_HEADER_BYTES, TensorInfo
from stoker.protocol.sampling import SAMPLER_FIELDS

log = logging.getLogger(__name__)

# A damaged count can be huge and still lie within the file. The largest vocabularies take about 1.3 million values.
_MAX_VALUES = 1 << 22
_MAX_ENTRIES = 1 << 18  # keys, tensors and arrays, which take longer to read
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}  # the others keep their names
# GGUF has keys for only three end tokens, and converters often omit the one that ends a turn.
_END_TEXTS = {
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|eot|>", "<|return|>", "<|call|>", "<|flush|>",
    "<|calls|>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[",
}  # fmt: skip
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


class _PackedList:
    """Stores a seldom-read list as MessagePack, which shrinks Gemma 4's merges from 45 MB to about 8 MB."""

    def __init__(self, values: list[Any]) -> None:
        self._data = msgspec.msgpack.encode(values)

    def __iter__(self) -> Iterator[Any]:
        return iter(msgspec.msgpack.decode(self._data, type=list))


def read_gguf(file: Path, projector: Path | None = None) -> Checkpoint:
    """Unless `projector` is given, it is looked for beside the model."""
    header = read_header(file)
    headers = [header if part == file else read_header(part) for part in gguf_parts(file, header[0])]
    metadata = headers[0][0]  # only the first part has all of it
    tensors = {tensor.name: tensor for _, stored in headers for tensor in stored}
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(metadata.get("general.architecture"), str):
        raise ModelError(f"{file} names no architecture")
    if metadata.get("general.type") == "adapter":
        raise ModelError(f"{file} is a LoRA adapter; name its base model, and add it with --lora")
    if not isinstance(tokens, list) or not tokens or not isinstance(tokens[0], str):
        raise ModelError(f"{file} holds no tokenizer, so it is not a language model")

    skipped = adopt_ollama_layout(metadata, tensors)
    if isinstance(merges := metadata.get("tokenizer.ggml.merges"), list):
        metadata["tokenizer.ggml.merges"] = _PackedList(merges)
    config, unsupported = gguf_config(metadata, tensors)
    end_tokens = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    end_tokens += listed if isinstance(listed := metadata.get("tokenizer.ggml.eos_token_ids"), list) else []
    # Where <|return|> or <|flush|> ends a reply, <|end|> only ends one of its messages.
    texts = _END_TEXTS - {"<|end|>"} if "<|return|>" in tokens or "<|flush|>" in tokens else _END_TEXTS
    end_tokens += [token for token, text in enumerate(tokens) if text in texts]
    return Checkpoint(
        path=file,
        format="gguf",
        config=config,
        config_file=file,
        tensors=tensors,
        metadata=metadata,
        vocab_size=len(tokens),
        end_tokens=frozenset(token for token in end_tokens if isinstance(token, int) and 0 <= token < len(tokens)),
        sampling_defaults=_sampling_defaults(file, metadata),
        weight_files=tuple(gguf_parts(file, metadata)),
        unsupported=unsupported,
        projector=projector or companion_on_disk(file, "mmproj"),
        mtp_file=companion_on_disk(file, "mtp"),
        skipped_parts=tuple(skipped),
        warnings=tuple(f"its {part} is not used, because it is in Ollama's layout" for part in skipped),
    )


def _sampling_defaults(file: Path, metadata: dict[str, Any]) -> dict[str, float | int]:
    """A GGUF file is hard to edit, so a wrong value does not refuse the model."""
    defaults = {}
    for name in MODEL_DEFAULT_FIELDS:
        if (key := f"general.sampling.{_SAMPLING_KEYS.get(name, name)}") in metadata:
            try:
                defaults[name] = msgspec.convert(metadata[key], SAMPLER_FIELDS[name])
            except msgspec.ValidationError as error:
                log.warning("%s: %s is ignored: %s", file, key, error)
    return defaults


def gguf_parts(file: Path, metadata: dict[str, Any]) -> list[Path]:
    count = metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return [file]
    name = _SPLIT_NAME.fullmatch(file.name)
    if not name or int(name[3]) != count:
        raise ModelError(f"{file} is one of {count} parts, which must be named like x-00001-of-{count:05}.gguf")
    return [file.with_name(f"{name[1]}-{part:05}-of-{name[3]}.gguf") for part in range(1, count + 1)]


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data = data
        self.position = 4
        self._values = self._entries = 0

    def count(self, values: int = 0, entries: int = 0) -> None:
        """Raises before too much is read."""
        self._values += values
        self._entries += entries
        if self._values > _MAX_VALUES or self._entries > _MAX_ENTRIES:
            raise OverflowError

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        self.count(values=count)
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._data, self.position)
        self.position += layout.size
        return values

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        self.count(values=count)
        data, end = self._data, self.position
        limit = min(len(data), MAX_HEADER_BYTES)
        read_length = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            end = start + read_length(data, end)[0]
            if end > limit:
                raise struct.error
            strings.append(data[start:end].decode(errors="replace"))
        self.position = end
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            self.count(entries=count)
            return [self.values(self.number("I"), self.number("Q")) for _ in range(count)]
        return list(self.numbers(_SCALARS[kind], count))


def read_header(file: Path) -> tuple[dict[str, Any], list[TensorInfo]]:
    """Returns one file's keys and tensors, as they are stored."""
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ModelError(f"{file} is not a GGUF file; a model is a .gguf file or a folder with config.json")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                metadata, tensors = _parse(file, _Cursor(data))
            except (struct.error, KeyError, OverflowError, RecursionError):
                raise ModelError(f"{file} is truncated or damaged inside its header") from None
            for tensor in tensors:
                tensor.check_within(len(data))
    return metadata, tensors


def holds_header(start: bytes) -> bool:
    """Whether the start of a file is enough to read its header, or to find that damaged."""
    try:
        if start.startswith(b"GGUF"):
            _parse(Path(), _Cursor(start))
    except (struct.error, KeyError, OverflowError, RecursionError, ModelError) as error:
        return not isinstance(error, struct.error)
    return True


def _parse(file: Path, cursor: _Cursor) -> tuple[dict[str, Any], list[TensorInfo]]:
    if (version := cursor.number("I")) not in (2, 3):
        raise ModelError(f"{file} has GGUF version {version}; only little-endian versions 2 and 3 are supported")
    tensor_count, key_count = cursor.numbers("Q", 2)
    cursor.count(entries=tensor_count + key_count)
    metadata = {}
    for _ in range(key_count):
        (key,) = cursor.strings(1)
        (metadata[key],) = cursor.values(cursor.number("I"), 1)

    entries = []
    for _ in range(tensor_count):
        (name,) = cursor.strings(1)
        shape = cursor.numbers("Q", cursor.number("I"))[::-1]
        type_id = cursor.number("I")
        entries.append((name, _TENSOR_TYPES.get(type_id, f"number {type_id}"), shape, cursor.number("Q")))

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ModelError(f"{file} has an invalid general.alignment")
    start = cursor.position + -cursor.position % alignment
    return metadata, [TensorInfo(name, kind, shape, file, start + offset) for name, kind, shape, offset in entries]
