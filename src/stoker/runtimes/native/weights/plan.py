"""Builds a model's graph, which finds errors and lists the matrices, and then packs those for a backend."""

import hashlib
import logging
import mmap
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.models.checkpoint import Checkpoint
from stoker.models.hub.digest import weights_digest
from stoker.models.weight_cache import Pack, open_pack
from stoker.progress import with_byte_progress
from stoker.runtimes.fingerprint import ARITHMETIC_VERSION
from stoker.runtimes.native.backend import Program
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.weights.packing import pack
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.system import anonymous_memory, prefer_huge_pages

log = logging.getLogger(__name__)

FORMAT_VERSION = 3  # Raise this when the layout changes. A change to a quantizer raises ARITHMETIC_VERSION.

Model = TypeVar("Model")


class WeightPlan(Generic[Model]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        cpu: CpuBackend,
        build: Callable[[Parameters, Graph], Model],
        weights: str | None,
        norm_offset: float = 0,
    ) -> None:
        self.checkpoint = checkpoint
        self.cpu = cpu
        self.weights = weights or "q8"
        self._source_digest = self._digest_source()
        self.graph = Graph()
        params = Parameters(checkpoint, self.weights, norm_offset)
        try:
            self.model = build(params, self.graph)
        except ValueError as error:
            raise ModelError(f"{checkpoint.config_file}: unsupported model configuration: {error}") from None
        params.check_all_used()
        self.weight_bytes = params.packed_bytes
        self._specs = list(params.offsets)
        sources = [file.resolve() for file in dict.fromkeys(spec.tensor.file for spec in self._specs)]
        version = _digest(FORMAT_VERSION, ARITHMETIC_VERSION, self._source_digest, [spec.key for spec in self._specs])
        self._pack_name = (_digest(sources, [spec.format for spec in self._specs]), version)
        self._pack: Pack | None = None

    def compile(self, graph: Graph | None = None) -> Program:
        """Returns a program for the CPU. Another `graph` must have taken its matrices from the same `Parameters`."""
        return self.cpu.compile(graph or self.graph, self._cpu_weights)

    @cached_property
    def _cpu_weights(self) -> NDArray[np.uint8]:
        return self.map_weights()

    def map_weights(self) -> NDArray[np.uint8]:
        weights = np.frombuffer(self._map_pack(), np.uint8)
        self._check_source()  # norms and biases were read from it, even if the pack is cached
        return weights

    @property
    def check_pack(self) -> Callable[[], None]:
        """A function that raises if the mapped weights were overwritten. Call it after each run."""
        return self._pack.check_unchanged if self._pack else lambda: None

    def _map_pack(self) -> mmap.mmap:
        try:
            self._pack = open_pack(*self._pack_name, self.weight_bytes, self._specs[0].tensor.file, self._pieces)
            return prefer_huge_pages(self._pack.memory)
        except OSError as error:
            log.warning("Packed weights cannot be cached (%s), so they are packed again at every start", error)
        memory = anonymous_memory(self.weight_bytes)
        for piece in self._pieces():
            memory.write(piece)
        return memory

    def _pieces(self) -> Iterator[memoryview]:
        pieces = (piece.data for spec in self._specs for piece in pack(spec, self.cpu))
        yield from with_byte_progress(pieces, "Packing the weights", self.weight_bytes)
        self._check_source()  # or other weights would be cached under this version

    def _digest_source(self) -> str:
        try:
            return weights_digest(self.checkpoint.weight_files)
        except OSError as error:
            raise ModelError(f"{error.filename or self.checkpoint.path} cannot be read: {error.strerror}") from None

    def _check_source(self) -> None:
        if self._digest_source() != self._source_digest:
            raise ModelError(f"{self.checkpoint.path} has changed since the model began to load")


def _digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
