import re

import pytest

from stoker.cli.ui.reply_status import show_warnings, with_progress
from stoker.errors import EngineError
from stoker.generation.frames import Frame, PromptProgress, Usage
from stoker.request_warnings import RequestWarning


def frame(processed=None, time_ms=0):
    progress = processed and PromptProgress(total=90, cache=0, processed=processed, time_ms=time_ms)
    usage = Usage(prompt_tokens=90, cached_tokens=0, completion_tokens=0)
    return Frame(choices=[], usage=usage, prompt_progress=progress)


def drawn(capsys):
    """Returns the lines drawn since the last call. An empty one erases."""
    return re.sub(r"\x1b\[\?7[lh]", "", capsys.readouterr().err).split("\r\x1b[K")[1:]


def test_progress_appears_after_a_moment_and_is_erased_at_the_end_of_the_prefill(capsys):
    frames = [frame(), frame(30, 100), frame(60, 2100), frame(), frame(90, 3000), frame()]
    assert [drawn(capsys) for _ in with_progress(frames)] == [[], [], ["Prefill: 60/90 tokens, 2 s"], [], [""], []]


def test_a_failure_erases_the_progress(capsys):
    def failing():
        yield frame(60, 900)
        raise EngineError("gone")

    with pytest.raises(EngineError):
        list(with_progress(failing()))
    assert drawn(capsys) == ["Prefill: 60/90 tokens, 0 s", ""]


def test_a_warning_cannot_control_the_terminal(capsys):
    show_warnings([RequestWarning("ignored_field", None, "a\x1b[2J\nb")])
    assert capsys.readouterr() == ("", "stoker: warning: a\\x1b[2J b\n")
