"""Reads a CSV file as spreadsheets and people save it, and writes rows that no spreadsheet takes for formulas."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from stoker.batches.lines import MAX_LINE_LENGTH, LineError, check_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # A file with one column may leave any of the others unquoted.
_MAX_TITLE_LINES = 20
_UNMATCHED_QUOTES = "unmatched_quotes"
_NUMBER = re.compile(r"[-+][0-9.,]*[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?%?")
# A spreadsheet may skip white space and control characters first, and may convert full-width signs.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")


class TableRow(NamedTuple):
    line: int  # where it starts
    cells: list[str]  # one for each column
    error: str | None = None


def column_key(name: str) -> str:
    """Names that differ only in case, spacing or Unicode form are the same column."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Table:
    """The header is the first row that has every column in `needed`. That also decides the delimiter."""

    def __init__(self, open_lines: Callable[[], Iterator[str]], needed: Sequence[str]) -> None:
        csv.field_size_limit(MAX_LINE_LENGTH)
        self._open_lines = open_lines
        starts = {delimiter: self._first_rows(delimiter) for delimiter in (_NO_DELIMITER, *_DELIMITERS)}
        rows = [(row, delimiter) for delimiter, first_rows in starts.items() for row in first_rows]
        if not rows:
            first = next(self._read(","), TableRow(1, []))
            raise LineError(first.line, first.error or "The file is empty")
        rows.sort(key=lambda one: (one[0].line, -len(one[0].cells)))
        wanted = set(map(column_key, needed))
        header, self.delimiter = max(rows, key=lambda one: len(wanted & set(map(column_key, one[0].cells))))
        self.header_line = header.line
        self.title_lines = [row.line for row in starts[self.delimiter] if row.line < header.line]
        self.columns = [name.strip() for name in header.cells]
        self.positions = {name: self._position(name) for name in needed}

    def rows(self) -> Iterator[TableRow]:
        """Skips empty rows. Raises if a fault leaves it unclear where the later rows begin."""
        width = len(self.columns)
        for line, cells, error in self._read(self.delimiter):
            if line <= self.header_line:
                continue
            if any(map(str.strip, cells[width:])):
                advice = f"a cell that holds {self.delimiter!r} needs quotes"
                error = f"The row has {len(cells)} cells, but the header has {width}; {advice}"
            yield TableRow(line, cells[:width] + [""] * (width - len(cells)), error)

    def _position(self, name: str) -> int:
        exact = [index for index, column in enumerate(self.columns) if column == name]
        found = exact or [index for index, column in enumerate(self.columns) if column_key(column) == column_key(name)]
        if len(found) > 1:
            raise LineError(self.header_line, f"The header has the column {name!r} {len(found)} times; rename one")
        if not found:
            names = ", ".join(repr(column[:40]) for column in self.columns[:20])
            message = f"The header has no column {name!r}, only {names}. If this line is data, add a header above it"
            raise LineError(self.header_line, message, param="prompt")
        return found[0]

    def _first_rows(self, delimiter: str) -> list[TableRow]:
        rows = []
        try:
            for row in islice(self._read(delimiter), _MAX_TITLE_LINES + 1):
                rows.append(row)
        except LineError as error:  # Quotes may not match because this is the wrong delimiter.
            if error.code != _UNMATCHED_QUOTES:
                raise
        return [row for row in rows if not row.error]

    def _read(self, delimiter: str) -> Iterator[TableRow]:
        lines = (check_text(line, number) for number, line in enumerate(self._open_lines(), 1))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            line = reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise LineError(
                        line, f"A cell is over {MAX_LINE_LENGTH >> 20} MiB, or lacks its closing quote"
                    ) from None
                message = "The row's quotes do not match; a cell with a quote must be quoted, and that quote doubled"
                if reader.line_num > line:
                    raise LineError(line, message, code=_UNMATCHED_QUOTES) from None
                yield TableRow(line, [], message)
            else:
                if any(map(str.strip, cells)):
                    yield TableRow(line, cells)


def csv_line(cells: Iterable[str], delimiter: str = ",") -> bytes:
    line, texts = io.StringIO(), list(map(_as_text, cells))
    # A spreadsheet may also split at the other delimiters, and a formula could then start inside an unquoted cell.
    risky = any(_FORMULA.match(piece) for text in texts for piece in re.split(r"[,;\t]", text)[1:])
    csv.writer(line, delimiter=delimiter, quoting=csv.QUOTE_ALL if risky else csv.QUOTE_MINIMAL).writerow(texts)
    return line.getvalue().encode()


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell.strip(" ")) else cell
