"""What both sides of the wire agree on about grammars."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Without a bound, a model that is unsure what to write next can write whitespace for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,4}"}
_LONGEST_GRAMMAR = 1 << 20  # characters
_LEAST_STACK = 8 << 20
_STACK_PER_CHARACTER = 2048  # the deepest grammar that we could write took 880 bytes
_starting = threading.Lock()


def bounded(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema, with llguidance's options for at most 4 whitespace characters between JSON tokens."""
    return schema | {"x-guidance": _JSON_OPTIONS}


def compile_safely(compile_: Callable[[str], T], grammar: str) -> T:
    """llguidance recurses along a chain of rules or references, and a full stack would end the process.

    So it gets a thread whose stack no grammar of this length can fill. Raises ValueError for one that is too long.
    """
    if len(grammar) > _LONGEST_GRAMMAR:
        raise ValueError(f"it has {len(grammar):,} characters, and the limit is {_LONGEST_GRAMMAR:,}")
    with ThreadPoolExecutor(1, "stoker-compile") as thread:
        with _starting:
            usual = threading.stack_size(_LEAST_STACK * (2 + len(grammar) * _STACK_PER_CHARACTER // _LEAST_STACK))
            try:
                compiled = thread.submit(compile_, grammar)
            except RuntimeError:
                raise ValueError("there is not enough memory to compile it") from None
            finally:
                threading.stack_size(usual)
        return compiled.result()
