"""Standard input and output. Text from a model, a file or a server must never control the terminal."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from stoker.errors import StokerError
from stoker.system import stdin_is_ready

_PIPE_TIMEOUT = 2
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def sanitize(text: str) -> str:
    """Escapes control characters, except tabs and newlines. Carriage returns are dropped."""
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def text_of(message: dict[str, Any]) -> str:
    """Returns a stored message's text, without the base64 of its images."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "[image]") for part in content)


def note(message: str) -> None:
    print("stoker:", sanitize(re.sub(r"\s*\n\s*", " ", message)), file=sys.stderr)


def write_text(text: str) -> None:
    """Writes a model's text to standard output at once. A pipe or a file gets it unchanged, in UTF-8."""
    sys.stdout.buffer.write((sanitize(text) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """Never truncates or wraps, so that names can be copied or piped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(sanitize("  ".join(map(str.ljust, row, widths))).rstrip())


def read_message(prompt: str | None, stdin: bool | None) -> str:
    """Joins the prompt and the piped text. `stdin` forces or forbids reading."""
    if prompt == "-":
        prompt = None
        stdin = True
    if stdin is None:
        stdin = bool(sys.stdin) and not sys.stdin.isatty() and (not prompt or _pipe_has_data())
    piped = decode(sys.stdin.buffer.read()) if stdin and sys.stdin else ""
    if message := "\n\n".join(part for part in (prompt, piped) if part and not part.isspace()):
        return message
    raise StokerError("there is no message; give PROMPT, or pipe some text in")


def decode(data: bytes, name: str = "the piped input") -> str:
    """Uses JSON's encoding detection, which covers the byte order marks and UTF-16 that Windows tools write."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        advice = "to convert it, try: iconv -f cp1252 -t utf-8"
        raise StokerError(f"{name} is not UTF-8 or UTF-16 text; {advice}") from None
    if "\0" in text:
        raise StokerError(f"{name} is not UTF-8 or UTF-16 text: it holds NUL bytes")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\n")


def _pipe_has_data() -> bool:
    """A parent process, ssh or a CI job may leave a pipe open and never write to it."""
    if stdin_is_ready(_PIPE_TIMEOUT):
        return True
    note(f"nothing was piped in within {_PIPE_TIMEOUT} s; --stdin waits for it, and --no-stdin ignores it")
    return False
