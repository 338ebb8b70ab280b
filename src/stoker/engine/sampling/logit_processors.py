"""Functions that edit logits. The operator registers them, and a request can only name one."""

import copy
import pkgutil
import runpy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stoker.errors import ModelError, RequestError
from stoker.protocol.request import GenerationRequest
from stoker.runtimes.sampling import Logits

ENTRY_POINTS = "stoker.logit_processors"

# The arguments are a copy of the logits, the prompt's ids, the output's ids and the request's `custom_params`.
Function = Callable[[Logits, list[int], list[int], dict[str, Any]], Any]


class LogitProcessorError(Exception):
    pass


@dataclass
class LogitProcessor:
    name: str
    function: Function
    shared_params: dict[str, Any]  # The request's other choices hold the same dict.

    @cached_property
    def params(self) -> dict[str, Any]:
        """The function may keep its state in them."""
        return copy.deepcopy(self.shared_params)

    def __call__(self, logits: Logits, prompt: list[int], output: list[int]) -> Logits:
        try:
            edited = np.array(self.function(np.array(logits), prompt, output, self.params), np.float32)
        except Exception as error:
            raise LogitProcessorError(f"the logit processor {self.name} raised {error!r}") from None
        if edited.shape != logits.shape or not np.isfinite(edited.max()):
            message = f"the logit processor {self.name} must return logits of the same shape, not all -inf"
            raise LogitProcessorError(message)
        return edited


class LogitProcessors:
    def __init__(self, registered: Iterable[str] = ()) -> None:
        """Each entry is NAME=MODULE:FUNCTION, where the module may be the path of a .py file."""
        self._functions: dict[str, Function] = {}
        for entry in registered:
            name, _, target = entry.partition("=")
            try:
                self._functions[name] = _load(target)
            except Exception as error:  # Importing runs the operator's code.
                form = "" if name and ":" in target else "; write it as NAME=MODULE:FUNCTION"
                raise ModelError(f"the logit processor {entry!r} cannot be loaded: {error}{form}") from None

    def find(self, request: GenerationRequest) -> LogitProcessor | None:
        if not (name := request.custom_logit_processor):
            return None
        if name not in self._functions:
            if name not in self._entry_points:
                known = ", ".join(sorted({*self._functions, *self._entry_points})) or "none is"
                message = f"custom_logit_processor must be the name of one that is registered: {known}"
                raise RequestError(message, param="custom_logit_processor")
            self._functions[name] = _load(self._entry_points[name])
        return LogitProcessor(name, self._functions[name], request.custom_params)

    @cached_property
    def _entry_points(self) -> dict[str, str]:
        from importlib.metadata import entry_points  # This is slow, and few requests need it.

        return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}


def _load(target: str) -> Function:
    module, _, attribute = target.rpartition(":")
    function: Function = runpy.run_path(module)[attribute] if module.endswith(".py") else pkgutil.resolve_name(target)
    if not callable(function):
        raise TypeError("it is not a function")
    return function
