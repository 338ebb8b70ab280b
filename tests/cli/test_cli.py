import os
import socket
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from stoker import Reply
from stoker.options import EngineOptions
from stoker.wire.frontend_link import FrontendLink

STOKER = [sys.executable, "-m", "stoker"]


def run(*arguments, **environment):
    command = [*STOKER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)


def error_line(result):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_generate_prints_the_answer_as_text_or_json(small_model_path):
    arguments = ("generate", small_model_path, "What is the capital of France?", "--max-tokens", 12)
    text = run(*arguments).stdout
    assert "Paris" in text
    assert Reply.from_json(run(*arguments, "--json").stdout).text + "\n" == text


def test_a_flag_is_also_read_from_the_environment(small_model_path):
    result = run("generate", small_model_path, "word " * 99, STOKER_CONTEXT="64")
    assert "maximum context length is 64 tokens" in error_line(result)


@pytest.mark.parametrize("verb", ["serve", "generate", "engine"])
def test_every_verb_has_every_engine_option(verb):
    usage = run(verb, "--help").stdout
    assert [name for name in EngineOptions.__struct_fields__ if f"--{name.replace('_', '-')} " not in usage] == []


def test_a_bad_option_names_its_flag():
    result = run("serve", "model", "--kv-memory", "lots")
    assert result.returncode == 2
    assert "--kv-memory" in result.stderr


@pytest.mark.parametrize("verb", [("generate", "Hi"), ("serve", "--port", "0")], ids=lambda verb: verb[0])
@pytest.mark.parametrize("content", [None, b"GGUF\x03\0\0\0\x01"], ids=["missing", "truncated"])
def test_a_bad_model_is_one_line_that_names_the_file(tmp_path, verb, content):
    file = tmp_path / "owl.gguf"
    if content:
        file.write_bytes(content)
    assert str(file) in error_line(run(verb[0], file, *verb[1:]))


def test_a_port_in_use_is_one_line(small_model_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in error_line(run("serve", small_model_path, "--port", port))


def test_the_engine_alone_registers_with_another_frontend(small_model_path):
    with tempfile.TemporaryDirectory() as folder:
        link = FrontendLink(Path(folder))
        command = [*STOKER, "engine", small_model_path, "--connect", link.address, "--context", "96"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as engine:

            def check():
                assert engine.poll() is None

            try:
                registration = link.accept(check)
            finally:
                engine.terminate()
                link.close()
    assert (registration.max_model_len, registration.instance_id) == (96, small_model_path.name)


def test_version():
    assert run("--version").stdout == f"stoker {version('stoker')}\n"


def test_bench_reports_each_workload_or_why_it_was_skipped(small_model_path):
    result = run("bench", small_model_path, "--repeats", 1, "--context", 100)
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert list(lines) == ["prefill", "decode", "batch16", "deep"]
    assert float(lines["decode"].split()[0]) > 0
    assert lines["deep"] == "skipped: it needs a context of 4129 tokens"
