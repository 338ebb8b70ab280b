"""Reads a GGUF model, in one file or split over several."""

import re
from pathlib import Path
from typing import Any

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.formats.gguf.config import gguf_config
from stoker.models.formats.gguf.header import read_header

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# GGUF has keys for only three end tokens, and converters often omit the one that ends a turn.
_END_TEXTS = {
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|eot|>", "<|return|>", "<|call|>", "<|flush|>",
    "<|calls|>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~[",
}  # fmt: skip
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def read_gguf(file: Path) -> Checkpoint:
    given = read_header(file)
    files = gguf_parts(file, given[0])
    headers = [given if part == file else read_header(part) for part in files]
    metadata = headers[0][0]  # only the first part has all of it
    tensors = {tensor.name: tensor for _, listed in headers for tensor in listed}
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(metadata.get("general.architecture"), str):
        raise ModelError(f"{file} names no architecture")
    if not isinstance(tokens, list) or not tokens or not isinstance(tokens[0], str):
        raise ModelError(f"{file} holds no tokenizer, so it is not a language model")

    config, unsupported = gguf_config(metadata, tensors)
    end_tokens = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    # Where <|return|> or <|flush|> ends a reply, <|end|> only ends one of its messages.
    texts = _END_TEXTS - {"<|end|>"} if "<|return|>" in tokens or "<|flush|>" in tokens else _END_TEXTS
    end_tokens += [token for token, text in enumerate(tokens) if text in texts]
    sampling = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    return Checkpoint(
        path=file,
        format="gguf",
        config=config,
        config_file=file,
        tensors=tensors,
        metadata=metadata,
        vocab_size=len(tokens),
        end_tokens=frozenset(token for token in end_tokens if isinstance(token, int) and 0 <= token < len(tokens)),
        sampling_defaults={name: value for name, value in sampling.items() if isinstance(value, int | float)},
        weight_files=tuple(gguf_parts(file, metadata)),
        unsupported=unsupported,
    )


def gguf_parts(file: Path, metadata: dict[str, Any]) -> list[Path]:
    """Returns all files of a model in order, given any one of them and its metadata."""
    count = metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return [file]
    name = _SPLIT_NAME.fullmatch(file.name)
    if not name or int(name[3]) != count:
        raise ModelError(f"{file} is one of {count} parts, which must be named like x-00001-of-{count:05}.gguf")
    return [file.with_name(f"{name[1]}-{part:05}-of-{name[3]}.gguf") for part in range(1, count + 1)]
