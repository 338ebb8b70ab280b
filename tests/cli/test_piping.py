import os
import signal
import subprocess
import sys

import pytest

from stoker import StokerError
from stoker.cli.ui import terminal
from tests.cli.commands import STOKER, error_line, run_here


@pytest.fixture
def pipe(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(terminal, "_PIPE_TIMEOUT", 0)
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as feed:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield feed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_piped_text_is_the_same_however_it_was_saved(encoding, newline):
    assert terminal.decode("Où?\n\nLà.\n".replace("\n", newline).encode(encoding)) == "Où?\n\nLà."


@pytest.mark.parametrize("data", ["Où est-il?".encode("cp1252"), b"\x7fELF\x02\x01\0\0"])
def test_other_bytes_are_refused(data):
    with pytest.raises(StokerError, match="not UTF-8 or UTF-16"):
        terminal.decode(data)


@pytest.mark.parametrize(
    ("prompt", "stdin", "message"),
    [(None, None, "text"), ("-", None, "text"), ("Sum up:", None, "Sum up:\n\ntext"), ("Hi", False, "Hi")],
)
def test_piped_text_stands_alone_or_follows_the_prompt(pipe, prompt, stdin, message):
    pipe.write(b"text\n")
    pipe.close()
    assert terminal.read_message(prompt, stdin) == message


def test_a_silent_pipe_is_ignored_with_a_note(pipe, capsys):
    assert terminal.read_message("Hi", None) == "Hi"
    assert "--stdin waits" in capsys.readouterr().err


def test_no_message_is_a_one_line_error(owl):
    assert "there is no message" in error_line(run_here("generate", owl, input=" \n"))


def test_a_closed_pipe_ends_it_quietly(owl):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*STOKER, "generate", owl, "--threads", "1"], **streams) as process:
        process.stdin.write("Hi".encode("utf-16"))
        process.stdin.close()
        assert process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait(120)) == (b"", 128 + signal.SIGPIPE)
