import threading
from concurrent.futures import CancelledError

import psutil
import pytest

from stoker.protocol import compilation
from stoker.protocol.compilation import LimitError, on_large_stack, to_lark, validation_error


def compilers():
    return [child for child in psutil.Process().children() if compilation.__name__ in child.cmdline()]


def test_the_stack_size_of_other_threads_is_never_changed(monkeypatch):
    monkeypatch.delattr(threading, "stack_size")
    chain = "".join(f"a{n}:a{n + 1}\n" for n in range(1400))
    assert validation_error(f'start:a0\n{chain}a1400:"x"') == ""
    with pytest.raises(ValueError, match="invalid literal"):
        on_large_stack(int, "x")


def test_a_long_grammar_gets_the_same_answers_from_a_child_process():
    padding = "\n" * compilation.SHORT_GRAMMAR_LENGTH
    assert 'unknown name: "missing"' in validation_error("start: missing" + padding)
    assert to_lark('root ::= "é"' + padding) == to_lark('root ::= "é"')


def test_a_grammar_that_takes_too_much_memory_is_refused():
    with pytest.raises(LimitError, match="limit of 200 MB"):
        validation_error("start: /" + r"\W" * 400_000 + "/")
    assert not compilers()


@pytest.mark.slow
def test_a_grammar_that_takes_too_long_is_refused():
    with pytest.raises(LimitError, match="limit of 5 s"):
        validation_error("start: /(?i)" + r"[\s\S]" * 2600 + "/")


@pytest.mark.parametrize("form", ["start: /(?i)%s/", "start: /%s/si"])
def test_cancelling_ends_the_child_process(form):
    with pytest.raises(CancelledError):
        validation_error(form % (r"[\s\S]" * 2600), lambda: bool(compilers()))
    assert not compilers()
