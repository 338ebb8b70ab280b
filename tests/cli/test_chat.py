import fcntl
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import termios
from contextlib import contextmanager

import pytest

from stoker.client.chats import RemoteSession
from stoker.client.server import Client
from stoker.tasks.turns.store import open_store
from tests.cli.commands import STOKER, error_line, run_here
from tests.servers import slow_engines, user


def chat(model, lines, *arguments):
    result = run_here("chat", model, "--max-tokens", 4, *arguments, input=lines)
    assert result.returncode == 0, result.stderr
    return result


def session_of(output):
    return re.findall(r"--resume (sess_\w+)", output)[-1]


def asked(session):
    return [[message["content"] for message in turn.content.messages] for turn in open_store().path(session)]


@contextmanager
def in_terminal(*arguments):
    """Yields a function that types keys, and returns what is printed up to a pattern."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = subprocess.Popen(
        [*STOKER, *map(str, arguments)], env=os.environ | {"TERM": "xterm"}, preexec_fn=lambda: os.login_tty(theirs)
    )

    def press(keys, pattern):
        os.write(ours, keys.encode())
        printed = b""
        while not re.search(pattern.encode(), printed, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], printed
            printed += os.read(ours, 65536)
        return printed.decode(errors="replace")

    try:
        yield press
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("flags", [(), ("--threads", 1)], ids=["served", "loaded"])
def test_ctrl_c_stops_the_reply_and_the_next_turn_follows_it(server, owl, flags):
    with in_terminal("chat", owl, "--temperature", 0, *flags) as press:
        assert ("loaded here" if flags else server.url) in press("", ">>> ")
        for keys in ("Hello\r", "\x1b[A again\r"):  # the arrow recalls a line
            press(keys, r"\x1b\[K\r\n")
            press("\x03", r"stopped, \d+ tokens.* cached.*>>> ")
        session = session_of(press("\x04", r"--resume \w+\W"))
    assert asked(session) == [["Hello"], ["Hello again"]]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--threads", 1)], ids=["served", "loaded"])
def test_a_long_prefill_shows_its_progress_and_can_be_stopped(server, owl, flags):
    with in_terminal("chat", owl, "--system", "a" * 39_000, *flags) as press:
        press("", ">>> ")
        with slow_engines():
            press("Hello\r", r"Prefill: \d+/390\d\d tokens")
            assert re.search(r"\r\x1b\[K(\x1b\[[?\d]+\w)*stopped, 0 tokens", press("\x03", r"stopped.*>>> "))
        press("\x04", r"--resume \w+\W")


@pytest.mark.slow
def test_generate_erases_its_progress_before_the_reply(owl, home):
    with in_terminal("generate", owl, "a" * 60_000, "--max-tokens", 2, "--json", "--threads", 1) as press:
        assert re.search(r"Prefill: \d+/600\d\d tokens.*\r\x1b\[K(\x1b\[[?\d]+\w)*{", press("", "was cut"))


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_a_replys_warnings_go_to_stderr(owl, command):
    result = run_here(command, owl, "--context", 64, "--max-tokens", 99, input="Hi")
    assert result.stderr.count("stoker: warning: max_tokens was lowered to") == 1


def test_a_servers_warnings_reach_the_chat(server, owl):
    remote = Client("127.0.0.1", int(os.environ["STOKER_PORT"]), server.key)
    reply = RemoteSession(remote, "owl").chat(user("Hi"), max_tokens=1, return_progress=True, colour="red")
    frames = list(reply.frames())
    assert [frame.prompt_progress.processed for frame in frames if frame.prompt_progress] == [20]
    assert [(warning.code, warning.param) for warning in frames[-1].warnings] == [("ignored_field", "colour")]


def test_resuming_finds_the_newest_chat_or_the_one_named(server, owl):
    first = session_of(chat(owl, "one\n", "--system", "Be brief.").stdout)
    second = session_of(chat(owl, "dropped\n/new\n/what\ntwo\n/quit\nnever\n").stdout)
    open_store().create()
    output = chat(owl, "three\n", "--resume").stdout
    assert ">>> two" in output
    assert re.search(r"cut, 4 tokens, .*\d+/\d+ cached, context 0%", output)
    chat("--resume", "four\n", first, owl)
    assert (asked(first), asked(second)) == ([["Be brief.", "one"], ["four"]], [["two"], ["three"]])
    assert re.search(rf"^{first}  [-\d :]+  one$", run_here("sessions", "list").stdout, re.MULTILINE)
    assert "no session sess_0" in error_line(run_here("chat", owl, "--resume", "sess_0"))


def test_a_chat_has_interactive_priority_and_a_refused_one_stores_nothing(server, owl):
    before = server.metric("first_token_seconds_count", priority="interactive"), len(open_store().recent())
    refused = run_here("chat", "owl", input="a" * 50_000)
    assert (refused.returncode, "maximum context length is 40000" in refused.stderr) == (1, True)
    assert len(open_store().recent()) == before[1]
    chat("owl", "Hi")
    assert server.metric("first_token_seconds_count", priority="interactive") > before[0]


def test_a_server_with_another_model_of_that_name_is_not_used(server, owl, tmp_path):
    other = shutil.copytree(owl, tmp_path / "owl", copy_function=shutil.copy)
    assert "loaded here" in chat(other, "").stdout
    assert "'hawk' is missing" in error_line(run_here("chat", "hawk"))
