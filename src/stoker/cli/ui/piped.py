"""Text on standard input."""

import json
import re
import select
import sys

from stoker.cli.ui.terminal import note
from stoker.errors import StokerError

_PATIENCE_SECONDS = 2


def message_from(prompt: str | None, stdin: bool | None) -> str:
    """The prompt, the piped text, or one and then the other. `stdin` forces or forbids reading."""
    if prompt == "-":
        prompt, stdin = None, True
    if stdin is None:
        stdin = bool(sys.stdin) and not sys.stdin.isatty() and (not prompt or _has_begun())
    piped = decode(sys.stdin.buffer.read()) if stdin and sys.stdin else ""
    if message := "\n\n".join(part for part in (prompt, piped) if part and not part.isspace()):
        return message
    raise StokerError("there is no message; give PROMPT, or pipe some text in")


def decode(data: bytes) -> str:
    """Windows tools write byte order marks and UTF-16, which JSON's rule for telling encodings apart covers."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        advice = "convert it, as with: iconv -f cp1252 -t utf-8"
        raise StokerError(f"the piped input is not UTF-8 or UTF-16 text; {advice}") from None
    if "\0" in text:
        raise StokerError("the piped input is not UTF-8 or UTF-16 text: it holds NUL bytes")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\n")


def _has_begun() -> bool:
    """A parent process, ssh or a CI job may leave a pipe open and never write to it."""
    if select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        return True
    note(f"nothing was piped in within {_PATIENCE_SECONDS} s; --stdin waits for it, and --no-stdin does not look")
    return False
