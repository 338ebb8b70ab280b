"""A job's output after a crash at any byte, and the runner."""

import asyncio
from contextlib import closing

import pytest

from stoker.batches.requests import BatchRequest
from stoker.batches.results import JOURNAL, Result, Results
from stoker.batches.runner import run_rows
from stoker.errors import StokerError

HEADER = b"head\r\n"
ROWS = {5: Result(b'"e\ne"\r\n'), 2: Result(b"bb\r\n", failed=True), 3: Result(b"c\r\n")}
SORTED = HEADER + b"".join(ROWS[line].data for line in sorted(ROWS))


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def write(folder, *, sort=True):
    """Returns the lines that it had to write."""
    with closing(Results(folder / "out", folder, len(ROWS), HEADER)) as results:
        missing = [line for line in ROWS if not results.was_done(line)]
        for line in missing:
            results.add(line, ROWS[line])
        assert (results.done, results.failed, list(results.failed_lines())) == (3, 1, [2])
        if sort:
            results.sort_and_close()
    return missing


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("zeros", [False, True])
def test_either_file_may_end_anywhere(tmp_path, sort, zeros):
    """A kill leaves the journal behind the output, and a power cut may also leave it ahead, or leave zeros."""
    write(tmp_path, sort=sort)
    output, journal = (tmp_path / "out").read_bytes(), (tmp_path / JOURNAL).read_bytes()
    whole_records = range(0, len(journal) + 1, len(journal) // 4)
    journal_ends = [len(journal)] if sort else whole_records if zeros else [0, 30, len(journal) - 1, len(journal)]
    for output_end in range(len(output) + 1):
        for journal_end in journal_ends:
            (tmp_path / "out").write_bytes(output[:output_end].ljust(len(output) * zeros, b"\0"))
            (tmp_path / JOURNAL).write_bytes(journal[:journal_end].ljust(len(journal) * zeros, b"\0"))
            write(tmp_path)
            assert (tmp_path / "out").read_bytes() == SORTED
            assert write(tmp_path) == []


def test_only_a_torn_row_is_written_again(tmp_path):
    write(tmp_path, sort=False)
    (tmp_path / "out").write_bytes((tmp_path / "out").read_bytes()[:-1])
    assert write(tmp_path) == [3]


@pytest.mark.parametrize("changed", [SORTED.replace(b"bb", b"bx"), SORTED + b"mine", b"mine", b"\xef\xbb\xbf" + SORTED])
def test_a_changed_output_is_refused_and_kept(tmp_path, changed):
    write(tmp_path)
    (tmp_path / "out").write_bytes(changed)
    with pytest.raises(StokerError, match="has been changed"):
        write(tmp_path)
    assert (tmp_path / "out").read_bytes() == changed


@pytest.mark.parametrize("name", ["out", "saved"])
def test_an_output_that_is_saved_over_during_the_job_is_not_called_finished(tmp_path, name):
    with closing(Results(tmp_path / "out", tmp_path, 1)) as results:
        results.add(1, Result(b"{}\n"))
        (tmp_path / name).write_bytes(b"mine")
        (tmp_path / name).replace(tmp_path / "out")
        with pytest.raises(StokerError, match="has been changed"):
            results.sort_and_close()
    assert (tmp_path / "out").read_bytes() == b"mine"


def test_a_slow_row_holds_back_no_result_and_rows_are_read_only_as_they_start(tmp_path):
    read = []

    def rows():
        for line in range(1, 101):
            read.append(line)
            yield BatchRequest(line, None)

    async def answer(row):
        assert len(read) - results.done <= 4
        while row.line == 1 and results.done < 99:
            await asyncio.sleep(0.001)
        return Result(b"%d\n" % row.line)

    with closing(Results(tmp_path / "out", tmp_path, 100)) as results:
        asyncio.run(run_rows(rows(), answer, results, 4))
        assert (tmp_path / "out").read_bytes().split()[-1] == b"1"
        results.sort_and_close()
    assert list(map(int, (tmp_path / "out").read_bytes().split())) == read
