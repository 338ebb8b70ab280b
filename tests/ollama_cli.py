"""Runs the real `ollama` command line as a client of a test's own server."""

import os
import re
import shutil
import subprocess
import tempfile

from tests.extras import lacking

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def run_ollama(url, *arguments, cwd=None):
    """Returns the finished process, whose output has no escape sequences. The command cannot send an API key."""
    if not (program := os.environ.get("STOKER_TEST_OLLAMA") or shutil.which("ollama")):
        lacking("ollama is not on the PATH, and STOKER_TEST_OLLAMA does not name it")
    with tempfile.TemporaryDirectory() as home:
        environment = {"HOME": home, "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1", "OLLAMA_NOHISTORY": "1"}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 120}
        process = subprocess.run(
            [program, *map(str, arguments)], cwd=cwd, env=environment, encoding="utf-8", errors="replace", **options
        )
    process.stdout, process.stderr = (_ESCAPE_SEQUENCE.sub("", text) for text in (process.stdout, process.stderr))
    return process


def ollama_output(url, *arguments, cwd=None):
    """Returns the standard output of a command that must succeed."""
    process = run_ollama(url, *arguments, cwd=cwd)
    assert process.returncode == 0, process.stderr
    return process.stdout
