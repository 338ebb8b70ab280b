import re
import socket
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

from stoker import Reply
from stoker.cli.verbs import app
from stoker.options import EngineOptions
from stoker.tasks.turns.store import open_store
from stoker.wire.frontend_link import FrontendLink
from tests.cli.commands import STOKER, error_line, run, run_here


def test_generate_prints_the_answer_as_text_or_json(small_model_path):
    arguments = ("generate", small_model_path, "--max-tokens", 7)
    text = run(*arguments, "What is the capital of France?")
    assert "Paris" in text.stdout
    assert text.stderr == "stoker: the reply was cut after 7 tokens, by --max-tokens\n"
    piped = run_here(*arguments, "--json", input="What is the capital of France?\r\n")
    assert Reply.from_json(piped.stdout).text + "\n" == text.stdout


def test_a_flag_is_also_read_from_the_environment(owl, monkeypatch):
    monkeypatch.setenv("STOKER_CONTEXT", "64")
    result = run_here("generate", owl, "--threads", 1, input="word " * 99)
    assert "maximum context length is 64 tokens" in error_line(result)


@pytest.mark.parametrize("verb", ["serve", "chat", "generate", "doctor", "bench", "engine"])
def test_every_verb_has_every_engine_option(verb):
    usage = run_here(verb, "--help").stdout
    absent = [name for name in EngineOptions.__struct_fields__ if f"--{name.replace('_', '-')} " not in usage]
    assert absent == ([] if verb == "serve" else ["engines", "listen"])


def test_the_manual_has_every_verb_and_flag():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for verb, command in typer.main.get_command(app).commands.items():
        flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        assert f"stoker {verb}" in manual
        assert flags <= set(re.findall(r"--[\w-]+", manual))


def test_help_imports_nothing_slow():
    imported = set(re.findall(r"\| +(\w+)\n", run("--help", PYTHONPROFILEIMPORTTIME="1").stderr))
    assert "typer" in imported
    assert not imported & {"asyncio", "huggingface_hub", "numpy", "psutil", "rich", "starlette", "tokenizers", "zmq"}


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("serve model --kv-memory lots", "--kv-memory"),
        ("serve model --port 70000", "--port"),
        ("generate model Hi --max-token 3", "--max-tokens"),
        ("generate", "MODEL"),
        ("chat model Hello", "--resume"),
        ("launch vim", "opencode"),
        ("launch", "AGENT"),
        ("pull", "MODEL"),
        ("list all", "all"),
        ("doctor --weights q3", "--weights"),
        ("bench model --workload slow", "--workload"),
        ("engine model", "--connect"),
        ("sessions", "stoker sessions --help"),
        ("serv", "serve"),
    ],
)
def test_a_wrong_command_line_is_a_one_line_error(command, named):
    assert named in error_line(run_here(*command.split()), status=2)


def test_deleting_sessions_continues_after_an_unknown_one():
    first, last = (open_store().create().id for _ in range(2))
    assert "no session sess_0" in error_line(run_here("sessions", "delete", first, "sess_0", first, last))
    assert not {first, last} & {info.id for info in open_store().recent()}


@pytest.mark.parametrize("verb", [("generate", "Hi"), ("serve", "--port", "0")], ids=lambda verb: verb[0])
@pytest.mark.parametrize("content", [None, b"GGUF\x03\0\0\0\x01"], ids=["missing", "truncated"])
def test_a_bad_model_is_a_one_line_error_that_names_the_file(tmp_path, verb, content):
    file = tmp_path / "owl.gguf"
    if content:
        file.write_bytes(content)
    assert str(file) in error_line(run(verb[0], file, *verb[1:]))


def test_a_port_in_use_is_a_one_line_error(owl):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in error_line(run("serve", owl, "--port", port))


def test_the_engine_alone_registers_with_another_frontend(owl):
    with tempfile.TemporaryDirectory() as folder:
        link = FrontendLink(Path(folder))
        command = [*STOKER, "engine", owl, "--connect", link.address, "--context", "96"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as engine:

            def check():
                assert engine.poll() is None

            try:
                registration = link.accept(check)
            finally:
                engine.terminate()
                link.close()
    assert (registration.max_model_len, registration.instance_id) == (96, "owl")


def test_version():
    assert run_here("--version").stdout == f"stoker {version('stoker')}\n"


def test_bench_reports_each_workload_or_why_it_was_skipped(owl):
    result = run_here("bench", owl, "--repeats", 1, "--context", 100, "--threads", 1)
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert list(lines) == ["long", "prefill", "decode", "batch16", "deep"]
    assert float(lines["decode"].split()[0]) > 0
    assert lines["deep"] == "skipped: it needs a context of 4129 tokens"
    assert lines["long"] == "skipped: it needs a context of 8001 tokens"


def test_bench_measures_a_long_prompt(owl):
    result = run_here("bench", owl, "--workload", "long", "--repeats", 1, "--context", 8001, "--threads", 1)
    name, rate, rest = result.stdout.split(maxsplit=2)
    assert (name, rest) == ("long", "tokens/s   1 x (8000 in, 1 out)\n")
    assert float(rate) > 0
