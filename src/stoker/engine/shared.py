"""What the choices of one request have in common is checked and prepared once."""

from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class IdentityCache:
    """Choices hold the very same objects, so arguments are compared by identity, which is quick at any size."""

    def __init__(self) -> None:
        self._results: dict[tuple[object, ...], tuple[Any, object]] = {}

    def once(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Calls the function, unless it has been called with these same objects."""
        key = (function, *map(id, arguments))
        if key not in self._results:
            self._results[key] = function(*arguments), arguments  # An id is unique only while its object lives.
        result: T = self._results[key][0]
        return result
