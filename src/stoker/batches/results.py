"""A job's output file, with a journal that lets the job go on after a crash at any point.

A result is appended to the output, and then its input line, size and checksum to the journal. So the output is never
parsed. It is valid as far as it matches the journal, and whatever follows is moved aside: it is the remains of a crash,
or something that a user has added.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.errors import StokerError

JOURNAL = "journal"
_RECORD = np.dtype([("line", "<u8"), ("size", "<u4"), ("failed", "u1"), ("checksum", "<u8")])
_HEADER_LINE = 0
_JSON_OPENING = b'{"'  # An output without a header is JSON Lines.
_Records = NDArray[Any]


class Result(NamedTuple):
    data: bytes
    failed: bool = False


class Results:
    """One thread at a time may use it. The caller must hold a lock that keeps other processes away."""

    def __init__(self, output: Path, folder: Path, total: int, header: bytes = b"") -> None:
        """Opens the results so far, out of `total`. The journal is in `folder`. `header` precedes the first result."""
        self._path, self._folder, self._header = output, folder, header
        self._journal_path = folder / JOURNAL
        self.total = total
        self.set_aside: Path | None = None  # This file got the end of the output, which was no result.
        with ExitStack() as files:
            self._output = files.enter_context(closing(_open_for_update(output)))
            records = self._recover()
            self._journal = files.enter_context(closing(_open_for_update(self._journal_path)))
            files.pop_all()
        self.size = int(records["size"].sum())
        self._records = len(records)
        rows = records[records["line"] != _HEADER_LINE]
        self._recovered = np.sort(rows["line"])
        self.done, self.failed = len(rows), int(rows["failed"].sum())

    def close(self) -> None:
        self._output.close()
        self._journal.close()

    def was_done(self, line: int) -> bool:
        """Returns whether an earlier run wrote this line's result."""
        index = self._recovered.searchsorted(np.uint64(line))
        return bool(index < len(self._recovered) and self._recovered[index] == line)

    def add(self, line: int, result: Result) -> None:
        if self._header and not self._records:
            self._append(_HEADER_LINE, Result(self._header))
        self._append(line, result)
        self.done += 1
        self.failed += result.failed

    def failed_lines(self) -> NDArray[np.uint64]:
        records = self._read_journal()
        return np.sort(records["line"][records["failed"] != 0])

    def in_order(self) -> Iterator[Result]:
        """Yields the results in the order of their input lines."""
        records = self._read_journal()
        ends = records["size"].cumsum()
        for index in records["line"].argsort():
            line, size, failed, checksum = records[index].item()
            self._output.seek(int(ends[index]) - size)
            if _checksum(line, result := Result(self._output.read(size), bool(failed))) != checksum:
                raise self._changed()
            yield result

    def sort_and_close(self) -> None:
        """Replaces the output by one in the order of the input. The journal is left as it is: see `_recover`."""
        lines = self._read_journal()["line"]
        sync(self._output)
        sync(self._journal)
        written = os.fstat(self._output.fileno())
        if not os.path.samestat(written, self._path.stat()):  # An editor may have saved a part of it under its name.
            raise self._changed()
        if (lines[:-1] < lines[1:]).all():
            for _ in self.in_order():  # This checks each result.
                pass
            self.close()
            return
        scratch = self._folder / "sorted"
        with scratch.open("wb") as file:
            scratch.chmod(stat.S_IMODE(written.st_mode))
            file.writelines(result.data for result in self.in_order())
            sync(file)
        self.close()  # Windows cannot replace an open file.
        scratch.replace(self._path)

    def _changed(self) -> StokerError:
        return StokerError(f"{self._path} has been changed since its results were written")

    def _append(self, line: int, result: Result) -> None:
        """Each write is at a known place, so one that follows a failed write overwrites what that left."""
        record = (line, len(result.data), result.failed, _checksum(line, result))
        _write_at(self._output, self.size, result.data)
        _write_at(self._journal, self._records * _RECORD.itemsize, np.array(record, _RECORD).tobytes())
        self.size += len(result.data)
        self._records += 1

    def _read_journal(self) -> _Records:
        data = self._journal_path.read_bytes() if self._journal_path.exists() else b""
        records = np.frombuffer(data, _RECORD, len(data) // _RECORD.itemsize)
        empty = np.flatnonzero(records["size"] == 0)  # A power cut can leave zeros at the end.
        return records[: empty[0]] if len(empty) else records

    def _recover(self) -> _Records:
        """Cuts the output and the journal to what they agree on. A finished job's output may have been sorted."""
        records = self._read_journal()
        complete = len(records) == self.total + bool(self._header)
        orders = [records, records[records["line"].argsort()]] if complete else [records]
        matches = [match for match in map(self._matching, orders) if match is not None]
        valid = max(matches, key=len, default=None)
        size = 0 if valid is None else int(valid["size"].sum())
        excess = self._output.seek(0, os.SEEK_END) - size
        if valid is None or (excess and not self._may_be_torn(len(valid))):
            raise self._changed()
        scratch = self._folder / "journal.new"
        with scratch.open("wb") as file:
            file.write(valid.tobytes())
            sync(file)
        scratch.replace(self._journal_path)
        if excess:
            self.set_aside = self._folder / "removed"
            self._output.seek(size)
            with self.set_aside.open("ab") as file:
                shutil.copyfileobj(self._output, file)
            self._output.truncate(size)
        return valid

    def _may_be_torn(self, valid_records: int) -> bool:
        """Returns whether a crash can have left what follows the valid records."""
        if valid_records:
            return valid_records < self.total + bool(self._header)
        opening = self._header or _JSON_OPENING
        self._output.seek(0)
        return opening.startswith(self._output.read(len(opening)).rstrip(b"\0"))

    def _matching(self, records: _Records) -> _Records | None:
        """Returns the records before the output's end, or None if it holds something else than they describe."""
        self._output.seek(0)
        for index, record in enumerate(records):
            line, size, failed, checksum = record.item()
            data = self._output.read(size)
            if _checksum(line, Result(data, failed)) != checksum:
                return records[:index] if len(data) < size or b"\0" in data else None
        return records


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _checksum(line: int, result: Result) -> int:
    return xxhash.xxh3_64_intdigest(result.data, seed=2 * line + result.failed)


def _open_for_update(file: Path) -> IO[bytes]:
    file.open("ab").close()
    return file.open("r+b", buffering=0)


def _write_at(file: IO[bytes], offset: int, data: bytes) -> None:
    try:
        file.seek(offset)
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        error.filename = file.name
        raise
