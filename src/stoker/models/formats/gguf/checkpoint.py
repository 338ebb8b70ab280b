"""A GGUF model, in one file or split over several."""

import re
from pathlib import Path
from typing import Any

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.formats.gguf.config import gguf_config
from stoker.models.formats.gguf.header import read_header
from stoker.models.tensors import TensorInfo

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A GGUF file has room for one end token of each kind, and converters often leave out the end of a turn.
_END_TEXTS = {
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|eot|>", "<|return|>", "<|call|>", "<|flush|>",
    "<|calls|>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[",
}  # fmt: skip
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def read_gguf(file: Path) -> Checkpoint:
    metadata, tensors = _read_parts(file)
    architecture, tokens = metadata.get("general.architecture"), metadata.get("tokenizer.ggml.tokens")
    if not isinstance(architecture, str):
        raise ModelError(f"{file} names no architecture")
    if not isinstance(tokens, list) or not tokens or not isinstance(tokens[0], str):
        raise ModelError(f"{file} holds no tokenizer, so it is not a language model")

    config, unsupported = gguf_config(metadata, tensors)
    end_tokens = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    # Where <|return|> or <|flush|> ends a reply, <|end|> only ends one of its messages.
    texts = _END_TEXTS - {"<|end|>"} if "<|return|>" in tokens or "<|flush|>" in tokens else _END_TEXTS
    end_tokens += [token for token, text in enumerate(tokens) if text in texts]
    sampling = _translate(metadata, "general.sampling", _SAMPLING_KEYS)
    return Checkpoint(
        path=file,
        format="gguf",
        config=config,
        tensors=tensors,
        metadata=metadata,
        vocab_size=len(tokens),
        end_tokens=frozenset(token for token in end_tokens if isinstance(token, int) and 0 <= token < len(tokens)),
        sampling_defaults={name: value for name, value in sampling.items() if isinstance(value, int | float)},
        weight_files=tuple(gguf_parts(file, metadata)),
        unsupported=unsupported,
    )


def _translate(metadata: dict[str, Any], prefix: str, names: dict[str, str]) -> dict[str, Any]:
    return {ours: metadata[key] for theirs, ours in names.items() if (key := f"{prefix}.{theirs}") in metadata}


def gguf_parts(file: Path, metadata: dict[str, Any]) -> list[Path]:
    """All files of a model, in order, from any one of them and its metadata."""
    count = metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return [file]
    name = _SPLIT_NAME.fullmatch(file.name)
    if not name or int(name[3]) != count:
        raise ModelError(f"{file} is one of {count} parts, which must be named like x-00001-of-{count:05}.gguf")
    return [file.with_name(f"{name[1]}-{part:05}-of-{name[3]}.gguf") for part in range(1, count + 1)]


def _read_parts(file: Path) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The first part holds the metadata."""
    given = read_header(file)
    parts = [given if part == file else read_header(part) for part in gguf_parts(file, given[0])]
    return parts[0][0], {tensor.name: tensor for _, tensors in parts for tensor in tensors}
