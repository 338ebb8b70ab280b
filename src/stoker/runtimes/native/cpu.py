"""The CPU backend, which runs a graph on the C++ kernels."""

import itertools
import mmap
import time
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stoker._kernels import Adapter, CompiledGraph, Device
from stoker.graph.graph import Graph, assign_memory
from stoker.graph.operations import Buffer, Floats, LowRank
from stoker.hardware import chosen_isa, core_kinds, default_threads, numa_nodes
from stoker.runtimes.cpu_sampler import CpuSampler
from stoker.runtimes.native.backend import KVStorage, Slot, Step
from stoker.runtimes.native.numa import place_weights
from stoker.runtimes.native.thread_choice import ThreadChoice
from stoker.runtimes.native.thread_groups import ThreadGroup, by_kind, by_node
from stoker.system import anonymous_memory, commit_pages, discard_pages, reserve_memory


class CpuBackend:
    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        self.isa = isa or chosen_isa()
        self.threads = threads or default_threads()
        self._nodes = by_node(self.threads, numa_nodes())
        self._kinds = [] if threads or self._nodes else by_kind(self.threads, core_kinds())
        groups = self._nodes or self._kinds or [ThreadGroup(self.threads)]
        self.device = Device(self.isa, [(group.threads, group.cpus) for group in groups])
        self.sample = CpuSampler(self.device)

    def compile(self, graph: Graph, weights: NDArray[np.uint8]) -> "CpuProgram":
        compiled = self.device.compile(graph, weights, assign_memory(graph.buffers))
        if self._nodes:
            place_weights(graph, weights, self._nodes)
        if self._kinds:
            choices = [ThreadChoice(self.threads, self._kinds[0].threads) for _ in graph.sections]
            return HybridCpuProgram(compiled, self.device, choices)
        return CpuProgram(compiled)

    def allocate_kv(self, blocks: int, block_bytes: int, slot_bytes: int = 0) -> "CpuKVStorage":
        return CpuKVStorage(blocks, block_bytes, slot_bytes)

    def quantize(self, rows: Floats, importance: Floats, format: str, packed: NDArray[np.uint8]) -> None:
        """Quantizes whole strips of rows into `packed`, weighting each column's error by its importance."""
        self.device.encode(rows, importance, format, packed)


class CpuProgram:
    def __init__(self, compiled: CompiledGraph) -> None:
        self._compiled = compiled

    def run(self, step: Step, kv: KVStorage, section: int = 0) -> None:
        assert isinstance(kv, CpuKVStorage)
        kv.commit(sequence.block_table for sequence in step.sequences)
        self._compiled.run(section, kv.memory, step)

    def read(self, output: Buffer) -> Floats:
        return self._compiled.read(output)

    view = read

    def make_adapter(self, terms: dict[int, LowRank]) -> Adapter:
        """Takes an adapter's terms by target, and returns what `Step.adapters` holds. Only the CPU has this."""
        return self._compiled.make_adapter(terms)


class HybridCpuProgram(CpuProgram):
    """Runs on a processor with performance and efficiency cores. Each section has its own choice of threads."""

    def __init__(self, compiled: CompiledGraph, device: Device, choices: Sequence[ThreadChoice]) -> None:
        super().__init__(compiled)
        self._device = device
        self._choices = choices

    def run(self, step: Step, kv: KVStorage, section: int = 0) -> None:
        choice = self._choices[section]
        self._device.set_active_threads(choice.threads(len(step.tokens)))
        started = time.perf_counter()
        super().run(step, kv, section)
        choice.observe(len(step.tokens), time.perf_counter() - started)


class CpuKVStorage:
    def __init__(self, blocks: int, block_bytes: int, slot_bytes: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.slot_bytes = slot_bytes
        self._mapping = reserve_memory(blocks * block_bytes)
        self._committed_blocks = commit_pages(self._mapping, 0) // block_bytes
        self.memory = np.frombuffer(self._mapping, np.uint8).reshape(blocks, block_bytes)
        self._spare: list[NDArray[np.uint8]] = []  # the last slot freed, which is the next to be used

    def commit(self, tables: Iterable[ArrayLike]) -> None:
        """Makes these blocks usable. The pool hands out the lowest first, so all before them are committed too."""
        if self._committed_blocks < self.blocks:
            needed = 1 + max((int(np.max(table, initial=0)) for table in tables), default=0)
            if needed > self._committed_blocks:
                self._committed_blocks = commit_pages(self._mapping, needed * self.block_bytes) // self.block_bytes

    def copy_block(self, source: int, target: int) -> None:
        self.commit([[source, target]])
        self.memory[target] = self.memory[source]

    def read_blocks(self, indices: Sequence[int]) -> bytes:
        self.commit([indices])
        return b"".join(self.memory[index].data for index in indices)

    def write_blocks(self, indices: Sequence[int], data: memoryview) -> None:
        self.commit([indices])
        self.memory[list(indices)] = np.frombuffer(data, np.uint8).reshape(len(indices), self.block_bytes)

    def discard_blocks(self, indices: Sequence[int]) -> None:
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
            neighbours = [index for _, index in run]
            start = -(-neighbours[0] * self.block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
            end = (neighbours[-1] + 1) * self.block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            if end > start:
                discard_pages(self._mapping, start, end - start)

    def new_slot(self, source: Slot = None) -> Slot:
        slot = self._spare.pop() if self._spare else np.frombuffer(anonymous_memory(self.slot_bytes), np.uint8)
        slot[:] = 0 if source is None else source
        return slot

    def free_slot(self, slot: Slot) -> None:
        self._spare = [slot]

    def read_slot(self, slot: Slot) -> memoryview:
        return memoryview(slot)

    def write_slot(self, slot: Slot, data: memoryview) -> None:
        slot[:] = np.frombuffer(data, np.uint8)
