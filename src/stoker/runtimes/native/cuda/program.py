"""Runs a graph's steps on the GPU: one upload of the step, and one launch of a CUDA graph."""

import struct
from array import array
from collections.abc import Callable
from typing import cast

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from stoker._kernels import SEGMENT_KEYS, check_step
from stoker.graph.graph import Graph
from stoker.graph.operations import Buffer, Floats
from stoker.runtimes.native.backend import KVStorage, Step
from stoker.runtimes.native.cuda.device import Device, DeviceArray, Packer
from stoker.runtimes.native.cuda.driver import Launch
from stoker.runtimes.native.cuda.kv import CudaKVStorage
from stoker.runtimes.native.cuda.launches import GraphMemory, LaunchList, StepSize
from stoker.runtimes.native.cuda.translation import MAX_PARTIALS_BYTES, translate

_STEP = struct.Struct("<4i7Q2Q")  # `Step` and `Span` of csrc/cuda/step.h
_SPAN = struct.Struct("<2Q5i4x")
_MIN_STEP_BYTES = 1 << 20
_MAX_FEW_TOKENS = 64  # With more, attention has enough thread blocks without one for each segment.
_MAX_CUDA_GRAPHS = 128


class CudaProgram:
    def __init__(self, device: Device, graph: Graph, weights: NDArray[np.uint8]) -> None:
        self._device = device
        self._graph = graph
        self._limits = [graph.step_limits(section) for section in range(len(graph.sections))]
        self._memory = GraphMemory(device, graph, weights)
        self._workspace = self._memory.workspace
        self._cuda_graphs: LRUCache[tuple[int, StepSize], Callable[[], None]] = LRUCache(_MAX_CUDA_GRAPHS)
        self._reallocations = 0  # those of the workspace when the CUDA graphs were captured
        self._counts = [(0, 0)] * len(graph.sections)  # the tokens and the selected rows of each section's last step
        self._workspace.reserve("step", _MIN_STEP_BYTES)
        self._translate_sections(1, 1)  # This finds what the backend cannot run.

    def reserve(self, tokens: int, selected: int) -> None:
        """Allocates the buffers for steps up to this size. A larger step allocates more."""
        self._workspace.reserve("partials", MAX_PARTIALS_BYTES)
        self._translate_sections(tokens, selected)

    def _translate_sections(self, tokens: int, selected: int) -> None:
        for section in range(len(self._graph.sections)):
            self._launches(section, StepSize(_round_up(tokens), _round_up(selected), 1, 0))

    def run(self, step: Step, kv: KVStorage, section: int = 0) -> None:
        assert isinstance(kv, CudaKVStorage)
        check_step(self._limits[section], kv.blocks, kv.block_bytes, step)
        self._counts[section] = len(step.tokens), len(step.selected)
        if not len(step.tokens):
            return
        data = _pack_step(step, kv)
        address = self._workspace.reserve("step", _round_up(len(data)))
        key = section, _step_size(step)
        if key not in self._cuda_graphs or self._reallocations != self._workspace.reallocations:
            launches = self._launches(*key)
            if self._reallocations != self._workspace.reallocations:
                self._cuda_graphs.clear()
                self._reallocations = self._workspace.reallocations
            self._cuda_graphs[key] = self._device.capture(launches)
        self._device.upload(address, data)
        self._cuda_graphs[key]()
        self._device.wait()

    def _launches(self, section: int, size: StepSize) -> list[Launch]:
        """Translates again if an area has moved meanwhile, since earlier launches have its old address."""
        while True:
            reallocations = self._workspace.reallocations
            launches = LaunchList(self._memory, self._workspace.areas["step"].address, size)
            translate(self._graph.sections[section], launches)
            if reallocations == self._workspace.reallocations:
                return launches.launches

    def read(self, output: Buffer) -> Floats:
        return self.view(output).copy()

    def view(self, output: Buffer) -> Floats:
        info, memory = self._graph.buffers[output], self._workspace.areas[self._memory.area_of[output]]
        shape = self._counts[info.section][info.gathered], info.width
        return cast(Floats, DeviceArray(self._device, memory, memory.address, shape, info.width))


def _round_up(count: int) -> int:
    """Returns 0 or a power of two, so that few CUDA graphs serve all steps."""
    return count and 1 << (count - 1).bit_length()


def _step_size(step: Step) -> StepSize:
    tokens, segments = _round_up(len(step.tokens)), 0
    if tokens <= _MAX_FEW_TOKENS:
        longest = max(sequence.position + sequence.length for sequence in step.sequences)
        segments = max(4, _round_up(-(-longest // SEGMENT_KEYS)))
    return StepSize(tokens, _round_up(len(step.selected)), _round_up(len(step.sequences)), segments)


def _pack_step(step: Step, kv: CudaKVStorage) -> bytes:
    packer, spans, row = Packer(_STEP.size), [], 0
    for count, position, table, slot, committed_len, commit_to in step.sequences:
        spans.append(
            _SPAN.pack(packer.add(table), slot.address if slot else 0, row, count, position, committed_len, commit_to)
        )
        row += count
    positions = step.positions
    arrays = array("i", step.tokens), array("i", step.selected), b"".join(spans), positions, *_input_embeds(step)
    counts = len(step.tokens), len(step.selected), len(spans), 0 if positions is None else positions.shape[1]
    _STEP.pack_into(packer.data, 0, *counts, *map(packer.add, arrays), kv.pool.address, kv.block_bytes)
    return bytes(packer.data)


def _input_embeds(step: Step) -> tuple[object, object, object]:
    """Returns each token's last key and its row among the input embeddings, and then those rows."""
    if not step.input_embeds:
        return None, None, None
    last_keys = np.concatenate(
        [np.arange(one.position, one.position + one.length, dtype=np.int32) for one in step.sequences]
    )
    embed_rows, used = np.full(len(step.tokens), -1, np.int32), 0
    for first, rows, bidirectional in step.input_embeds:
        tokens = slice(first, first + len(rows))
        embed_rows[tokens] = np.arange(used, used + len(rows))
        used += len(rows)
        if bidirectional:
            last_keys[tokens] = last_keys[tokens][-1:]
    return last_keys, embed_rows, np.concatenate([rows for _, rows, _ in step.input_embeds])
