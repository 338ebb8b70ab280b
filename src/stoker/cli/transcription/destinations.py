"""Decides where each transcript goes, so that a mistake shows before the model loads."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from stoker.errors import RequestError

Format = Literal["text", "srt", "vtt", "json"]
STANDARD_STREAM = "-"

_SUFFIXES: dict[Format, str] = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}
_FORMATS = {suffix: format for format, suffix in _SUFFIXES.items()}


def plan_destinations(
    files: Sequence[str], output: str | None, format: Format | None
) -> tuple[Format, dict[str, Path | None]]:
    """Returns the format, and each input's output file. None stands for standard output."""
    format, destinations = _plan(list(dict.fromkeys(files)), output, format)
    for file, path in destinations.items():
        if path and file != STANDARD_STREAM and path.is_file() and Path(file).exists() and path.samefile(file):
            raise _refusal(f"{path} is the recording itself")
    return format, destinations


def _plan(files: Sequence[str], output: str | None, format: Format | None) -> tuple[Format, dict[str, Path | None]]:
    if output is None or output == STANDARD_STREAM:
        if len(files) > 1 and format in ("srt", "vtt"):
            raise _refusal("each input needs a subtitle file of its own; name a folder")
        return format or "text", dict.fromkeys(files)
    path = Path(output)
    named = _FORMATS.get(path.suffix.lower())
    if path.is_dir() or output.endswith(("/", os.sep)) or (len(files) > 1 and not (named or path.exists())):
        return format or "text", _in_folder(files, path, _SUFFIXES[format or "text"])
    if len(files) > 1:
        raise _refusal("several inputs need a folder, which gets a file for each")
    if named and format not in (None, named):
        raise _refusal(f"its name ends in {path.suffix}, but --format is {format}")
    if path.is_file() and not named:  # It may be a recording, as after `-o *.wav`.
        raise _refusal(f"{path} exists, and only a file that ends in {', '.join(_FORMATS)} is replaced")
    if not path.exists():
        _check_writable(path.parent)
    return format or named or "text", {files[0]: path}


def _in_folder(files: Sequence[str], folder: Path, suffix: str) -> dict[str, Path | None]:
    destinations: dict[str, Path | None] = {}
    by_name: dict[str, str] = {}  # Many file systems ignore case.
    for file in files:
        name = ("stdin" if file == STANDARD_STREAM else Path(file).stem) + suffix
        destinations[file] = folder / name
        if (other := by_name.setdefault(name.casefold(), file)) != file:
            raise _refusal(f"{other} and {file} would both be written to {folder / name}")
    folder.mkdir(parents=True, exist_ok=True)
    _check_writable(folder)
    return destinations


def _check_writable(folder: Path) -> None:
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise _refusal(f"{folder} is not a writable folder")


def _refusal(message: str) -> RequestError:
    return RequestError(message, param="output")
