"""An ONNX Runtime session as a `Runtime`. A graph takes one tensor per layer, so sequences run one after another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import OrtValue

from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.buffer_runtime import BufferRuntime
from stoker.runtimes.buffers import Buffer, BufferState, Shape
from stoker.runtimes.onnx.graph import LOGITS, Graph


class OnnxRuntime(BufferRuntime):
    def __init__(
        self, session: Any, graph: Graph, capabilities: Capabilities, *, in_place: bool, kv_device: str | None = None
    ) -> None:
        """A graph that works `in_place` can have its buffers on a `kv_device`, from which they cannot be exported."""
        super().__init__(graph.layout, capabilities)
        self._session = session
        self._graph = graph
        self._kv_device = kv_device
        self._row: Any = None  # one token's logits land here, which is quicker than asking for outputs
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
        graph, buffer, start, end = self._graph, state.buffer, state.length, state.length + len(tokens)
        feed = graph.inputs(tokens, start, rows)
        if graph.recurrent:
            feed.update(zip(graph.recurrent, self._recurrent(state), strict=True))
        wanted = [LOGITS, *graph.recurrent.values()]
        if self.in_place:
            logits, *recurrent = self._run_in_place(buffer, feed, wanted)
        else:
            for name, tensor in zip(graph.growing, buffer.tensors, strict=True):
                feed[name] = np.ascontiguousarray(tensor[:, :, :start])
            outputs = self._session.run([*wanted, *graph.growing.values()], feed)
            logits, *recurrent = outputs[: len(wanted)]
            for tensor, present in zip(buffer.tensors, outputs[len(wanted) :], strict=True):
                tensor[:, :, start:end] = present[:, :, start:end]
        self._advance(state, end, recurrent)
        wanted_rows = logits[0, logits.shape[1] - rows :, : self.capabilities.vocab_size]
        return np.array(wanted_rows, np.float32, copy=rows < len(tokens) or None)  # a view would hold all rows

    def _run_in_place(self, buffer: Buffer, feed: dict[str, Any], wanted: list[str]) -> list[Any]:
        """Each layer's past and present are the same memory."""
        if (binding := buffer.binding) is None:
            binding = self._session.io_binding()
            for name in wanted:
                binding.bind_output(name)
            for (past, present), tensor in zip(self._graph.growing.items(), buffer.tensors, strict=True):
                value = tensor if self._kv_device else OrtValue.ortvalue_from_numpy(tensor)
                binding.bind_ortvalue_input(past, value)
                binding.bind_ortvalue_output(present, value)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        if self._graph.recurrent:  # the binding is not kept, as it would hold on to a snapshot
            return self._fetch(binding, len(wanted))
        buffer.binding = binding
        if self._row is None or feed["input_ids"].size > 1:
            outputs = self._fetch(binding, 1)
            self._row = self._row or OrtValue.ortvalue_from_numpy(outputs[0][:, -1:].copy())
            binding.bind_ortvalue_output(LOGITS, self._row)  # lets go of a prompt's logits
            return outputs
        binding.bind_ortvalue_output(LOGITS, self._row)
        self._session.run_with_iobinding(binding)
        return [self._row.numpy().copy()]

    def _fetch(self, binding: Any, count: int) -> list[Any]:
        """Run, and let the library find room for the first outputs."""
        binding.bind_output(LOGITS)
        self._session.run_with_iobinding(binding)
        values = binding.get_outputs_as_ortvaluevector()
        return [values[index].numpy().copy() for index in range(count)]

    def _moved(self, tensor: Any, keep: int, shape: Shape) -> Any:
        if not self._kv_device:
            return super()._moved(tensor, keep, shape)
        # The library cannot copy part of a tensor on a device.
        return OrtValue.ortvalue_from_numpy(super()._moved(keep and tensor.numpy(), keep, shape), self._kv_device)

    def _zeros(self, shape: Shape) -> NDArray[Any]:
        return np.zeros(shape.dims, shape.dtype)

    def _to_bytes(self, tensor: NDArray[Any]) -> bytes:
        return tensor.tobytes()

    def _from_bytes(self, data: memoryview, shape: Shape) -> NDArray[Any]:
        return np.frombuffer(data, shape.dtype).reshape(shape.dims).copy()
