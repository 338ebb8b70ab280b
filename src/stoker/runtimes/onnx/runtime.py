"""An ONNX Runtime session as a `Runtime`. A graph takes one KV tensor per layer, so sequences run serially."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import OrtValue

from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.buffered.layout import Shape
from stoker.runtimes.buffered.runtime import Buffer, BufferedRuntime, BufferState
from stoker.runtimes.onnx.graph import LOGITS, Graph


class OnnxRuntime(BufferedRuntime):
    def __init__(
        self, session: Any, graph: Graph, capabilities: Capabilities, *, in_place: bool, kv_device: str | None = None
    ) -> None:
        """An `in_place` graph can keep its buffers on a `kv_device`, but then they cannot be exported."""
        super().__init__(graph.layout, capabilities)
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
