"""Input files as people save them, and what is written to a CSV."""

import csv
import io
import json
from functools import partial

import pytest

from stoker.batches import lines
from stoker.batches.lines import LineError, read_lines
from stoker.batches.requests import read_requests
from stoker.batches.tables import Table, csv_line
from stoker.cli.batch.prompts import PromptTemplate
from stoker.errors import RequestError

CLEAN = 'id,Ticket text\n1,"café; ""a"", b\nc"\n2,d\n'
CELLS = [["1", 'café; "a", b\nc'], ["2", "d"]]
REQUEST = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "é\u2028"}}


@pytest.fixture
def saved(tmp_path):
    def save(data, encoding=None):
        (tmp_path / "in").write_bytes(data.encode() if isinstance(data, str) else data)
        return partial(read_lines, tmp_path / "in", encoding)

    return save


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        *(f'id{one}Ticket text\n1{one}"café; ""a"", b\nc"\n2{one}d\n' for one in (";", "\t", "|", ", ")),
        'sep=;\n"id";"Ticket text"\n"1";"café; ""a"", b\nc"\n"2";"d"\n',
        "Tickets, 2026\n,\n" + CLEAN,
        "\n" + CLEAN.replace("\n2", "\n\n , \n2") + ",\n",
        CLEAN.replace("Ticket text", " TICKET\u00a0 text "),
        CLEAN.replace("2,d", "2,d,,"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved, data):
    table = Table(saved(data), ["Ticket text"])
    assert (table.positions, [(row.cells, row.error) for row in table.rows()]) == (
        {"Ticket text": 1},
        [(cells, None) for cells in CELLS],
    )


@pytest.mark.parametrize(("saved_as", "named"), [("cp1252", "cp1252"), ("utf-8-sig", "utf-8")])
def test_an_encoding_can_be_named(saved, saved_as, named):
    assert [row.cells for row in Table(saved(CLEAN.encode(saved_as), named), ["id"]).rows()] == CELLS


def test_one_column_needs_no_quotes(saved):
    assert [row.cells for row in Table(saved('text\na, b; c\n"d, e"\n'), ["text"]).rows()] == [["a, b; c"], ["d, e"]]


@pytest.mark.parametrize(
    ("data", "line", "cause"),
    [
        ("", 1, "is empty"),
        ("1,hello\n2,there\n", 1, "no column 'text', only '1', 'hello'"),
        ("\ntext,id,text\n1,2,3\n", 2, "'text' 2 times"),
        ("Title\nid,text\n1,café\n".encode("cp1252"), 3, "encoding"),
        ("id,text\n1,a\n".encode("utf-16")[:-1], 2, "not utf-16"),
        ('id,text\n1,a\n2,"b\n3,c\n', 3, "quotes do not match"),
        ('id,text\n1,"a\n2,"b"\n3,c\n', 2, "quotes do not match"),
        ("id,text\n1," + "a" * 100, 2, "is over"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_line_and_the_cause(saved, monkeypatch, data, line, cause):
    monkeypatch.setattr(lines, "MAX_LINE_LENGTH", 99)
    with pytest.raises(LineError, match=cause) as error:
        list(Table(saved(data), ["text"]).rows())
    assert error.value.line == line


def test_a_bad_row_leaves_the_others_alone(saved):
    rows = list(Table(saved('id,text\n1,"a\nb"\n2,c,d\n3,"e" f\n4\n5,g\n'), ["text"]).rows())
    assert [(row.line, bool(row.error)) for row in rows] == [(2, False), (4, True), (5, True), (6, False), (7, False)]
    assert rows[3].cells == ["4", ""]
    (row,) = Table(saved('text\n"Hello" she said\n'), ["text"]).rows()
    assert row.error == "The row's quotes do not match; a cell with a quote must be quoted, and that quote doubled"


def written(cell):
    ((found, _),) = csv.reader(io.StringIO(csv_line([cell, ""]).decode(), newline=""))
    return found


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\n=1", "\ta", "\ra", "\uff1d1", "-1\n=2"])
def test_a_formula_becomes_text(cell):
    assert written(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-3", "+3", "-3.5", "-3,5", "-.5", "-1e-05", "-12%", "a=1", 'a\r",=1', ""])
def test_numbers_and_other_text_are_unchanged(cell):
    assert written(cell) == cell


@pytest.mark.parametrize(("cell", "delimiter"), [("a;=1+1", ","), ("a\t@b", ","), ("a, =1+1", ";")])
def test_no_other_delimiter_can_start_a_formula(cell, delimiter):
    assert csv_line([cell], delimiter) == f'"{cell}"\r\n'.encode()


def test_a_cell_is_never_read_as_a_template():
    template = PromptTemplate('{{"a": {a}}} { b.c }')
    assert template.fill({"a": "{b.c} {{ 1 + 1 }}", "b.c": "\\1}"}) == '{"a": {b.c} {{ 1 + 1 }}} \\1}'


@pytest.mark.parametrize(
    ("text", "cause"), [("{{ a }}", "single braces"), ('{a} as {"b": 1}', "write {{"), ("{}", "{{")]
)
def test_a_wrong_template_says_how_to_write_braces(text, cause):
    with pytest.raises(RequestError, match=cause):
        PromptTemplate(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requests_read_the_same_however_they_were_saved(saved, encoding):
    (request,) = read_requests(saved(f" \r\n{json.dumps(REQUEST, ensure_ascii=False)}\r\n\r\n".encode(encoding))())
    assert (request.line, request.custom_id, json.loads(request.body)) == (2, "a", REQUEST["body"])


@pytest.mark.parametrize(
    ("line", "code", "param"),
    [
        (b'{"custom_id": "b", ', "invalid_json_line", None),
        (b"[]", "invalid_json_line", None),
        (b'{"body": ' + b"[" * 100_000, "invalid_json_line", None),
        (b'{"custom_id": "caf\xe9"}', "invalid_value", "encoding"),
        (b'{"custom_id": "b", "url": "/v1/completions"}', "missing_required_parameter", "body"),
        ({"custom_id": "a"}, "duplicate_custom_id", "custom_id"),
        ({"custom_id": 7}, "invalid_value", "custom_id"),
        ({"method": "GET"}, "invalid_value", "method"),
        ({"url": "/v1/models/unload"}, "invalid_url", "url"),
        ({"max_tokens": 1}, "unknown_parameter", "max_tokens"),
        ({"body": "text"}, "invalid_value", "body"),
        ({"body": {"stream": True}}, "unsupported_parameter", "stream"),
        ({"body": {"session": {"id": "s"}}}, "unsupported_parameter", "session"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_has_its_own_error(saved, line, code, param):
    line = line if isinstance(line, bytes) else json.dumps(REQUEST | {"custom_id": "b"} | line).encode()
    first, last = (json.dumps(REQUEST | {"custom_id": name}).encode() for name in "ac")
    before, bad, after = read_requests(saved(b"\n".join([first, line, last]))())
    assert (before.error, after.error, bad.line, bad.error.code, bad.error.param) == (None, None, 2, code, param)
