"""Writing to a terminal, which text from a model, a file or a server must not steer."""

import re
import sys
from collections.abc import Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Control characters are spelled out, but for tabs and newlines. A carriage return is dropped."""
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def text_of(message: dict[str, Any]) -> str:
    """Of a stored message, whose pictures would be megabytes of base64."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "[image]") for part in content)


def note(message: str) -> None:
    print("stoker:", harmless(re.sub(r"\s*\n\s*", " ", message)), file=sys.stderr)


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    """Never cut or wrapped, so that a name can be copied, or piped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(harmless("  ".join(map(str.ljust, row, widths))).rstrip())
