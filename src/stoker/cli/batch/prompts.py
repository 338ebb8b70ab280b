"""A prompt with places for a row's cells. It is parsed once, so a cell's text is never read as a template."""

import re
from collections.abc import Mapping

from stoker.errors import RequestError

_BRACES = re.compile(r'(\{\{|\}\}|\{[^{}"\n]*\}|[{}])')


class PromptTemplate:
    """`{name}` is the cell of that column. As in Python's format strings, a doubled brace is a literal one."""

    def __init__(self, text: str) -> None:
        self._texts = [""]  # There is one before each column, and one at the end.
        self.columns: list[str] = []
        for index, piece in enumerate(_BRACES.split(text)):
            if index % 2 == 0:
                self._texts[-1] += piece
            elif piece in ("{{", "}}"):
                self._texts[-1] += piece[0]
            elif name := piece[1:-1].strip():
                self.columns.append(name)
                self._texts.append("")
            else:
                raise RequestError("it has a brace that encloses no column; write {{ or }} for a brace", param="prompt")
        if not self.columns:
            raise RequestError("it names no column; write one in single braces, as in {text}", param="prompt")

    def fill(self, cells: Mapping[str, str]) -> str:
        first, *others = self._texts
        return first + "".join(cells[name] + text for name, text in zip(self.columns, others, strict=True))
