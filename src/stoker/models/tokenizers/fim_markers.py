"""Finds a vocabulary's fill-in-the-middle tokens."""

from collections.abc import Mapping
from typing import NamedTuple


class FimMarkers(NamedTuple):
    style: str
    prefix: int
    suffix: int
    middle: int | None
    repository: int | None
    file: int | None
    ends: frozenset[int]  # each of these ends the middle


class _Spelling(NamedTuple):
    style: str
    prefix: str
    suffix: str
    middle: str | None
    repository: str | None = None
    file: str | None = None
    ends: tuple[str, ...] = ()


_BAR, _LOW = "\uff5c", "\u2581"
_SPELLINGS = (
    _Spelling(
        "qwen",
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"),
        ends=("<|endoftext|>", "<|fim_pad|>", "<|file_separator|>"),  # the last is CodeGemma's
    ),
    _Spelling(
        "starcoder",
        *("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"),
        ends=("<|endoftext|>", "<fim_pad>"),
    ),
    _Spelling("starcoder", "<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends=("<|endoftext|>", "<fim-pad>")),
    _Spelling(
        "deepseek",
        f"<{_BAR}fim{_LOW}begin{_BAR}>",
        f"<{_BAR}fim{_LOW}hole{_BAR}>",
        f"<{_BAR}fim{_LOW}end{_BAR}>",
        ends=(f"<{_BAR}end{_LOW}of{_LOW}sentence{_BAR}>", "<|EOT|>"),
    ),
    _Spelling("codellama", f"{_LOW}<PRE>", f"{_LOW}<SUF>", f"{_LOW}<MID>", ends=(f"{_LOW}<EOT>",)),
    _Spelling("codestral", "[PREFIX]", "[SUFFIX]", None, ends=("[MIDDLE]",)),
)


def find_fim_markers(pieces: Mapping[int, str], declared: Mapping[str, int]) -> FimMarkers | None:
    """`declared` holds the checkpoint's own ids by role. Known spellings take precedence, since they give the style."""
    named = {role: pieces[token] for role, token in declared.items() if token in pieces}
    spellings = list(_SPELLINGS)
    if named.keys() >= {"prefix", "suffix", "middle"}:
        ends = (named.pop("pad"),) if "pad" in named else ()
        spellings.append(_Spelling("declared", **named, ends=ends))

    wanted = {text for spelling in spellings for text in _texts(spelling)}
    ids: dict[str | None, int] = {piece: token for token, piece in pieces.items() if piece in wanted}
    for spelling in spellings:
        style, prefix, suffix, middle, repository, file, _ = spelling
        if prefix in ids and suffix in ids and (middle is None or middle in ids):
            found = frozenset(ids[text] for text in _texts(spelling) if text in ids)
            optional = ids.get(middle), ids.get(repository), ids.get(file)
            return FimMarkers(style, ids[prefix], ids[suffix], *optional, found)
    return None


def _texts(spelling: _Spelling) -> list[str]:
    markers = spelling.prefix, spelling.suffix, spelling.middle, spelling.repository, spelling.file
    return [text for text in (*markers, *spelling.ends) if text]
