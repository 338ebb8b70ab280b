"""Runs the `stoker` command as a user would."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from stoker.cli import main

STOKER = [sys.executable, "-m", "stoker"]


def run(*arguments, input="", **environment):
    command, environment = [*STOKER, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, input=input, capture_output=True, text=True, timeout=120, env=environment)


def run_here(*arguments, input=""):
    """Runs the command in this process, leaving its signal handlers, hooks and logging unchanged."""
    stdin, stdout, stderr = (io.TextIOWrapper(io.BytesIO(data.encode()), "utf-8") for data in (input, "", ""))
    with (
        patch.multiple(sys, argv=["stoker", *map(str, arguments)], stdin=stdin),
        patch("signal.signal"),
        patch("threading.excepthook"),
        patch("stoker.cli.commands.start_logging"),
        patch.dict(os.environ),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    printed = [stream.detach().getvalue().decode() for stream in (stdout, stderr)]
    return subprocess.CompletedProcess(arguments, ending.value.code or 0, *printed)


def error_line(result, status=1):
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("stoker: ")
    return line


def succeed(*arguments):
    result = run_here(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def listed():
    return [line.split()[0] for line in succeed("list").splitlines()]
