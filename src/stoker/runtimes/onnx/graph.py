"""Reads a decoder graph's inputs, outputs and state layout from its signature."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.runtimes.buffered.layout import Shape, StateLayout

LOGITS = "logits"
_PAST = re.compile(r"^past(_key_values)?")
_KV_NAME = re.compile(r"[._](key|value)([._]\d+)?$")
_ROW_COUNTS = ("num_logits_to_keep", "logits_to_keep")
_STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch", *_ROW_COUNTS)
_TYPES = {"float": np.float32, "float16": np.float16, "int64": np.int64, "int32": np.int32, "bool": np.bool_}


class Graph:
    def __init__(self, session: Any, config: dict[str, Any]) -> None:
        outputs = {output.name: output for output in session.get_outputs()}
        self._inputs: dict[str, tuple[type, list[Any]]] = {}
        self.kv: dict[str, str] = {}  # maps each past input to its present output
        self.recurrent: dict[str, str] = {}
        shapes = {}
        unknown = []
        for given in session.get_inputs():
            name, present = given.name, _PAST.sub("present", given.name)
            if name in _STEP_INPUTS:
                self._inputs[name] = _dtype(given), given.shape
            elif present != name and present in outputs and (dims := _state_dims(given, config)):
                (self.kv if _KV_NAME.search(name) else self.recurrent)[name] = present
                shapes[name] = Shape(dims, _dtype(given), np.dtype(_dtype(given)).itemsize)
            else:
                unknown.append(name)
        if unknown:
            more = f" and {len(unknown) - 4} more" if len(unknown) > 4 else ""
            raise ModelError(f"the graph has inputs that Stoker cannot fill: {', '.join(unknown[:4])}{more}")
        if "input_ids" not in self._inputs or LOGITS not in outputs:
            raise ModelError("the graph is not a language model's decoder: it must take input_ids and give logits")
        if not shapes:
            raise ModelError("the graph takes no past key values; export it with the task text-generation-with-past")
        _dtype(outputs[LOGITS])  # raises for an unsupported type
        self.layout = StateLayout([shapes[name] for name in self.kv], [shapes[name] for name in self.recurrent])
        self.last_row_only = outputs[LOGITS].shape[1:2] == [1]

    def inputs(self, tokens: list[int], start: int, rows: int) -> dict[str, NDArray[Any]]:
        """Returns all inputs except the states, for tokens from position `start`. The last `rows` need logits."""
        feed = {}
        end = start + len(tokens)
        value: NDArray[Any]
        for name, (dtype, dims) in self._inputs.items():
            if name == "input_ids":
                value = np.array([tokens], dtype)
            elif name == "attention_mask":
                value = np.ones((1, end), dtype)
            elif name in ("position_ids", "cache_position"):  # some have a row for each axis of an image
                leading = [dim if isinstance(dim, int) else 1 for dim in dims[:-1]]
                value = np.tile(np.arange(start, end, dtype=dtype), (*leading, 1))
            else:
                value = np.full([1] * len(dims), start > 0 if name == "use_cache_branch" else max(1, rows), dtype)
            feed[name] = value
        return feed


def _dtype(tensor: Any) -> type:
    if (name := tensor.type.removeprefix("tensor(").removesuffix(")")) not in _TYPES:
        raise ModelError(f"{tensor.name} has the unsupported type {name}; export with fp32 or fp16 activations")
    return _TYPES[name]


def _state_dims(tensor: Any, config: dict[str, Any]) -> tuple[int, ...] | None:
    """Returns the dimensions for one sequence and one token, or None if they are unknown."""
    dims = [1, *tensor.shape[1:]]
    if _KV_NAME.search(tensor.name):
        if len(dims) != 4 or isinstance(dims[2], int):
            return None
        dims[2] = 1
        dims[3] = dims[3] if isinstance(dims[3], int) else config.get("head_dim")
    return tuple(dims) if all(isinstance(dim, int) for dim in dims) else None
