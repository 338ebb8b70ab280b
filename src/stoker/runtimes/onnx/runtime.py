"""An ONNX Runtime session as a `Runtime`. A graph takes one KV tensor per layer, so sequences run serially."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import OrtValue

from stoker.errors import ModelError
from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.buffered import Buffer, BufferedRuntime, BufferState, Shape, StateLayout

LOGITS = "logits"
_PAST = re.compile(r"^past(_key_values)?")
_KV_NAME = re.compile(r"[._](key|value)([._]\d+)?$")
_ROW_COUNTS = ("num_logits_to_keep", "logits_to_keep")
_STEP_INPUTS = ("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch", *_ROW_COUNTS)
_TYPES = {"float": np.float32, "float16": np.float16, "int64": np.int64, "int32": np.int32, "bool": np.bool_}


class Graph:
    """A decoder's inputs, outputs and state layout, read from its signature."""

    def __init__(self, session: Any, config: dict[str, Any]) -> None:
        outputs = {output.name: output for output in session.get_outputs()}
        self._inputs: dict[str, tuple[type, list[Any]]] = {}
        self.kv: dict[str, str] = {}  # maps each past input to its present output
        self.recurrent: dict[str, str] = {}
        shapes = {}
        unknown = []
        for tensor in session.get_inputs():
            name, present = tensor.name, _PAST.sub("present", tensor.name)
            if name in _STEP_INPUTS:
                self._inputs[name] = _dtype(tensor), tensor.shape
            elif present != name and present in outputs and (dims := _state_dims(tensor, config)):
                (self.kv if _KV_NAME.search(name) else self.recurrent)[name] = present
                shapes[name] = Shape(dims, _dtype(tensor), np.dtype(_dtype(tensor)).itemsize)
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


class OnnxRuntime(BufferedRuntime):
    def __init__(
        self,
        session: Any,
        graph: Graph,
        capabilities: Capabilities,
        *,
        in_place: bool,
        kv_device: str | None = None,
        threads: int = 1,
    ) -> None:
        """An `in_place` graph can keep its buffers on a `kv_device`, but then they cannot be exported."""
        super().__init__(graph.layout, capabilities, threads)
        self._session = session
        self._graph = graph
        self._kv_device = kv_device
        self._row: Any = None  # a reused output for one token's logits, which is faster than fetching outputs
        self.in_place = in_place

    def _run(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        logits = []
        for span in spans:
            tokens, rows = span.tokens, span.logit_rows
            if self._graph.last_row_only and rows > 1:
                logits.append(self._forward(span.state, tokens[: 1 - rows], 1))
                logits += [self._forward(span.state, [token], 1) for token in tokens[1 - rows :]]
            else:
                logits.append(self._forward(span.state, tokens, rows))
        return logits[0] if len(logits) == 1 else np.concatenate(logits)

    def _forward(self, state: BufferState, tokens: list[int], rows: int) -> NDArray[np.float32]:
        graph, buffer = self._graph, state.buffer
        start, end = state.length, state.length + len(tokens)
        feed = graph.inputs(tokens, start, rows)
        if graph.recurrent:
            feed.update(zip(graph.recurrent, self._recurrent(state), strict=True))
        wanted = [LOGITS, *graph.recurrent.values()]
        if self.in_place:
            logits, *recurrent = self._run_in_place(buffer, feed, wanted)
        else:
            for name, tensor in zip(graph.kv, buffer.tensors, strict=True):
                feed[name] = np.ascontiguousarray(tensor[:, :, :start])
            outputs = self._session.run([*wanted, *graph.kv.values()], feed)
            logits, *recurrent = outputs[: len(wanted)]
            for tensor, present in zip(buffer.tensors, outputs[len(wanted) :], strict=True):
                tensor[:, :, start:end] = present[:, :, start:end]
        self._advance(state, end, recurrent)
        wanted_rows = logits[0, logits.shape[1] - rows :, : self.capabilities.vocab_size]
        return np.array(wanted_rows, np.float32, copy=rows < len(tokens) or None)  # a view would retain all rows

    def _run_in_place(self, buffer: Buffer, feed: dict[str, Any], wanted: list[str]) -> list[Any]:
        """Binds each layer's past and present to the same memory."""
        if (binding := buffer.binding) is None:
            binding = self._session.io_binding()
            for name in wanted:
                binding.bind_output(name)
            for (past, present), tensor in zip(self._graph.kv.items(), buffer.tensors, strict=True):
                value = tensor if self._kv_device else OrtValue.ortvalue_from_numpy(tensor)
                binding.bind_ortvalue_input(past, value)
                binding.bind_ortvalue_output(present, value)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        if self._graph.recurrent:  # a cached binding would keep a snapshot alive
            return self._fetch(binding, len(wanted))
        buffer.binding = binding
        if self._row is None or feed["input_ids"].size > 1:
            outputs = self._fetch(binding, 1)
            self._row = self._row or OrtValue.ortvalue_from_numpy(outputs[0][:, -1:].copy())
            binding.bind_ortvalue_output(LOGITS, self._row)  # frees the prompt's logits
            return outputs
        binding.bind_ortvalue_output(LOGITS, self._row)
        self._session.run_with_iobinding(binding)
        return [self._row.numpy().copy()]

    def _fetch(self, binding: Any, count: int) -> list[Any]:
        """Runs the graph and returns copies of its first `count` outputs, which the library allocates."""
        binding.bind_output(LOGITS)
        self._session.run_with_iobinding(binding)
        values = binding.get_outputs_as_ortvaluevector()
        return [values[index].numpy().copy() for index in range(count)]

    def _reallocate(self, tensor: Any, keep: int, shape: Shape) -> Any:
        if not self._kv_device:
            return super()._reallocate(tensor, keep, shape)
        # The library cannot copy part of a tensor on a device.
        return OrtValue.ortvalue_from_numpy(super()._reallocate(keep and tensor.numpy(), keep, shape), self._kv_device)
