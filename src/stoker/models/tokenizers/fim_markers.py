"""Finds a vocabulary's fill-in-the-middle tokens."""

from collections.abc import Mapping
from typing import NamedTuple


class FimMarkers(NamedTuple):
    style: str
    prefix: int
    suffix: int
    middle: int | None = None
    repository: int | None = None
    file: int | None = None
    ends: frozenset[int] = frozenset()  # each of these ends the middle


class _Spelling(NamedTuple):
    style: str
    markers: tuple[str, ...]  # in the order of `_ROLES`; a vocabulary must have the first three that are listed
    ends: tuple[str, ...]


_ROLES = ("prefix", "suffix", "middle", "repository", "file")
_BAR, _LOW = "\uff5c", "\u2581"
_SPELLINGS = (
    _Spelling(
        "qwen",
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"),
        ends=("<|endoftext|>", "<|fim_pad|>", "<|file_separator|>"),  # the last is CodeGemma's
    ),
    _Spelling(
        "starcoder",
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"),
        ends=("<|endoftext|>", "<fim_pad>"),
    ),
    _Spelling("starcoder", ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"), ends=("<|endoftext|>", "<fim-pad>")),
    _Spelling(
        "deepseek",
        (f"<{_BAR}fim{_LOW}begin{_BAR}>", f"<{_BAR}fim{_LOW}hole{_BAR}>", f"<{_BAR}fim{_LOW}end{_BAR}>"),
        ends=(f"<{_BAR}end{_LOW}of{_LOW}sentence{_BAR}>", "<|EOT|>"),
    ),
    _Spelling("codellama", (f"{_LOW}<PRE>", f"{_LOW}<SUF>", f"{_LOW}<MID>"), ends=(f"{_LOW}<EOT>",)),
    _Spelling("codestral", ("[PREFIX]", "[SUFFIX]"), ends=("[MIDDLE]",)),
)


def find_fim_markers(pieces: Mapping[int, str], declared: Mapping[str, int]) -> FimMarkers | None:
    """`declared` holds the checkpoint's own ids by role. Known spellings take precedence, since they give the style."""
    named = {role: pieces.get(token, "") for role, token in declared.items()}
    own = _Spelling("declared", tuple(named.get(role, "") for role in _ROLES), ends=(named.get("pad", ""),))
    spellings = [*_SPELLINGS, own]
    wanted = {text for spelling in spellings for text in spelling.markers + spelling.ends if text}
    ids = {piece: token for token, piece in pieces.items() if piece in wanted}
    for style, markers, ends in spellings:
        if all(text in ids for text in markers[:3]):
            by_role = {role: ids[text] for role, text in zip(_ROLES, markers, strict=False) if text in ids}
            return FimMarkers(style, **by_role, ends=frozenset(ids[text] for text in markers + ends if text in ids))
    return None
