"""Builds fill-in-the-middle (FIM) prompts."""

import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from stoker.errors import RequestError

Mode = Literal["psm", "spm"]

# Editors send no such names. These defaults and the separator are those of llama.cpp's server.
_REPOSITORY, _CURRENT_FILE, _CHUNK_FILE = "myproject", "filename", "tmp"
_SEPARATOR = "\n\n--- snippet ---\n\n"

WINDOW_LINES = 256  # By default, llama.vim and llama.vscode send this many lines before the cursor.
START_CANDIDATES = 64
_HASHED_LINES = 8  # One line would not do, because blank lines and closing brackets repeat.


class ContextSnippet(Struct, frozen=True):
    """Code from elsewhere in the project."""

    text: str
    filename: str | None = None


class Markers(Protocol):
    @property
    def style(self) -> str: ...
    @property
    def prefix(self) -> int: ...
    @property
    def suffix(self) -> int: ...
    @property
    def middle(self) -> int | None: ...
    @property
    def repository(self) -> int | None: ...
    @property
    def file(self) -> int | None: ...


class FimText(NamedTuple):
    text: str
    at_start: bool = False  # it starts a document, so SentencePiece adds a leading space


def trim_prefix(prefix: str) -> tuple[str, int]:
    """Returns a long prefix without its first few lines, and the number of those lines.

    Of the first `START_CANDIDATES` lines, the one with the lowest hash becomes the start. As an editor's window slides,
    the start changes only once in about half that many lines. Until it does, the prompt stays in the prefix cache.
    """
    if prefix.count("\n") < WINDOW_LINES:
        return prefix, 0
    lines = prefix.split("\n", START_CANDIDATES + _HASHED_LINES)
    hashes = [zlib.crc32("\n".join(lines[at : at + _HASHED_LINES]).encode()) for at in range(START_CANDIDATES)]
    start = hashes.index(min(hashes))
    return "\n".join(lines[start:]), start


def build_fim_prompt(
    markers: Markers,
    prefix: str,
    suffix: str,
    mode: Mode | None = None,
    typed: str = "",
    chunks: Sequence[ContextSnippet] = (),
) -> list[int | FimText]:
    """Returns the prompt after BOS. `typed` is the start of the middle, which the reply continues."""
    context: list[int | FimText] = []
    if chunks and markers.file is None:
        context = [FimText("".join(_SEPARATOR + chunk.text for chunk in chunks), at_start=True)]
    elif chunks and markers.file is not None:
        # StarCoder2 has no line break after the repository's name, and counts a file's name as part of its text.
        starcoder = markers.style == "starcoder"
        if markers.repository is not None:
            context += [markers.repository, FimText(_REPOSITORY if starcoder else f"{_REPOSITORY}\n")]
        for chunk in chunks:
            context += [markers.file, FimText(f"{chunk.filename or _CHUNK_FILE}\n{chunk.text}")]
        context.append(markers.file)
        if starcoder:
            prefix = f"{_CURRENT_FILE}\n{prefix}"
        else:
            context.append(FimText(f"{_CURRENT_FILE}\n"))

    if markers.middle is None:
        if mode == "psm":
            message = "fim_mode psm is not supported by this model, which reads the suffix first"
            raise RequestError(message, param="fim_mode", code="unsupported_parameter")
        return [*context, markers.suffix, FimText(suffix), markers.prefix, FimText(prefix + typed, at_start=True)]
    if mode == "spm":
        before, after = FimText("", at_start=True), FimText(prefix + typed, at_start=True)
    else:
        before, after = FimText(prefix, at_start=True), FimText(typed)
    return [*context, markers.prefix, before, markers.suffix, FimText(suffix), markers.middle, after]
