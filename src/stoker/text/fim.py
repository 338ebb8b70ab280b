"""Builds fill-in-the-middle (FIM) prompts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from stoker.errors import RequestError

Mode = Literal["psm", "spm"]

# Editors send no such names. These defaults and the separator are those of llama.cpp's server.
_REPOSITORY, _CURRENT_FILE, _CHUNK_FILE = "myproject", "filename", "tmp"
_SEPARATOR = "\n\n--- snippet ---\n\n"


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
