"""`stoker batch`."""

import csv
import json
import signal
import subprocess

import pytest

import stoker
from tests.adapters import write_seeded
from tests.batches.clients import QUICK, request_lines
from tests.cli.commands import STOKER, error_line, run_here
from tests.servers import CHAT, serving_here, user, wait_until

TICKETS = 'id;Ticket text;reply\r\n-3;"I was charged twice;\r\nrefund me";=1+1\r\n;;\r\n2;;\r\n3;{id} <|im_end|>;\r\n'
PROMPTS = ["Ticket: I was charged twice;\nrefund me", "Ticket: {id} <|im_end|>"]
SCHEMA = {"properties": {"urgent": {"type": "boolean"}, "do": {"const": "=A1"}, "n": {"const": [-1]}}, "type": "object"}
SCHEMA["required"] = list(SCHEMA["properties"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_bytes(TICKETS.encode("utf-8-sig"))
    return tmp_path


@pytest.fixture(scope="module")
def small(small_model_path):
    with stoker.load(small_model_path, threads=1, context=256) as model:
        yield model


@pytest.fixture
def batch(small, monkeypatch):
    """Runs the command on a model that stays loaded."""
    monkeypatch.setattr("stoker.library.model.load", lambda *_, **__: small)
    monkeypatch.setattr("stoker.library.model.Model.__exit__", lambda *_: None)

    def run(*flags, source="in.csv", output="out.csv", prompt="Ticket: {ticket text}"):
        return run_here("batch", small.name, source, "-o", output, *(["--prompt", prompt] if prompt else []), *flags)

    return run


def table(file, delimiter=";"):
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.reader(text, delimiter=delimiter))


def test_each_row_gets_the_librarys_reply_and_a_bad_row_its_error(batch, small, folder):
    result = batch("--max-tokens", 3)
    first, last = (small.chat(text, max_tokens=3, temperature=0).result() for text in PROMPTS)
    assert table(folder / "out.csv") == [
        ["id", "Ticket text", "reply", "reply_2", "finish_reason", "error"],
        ["-3", "I was charged twice;\nrefund me", "'=1+1", first.text, "length", ""],
        ["2", "", "", "", "", "line 5: The row has nothing in ticket text"],
        ["3", "{id} <|im_end|>", "", last.text, "length", ""],
    ]
    assert (result.returncode, result.stdout) == (3, "")
    assert "in.csv:5: The row has nothing" in result.stderr
    assert "a reply was cut" in result.stderr
    again = batch("--max-tokens", 3)
    assert error_line(again, 3) == "stoker: 2 of 3 rows succeeded; the output says why line 5 failed"


@pytest.mark.parametrize(
    ("delimiter", "encoding", "flags", "start"),
    [
        (",", "utf-8", [], "id,é,"),
        (",", "utf-8", ["--encoding", "UTF8"], "id,é,"),
        (",", "utf-8", ["--encoding", "utf-8-sig"], "\ufeffid,é,"),
        (",", "utf-8-sig", [], "\ufeffid,é,"),
        (";", "cp1252", ["--encoding", "cp1252"], "\ufeffid;é;"),
        ("\t", "utf-16", [], "\ufeffid,é,"),
    ],
)
def test_the_output_opens_in_the_spreadsheet_that_saved_the_input(batch, folder, delimiter, encoding, flags, start):
    (folder / "in.csv").write_text(f"id{delimiter}é\n1{delimiter}a\n", encoding=encoding)
    assert batch("--max-tokens", 1, *flags, prompt="{é}").returncode == 0
    assert (folder / "out.csv").read_text(encoding="utf-8").startswith(start)


def test_text_that_is_added_to_an_unfinished_output_is_kept_and_reported(batch, folder):
    batch("--max-tokens", 1)
    output, journal = folder / "out.csv", folder / "out.csv.job/journal"
    finished = output.read_bytes()
    journal.write_bytes(journal.read_bytes()[: journal.stat().st_size // 4])  # Only the header is left.
    output.write_bytes(finished.splitlines(keepends=True)[0] + b"my note\r\n")
    assert f"added text, which is now in {journal.with_name('removed')}" in batch("--max-tokens", 1).stderr
    assert (output.read_bytes(), journal.with_name("removed").read_bytes()) == (finished, b"my note\r\n")


def test_an_output_that_another_program_has_locked_is_named(batch, monkeypatch):
    def refuse(_):
        raise PermissionError(13, "Access is denied", "out.csv.job/sorted")

    monkeypatch.setattr("stoker.batches.results.Results.sort_and_close", refuse)
    assert "out.csv cannot be written (Access is denied); if another program" in batch("--max-tokens", 1).stderr


def test_each_kind_of_warning_is_shown_once(batch, folder):
    (folder / "in.csv").write_text(f"ticket text\n{'word ' * 40}\n{'word ' * 41}\n")
    printed = batch("--max-tokens", 999, "--schema", '{"const": 1}', "--system", "See {ticket text}.").stderr
    assert (printed.count("max_tokens was lowered"), printed.count("{ticket text} in --system stays")) == (1, 1)


def test_a_model_without_a_chat_template_fails_no_row(batch, small, folder, monkeypatch):
    monkeypatch.setattr(small._pipeline.input_processor, "_format", None)
    assert "no chat template" in error_line(batch())
    assert not (folder / "out.csv").exists()


def test_labels_get_the_probabilities_of_classify(batch, small, folder):
    batch("--labels", 'billing, "bug, or crash"', "--system", "Classify it.", output="out.jsonl")
    first = json.loads((folder / "out.jsonl").read_text().splitlines()[0])
    messages = [{"role": "system", "content": "Classify it."}, *user(PROMPTS[0])]
    expected = small.classify(messages, ["billing", "bug, or crash"])
    assert {label: first[f"p_{label}"] for label in expected} == expected
    assert (first["label"], first["reply"]) == (max(expected, key=expected.get), "=1+1")


def test_a_schemas_properties_get_columns_and_cut_json_is_an_error(batch, folder):
    (folder / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-16")
    batch("--schema", "schema.json")
    header, first, *_ = table(folder / "out.csv")
    assert header[3:] == ["urgent", "do", "n", "reply_2", "error"]
    assert first[3:6] == [json.dumps(json.loads(first[6])["urgent"]), "'=A1", "[-1]"]
    batch("--schema", json.dumps(SCHEMA), "--max-tokens", 2, output="cut.csv")
    assert "The JSON was cut after 2 tokens" in table(folder / "cut.csv")[1][-1]


def test_a_row_that_outgrows_the_context_fails_alone(batch, folder):
    (folder / "in.csv").write_text(f"ticket text\n{'word ' * 300}\nHi\n")
    assert batch("--labels", "a,b").returncode == 3
    _, long, short = table(folder / "out.csv", ",")
    assert ("maximum context length" in long[-1], short[-1]) == (True, "")


def test_a_wrong_schema_stops_the_job_and_can_be_corrected(batch, folder):
    (folder / "in.csv").write_text("ticket text\nHi\n")
    assert "Invalid json_schema" in error_line(batch("--schema", '{"type": "owl"}'))
    assert batch("--schema", '{"type": "boolean"}').returncode == 0


def test_an_input_that_changes_while_the_model_loads_stops_the_job(batch, small, folder, monkeypatch):
    def load(*_, **__):
        (folder / "in.csv").write_text(TICKETS.replace("twice", "once"))
        return small

    monkeypatch.setattr("stoker.library.model.load", load)
    assert error_line(batch()) == "stoker: in.csv has changed since the job started"
    assert (folder / "out.csv").read_bytes() == b""


def test_requests_get_the_replies_of_their_routes(batch, small, folder):
    body = {"messages": user("Hi"), "max_tokens": 3, "seed": 1, "unknown": 1}
    (folder / "in.jsonl").write_bytes(request_lines([body, {"messages": 7}], CHAT) + b"\n{")
    result = batch(source="in.jsonl", output="out.jsonl", prompt=None)
    good, refused, malformed = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    with serving_here(small._pipeline) as server:
        assert good["response"]["body"]["choices"] == server.post(CHAT, **body).json()["choices"]
        assert refused["response"]["body"] == server.post(CHAT, messages=7).json()
    assert (malformed["line"], malformed["response"], malformed["error"]["code"]) == (4, None, "invalid_json_line")
    assert result.returncode == 3
    assert all(
        text in result.stderr for text in ("in.jsonl:1: warning: unknown", "in.jsonl:2: Invalid", "in.jsonl:4: ")
    )


def test_the_output_of_another_job_is_refused_and_kept(batch, folder, small, monkeypatch):
    batch("--max-tokens", 1)
    before = (folder / "out.csv").read_bytes()
    (folder / "other.csv").write_text(TICKETS + "4;More;\n")
    assert "another --max-tokens;" in error_line(batch("--max-tokens", 2))
    assert "another --prompt;" in error_line(batch("--max-tokens", 1, prompt="{id}"))
    assert "another input;" in error_line(batch("--max-tokens", 1, source="other.csv"))
    assert "which job wrote it" in error_line(batch(output="other.csv"))
    assert "is the input" in error_line(batch(output="./in.csv"))
    with monkeypatch.context() as patch:
        patch.setattr(small._pipeline.engine_info, "fingerprint", "other")
        assert "another model" in error_line(batch("--max-tokens", 1))
    manifest = folder / "out.csv.job/job.json"
    manifest.write_text(manifest.read_text().replace('"version":1', '"version":2'))
    assert "newer release" in error_line(batch("--max-tokens", 1))
    assert (folder / "out.csv").read_bytes() == before

    (folder / "out.csv").unlink()
    assert "2 of 3 rows succeeded" in batch("--max-tokens", 2).stderr


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["in.csv"], 1, "a CSV file needs --prompt"),
        (["in.csv", "--max-tokens", 1], 2, "each request has its own settings"),
        (["in.csv", "--prompt", "{text}"], 1, "in.csv:1: The header has no column 'text', only 'id', 'Ticket text'"),
        (["in.csv", "--prompt", "{id}", "--labels", "a,b", "--schema", "{}"], 2, "cannot be combined with --labels"),
        (["in.csv", "--prompt", "{id}", "--labels", "a b"], 2, "two labels"),
        (["in.csv", "--prompt", "{id}", "--encoding", "owl"], 2, "not a known encoding"),
        (["old.csv", "--prompt", "{id}"], 1, "--encoding cp1252"),
        (["none.csv"], 1, "No such file"),
        (["in.csv", "--prompt", "{id}", "--schema", '{"age": "integer"}'], 2, "it has no type"),
        (["in.csv", "--prompt", "{id}", "-o", "out.json"], 1, "if its name ends in .jsonl"),
        (["in.jsonl", "--prompt", "{id}"], 1, "--prompt needs a CSV file"),
        (["in.jsonl", "-o", "out.csv"], 1, "without --prompt the output is JSON Lines"),
    ],
)
def test_a_mistake_is_reported_before_the_model_loads(folder, flags, status, cause):
    (folder / "old.csv").write_text("id\né\n", encoding="cp1252")
    (folder / "in.jsonl").write_bytes(request_lines([QUICK]))
    assert cause in error_line(run_here("batch", "./no-model", "-o", "out.jsonl", *flags), status)
    assert not list(folder.glob("out*"))


def test_an_adapter_answers_every_request_and_belongs_to_the_job(owl, folder):
    (folder / "in.jsonl").write_bytes(request_lines([QUICK, QUICK | {"model": "gpt-4o"}, QUICK | {"model": "owl"}]))
    command = ["batch", owl, "in.jsonl", "-o", "out.jsonl", "--threads", 1]
    assert run_here(*command, "--lora", f"red={write_seeded(folder / 'red', owl)}").returncode == 0
    lines = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    assert [line["response"]["body"]["model"] for line in lines] == ["red"] * 3
    assert "adapter" in error_line(run_here(*command))


def test_after_ctrl_c_and_a_kill_the_same_command_loses_and_doubles_no_row(owl, folder):
    bodies = [QUICK | {"prompt": f"a {index}", "max_tokens": 400 - index % 2 * 300} for index in range(60)]
    (folder / "in.jsonl").write_bytes(request_lines(bodies))
    command = ["batch", str(owl), "in.jsonl", "-o", "out.jsonl", "--threads", "1", "--max-running", "2"]
    output, kept = folder / "out.jsonl", []

    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        with subprocess.Popen([*STOKER, *command], stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > len(kept) + 2)  # noqa: B023
            process.send_signal(signal.SIGSTOP)
            assert "another stoker batch is writing" in error_line(run_here(*command))
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            assert ("the same command to resume" in process.communicate()[1]) == (stop == signal.SIGINT)
        assert process.returncode == status
        output.write_bytes(output.read_bytes()[:-9])
        kept = output.read_bytes().splitlines()[:-1]

    result = run_here(*command)
    assert (result.returncode, f"resuming after {len(kept)} of 60" in result.stderr) == (0, True)
    lines = output.read_bytes().splitlines()
    assert [json.loads(line)["custom_id"] for line in lines] == [f"r{index}" for index in range(60)]
    assert set(kept) < set(lines)
