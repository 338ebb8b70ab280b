"""Converts the files of Whisper's slow tokenizer to a tokenizer.json. transformers 4 saves only those by default."""

from pathlib import Path
from typing import Any

from stoker.models.checkpoint import read_json
from stoker.models.tokenizers.tokenizer import TOKEN_FLAGS

CLASS_NAME = "WhisperTokenizer"  # A vocab.json does not say how text is split, but the tokenizer's class does.
VOCABULARY = "vocab.json"
_END = "<|endoftext|>"  # Unlike the other control tokens, this one is usually in vocab.json.


def read_whisper_vocabulary(folder: Path) -> dict[str, Any]:
    vocab, added = read_json(folder / VOCABULARY), read_json(folder / "added_tokens.json")
    lines = filter(None, (folder / "merges.txt").read_text(encoding="utf-8-sig").splitlines())
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    if _END in vocab:
        added[_END] = vocab[_END]
    return {
        "version": "1.0",
        "pre_tokenizer": to_bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": [one for one in lines if not one.startswith("#version")]},
        "decoder": to_bytes,
        "added_tokens": [
            {"id": added[text], "content": text, "special": False, **TOKEN_FLAGS}
            for text in sorted(added, key=added.__getitem__)
        ],
    }
