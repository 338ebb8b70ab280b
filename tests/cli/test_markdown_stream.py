import io
import re

import pytest
from rich.console import Console

from stoker.cli.ui import markdown_stream
from stoker.cli.ui.chat import show_reply
from stoker.cli.ui.markdown_stream import MarkdownStream
from stoker.generation.frames import Delta, Frame, Usage

HEIGHT = 8
BLOCKS = [
    "# Title",
    "Some **bold text that goes on** for longer than one line, and a vector<int>.\nA second line.",
    "\n\n".join(f"{number}. item {number}" for number in range(1, 12)),
    "```python\n" + "\n".join(f"x = {number}\n" for number in range(6)) + "```",
    "| a | b |\n|---|---|\n" + "\n".join(f"| {'w' * number} | {number} |" for number in range(1, 10)),
    "> quoted",
    "The end.",
]


@pytest.fixture
def console(monkeypatch):
    monkeypatch.setattr(markdown_stream, "_FRAME_SECONDS", 0)
    monkeypatch.setattr(markdown_stream, "_IDLE_RATIO", 0)
    return Console(file=io.StringIO(), force_terminal=True, width=40, height=HEIGHT, _environ={"TERM": "xterm"})


def streamed(console, text, size):
    console.file, stream = io.StringIO(), MarkdownStream(console)
    for start in range(0, len(text), size):
        stream.write(text[start : start + size])
    stream.close()
    return console.file.getvalue()


def screen(output):
    """Emulates a terminal for the few escape sequences that may be sent, and returns its lines with scrollback."""
    lines, row, lowest = [], 0, 0
    for up, text, clear in re.findall(r"\x1b\[(\d+)A|([^\x1b\n]*)(?:\x1b\[K)?\n|(\x1b\[J)", plain(output)):
        if up:
            row = max(row - int(up), lowest - HEIGHT + 1)
        elif clear:
            del lines[row:]
        else:
            lines[row : row + 1] = [text]
            row += 1
            lowest = max(lowest, row)
    return lines


def plain(output):
    return re.sub(r"\x1b\[[\d;]*m", "", output)


def test_a_long_reply_leaves_each_line_once(console):
    text = "\n\n".join(BLOCKS)
    whole, pieces = (list(filter(None, screen(streamed(console, text, size)))) for size in (len(text), 7))
    assert pieces == whole
    assert sum("item" in line for line in whole) == 11
    assert "vector<int>" in "".join(whole)
    assert "**" not in "".join(whole)


def test_unchanged_lines_are_not_drawn_again(console):
    assert streamed(console, "first line\n" + "more " * 20, 11).count("first line") == 1


@pytest.mark.parametrize("drawn", [True, False])
def test_a_model_cannot_control_the_terminal(console, drawn):
    text = (
        "\x1b]0;title\x07 \x9b2J a\rb &#27;c &#13; &#12; <http://a/%1B%5B2J> ![&#12;](x) [link](http://b)\n```\n\x1bc"
    )
    output = streamed(console if drawn else Console(force_terminal=False), text, 5)
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[\d*[AJK]", "", plain(output)))
    assert r"\x1b]0;title" in output


def test_reasoning_is_dimmed_and_the_answer_is_not(console):
    class Reply:
        cancel = None

        def frames(self):
            deltas = [Delta(index=0, reasoning="Hmm."), Delta(index=0, text="Yes.", finish_reason="stop")]
            usage = Usage(prompt_tokens=40, cached_tokens=32, completion_tokens=2)
            return (Frame(choices=[delta], usage=usage) for delta in deltas)

    show_reply(console, Reply(), 100)
    assert "\x1b[2mHmm.\x1b[0m" in (output := console.file.getvalue())
    assert "\nYes.\x1b[K" in output
    assert "32/40 cached" in plain(output)
