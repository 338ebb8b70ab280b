"""Jinja as chat templates expect it, in a sandbox with limits on time and size."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from stoker.json_limits import JsonBudget

MAX_SECONDS = 5.0  # the thread's CPU time, so that a busy machine causes no timeout
MAX_SIZE = 1 << 25
_MAX_NUMBER_BITS = 1 << 14
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

_deadline: ContextVar[float] = ContextVar("deadline")


class SandboxedTemplate:
    """`rewrite` is applied to each piece of literal text in the source."""

    def __init__(self, source: str, rewrite: Callable[[str], str]) -> None:
        source = _TRAINING_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        tree = _Instrument(rewrite).visit(_ENVIRONMENT.parse(source))
        self._template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))

    def render(self, variables: dict[str, Any]) -> str:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        pieces = []
        size = 0
        for piece in self._template.generate(variables):
            size += len(piece)
            _check_size(size)
            pieces.append(piece)
        return "".join(pieces)


class _Instrument(NodeTransformer):
    """Adds a check to every loop iteration, and to every expression that can grow a value."""

    def __init__(self, rewrite: Callable[[str], str]) -> None:
        self._rewrite = rewrite

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.Const(value=str()):
                node.value = self._rewrite(node.value)
            case nodes.TemplateData():
                node.data = self._rewrite(node.data)
            case nodes.For():
                node.iter = _filtered(node.iter, "checked_loop")
            case nodes.CallBlock():
                node.call = next(node.call.find_all(nodes.Call))  # Jinja needs the bare call here
            case nodes.Concat() | nodes.Add() | nodes.Call() | nodes.Filter():
                return _filtered(node, "checked_value")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check_size(size: int, limit: int | None = None) -> None:
    if size > (limit or MAX_SIZE):
        raise SecurityError("it makes a value that is too large")


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise SecurityError(f"it runs for more than {MAX_SECONDS:g} seconds")


@pass_context  # keeps Jinja from running the filter while it compiles
def _checked_value(_context: Context, value: Any) -> Any:
    _check_time()
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@pass_context
def _checked_loop(_context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _from_json(text: str) -> Any:
    JsonBudget().spend(text, "messages")
    return json.loads(text)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Checks `*` and `**` beforehand, since they can exhaust memory in one step."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _check_size(bits, _MAX_NUMBER_BITS)
        for items, count in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(count, int):
                _check_size(len(items) * count)
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"access to the attribute {attribute!r} is unsafe")


_ENVIRONMENT = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_ENVIRONMENT.filters.update(tojson=_to_json, from_json=_from_json)
_ENVIRONMENT.filters.update(checked_value=_checked_value, checked_loop=_checked_loop)
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
del _ENVIRONMENT.globals["lipsum"]
GLOBAL_NAMES = frozenset(_ENVIRONMENT.globals)
