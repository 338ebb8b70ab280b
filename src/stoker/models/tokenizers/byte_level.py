"""Byte-level BPE, whose vocabulary spells printable bytes as themselves, and the others as U+0100 onwards."""

from collections.abc import Iterable
from typing import Any

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_LETTER_OF = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + rank) for rank, byte in enumerate(sorted(set(range(0x100)) - _PRINTABLE))
}
BYTE_OF = {letter: byte for byte, letter in _LETTER_OF.items()}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_LETTER_OF)


def byte_level_spec(patterns: Iterable[str], merges: list[Any], *, ignore_merges: bool) -> dict[str, Any]:
    """Returns a tokenizer.json without a vocabulary. With `ignore_merges`, a word that is a token skips the merges."""
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": merges, "ignore_merges": ignore_merges},
        "decoder": to_bytes,
    }
