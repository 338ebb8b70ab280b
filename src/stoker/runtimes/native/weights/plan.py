"""Builds a model twice: a dry run finds errors and lists the matrices, which are then packed for the real build."""

import hashlib
import itertools
import logging
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Device, Program
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.hub.digest import weights_digest
from stoker.models.weight_cache import Pack, open_pack
from stoker.runtimes.native.kv import anonymous_memory, prefer_huge_pages
from stoker.runtimes.native.weights.packing import PackSpec, pack
from stoker.runtimes.native.weights.parameters import Parameters

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # raise this when a layout or a quantizer changes, to rebuild cached packs

Model = TypeVar("Model")


@dataclass
class WeightPlan(Generic[Model]):
    checkpoint: Checkpoint
    device: Device
    graph: Callable[[Parameters, Program], Model]
    weights: str | None
    norm_offset: float = 0

    def __post_init__(self) -> None:
        # The dry run's model has the right shapes but uninitialized weights, so it must not be run.
        self.dry_run, self._specs = self._build_with(lambda spec: np.empty(spec.size, np.uint8))
        self.weight_bytes = sum(spec.size for spec in self._specs)
        sources = [file.resolve() for file in dict.fromkeys(spec.tensor.file for spec in self._specs)]
        self._source_digest = self._digest_source()
        version = _digest(FORMAT_VERSION, self._source_digest, list(map(_describe, self._specs)))
        self.weights_digest = (_digest(sources, [spec.format for spec in self._specs]), version)
        self._pack: Pack | None = None

    def build(self) -> Model:
        ends = list(itertools.accumulate(spec.size for spec in self._specs))
        matrices = np.split(np.frombuffer(self._map_pack(), np.uint8), ends[:-1])
        model, _ = self._build_with(dict(zip(self._specs, matrices, strict=True)).__getitem__)
        self._check_source()  # norms and biases are read from it, even if the pack is cached
        return model

    @property
    def check_pack(self) -> Callable[[], None]:
        """A function that raises if the weights were overwritten. Get it after `build`, and call it after each run."""
        return self._pack.check_unchanged if self._pack else lambda: None

    def _build_with(self, packed: Callable[[PackSpec], NDArray[np.uint8]]) -> tuple[Model, list[PackSpec]]:
        params = Parameters(self.checkpoint, self.weights or "q8", self.norm_offset, packed)
        try:
            model = self.graph(params, Program(self.device))
        except ValueError as error:
            raise ModelError(f"{self.checkpoint.config_file}: unsupported model configuration: {error}") from None
        params.check_all_used()
        return model, list(params.specs)

    def _map_pack(self) -> mmap.mmap:
        try:
            self._pack = open_pack(*self.weights_digest, self.weight_bytes, self._specs[0].tensor.file, self._pieces)
            return prefer_huge_pages(self._pack.memory)
        except OSError as error:
            log.warning("Packed weights cannot be cached (%s), so they are packed again at every start", error)
        memory = anonymous_memory(self.weight_bytes)
        for piece in self._pieces():
            memory.write(piece)
        return memory

    def _pieces(self) -> Iterator[memoryview]:
        for spec in self._specs:
            for piece in pack(spec, self.device):
                yield piece.data
        self._check_source()  # or other weights would be cached under this version

    def _digest_source(self) -> str:
        try:
            return weights_digest(self.checkpoint.weight_files)
        except OSError as error:
            raise ModelError(f"{error.filename or self.checkpoint.path} cannot be read: {error.strerror}") from None

    def _check_source(self) -> None:
        if self._digest_source() != self._source_digest:
            raise ModelError(f"{self.checkpoint.path} has changed since the model began to load")


def _describe(spec: PackSpec) -> tuple[object, ...]:
    """Leaves out the paths, since one file may have several."""
    tensors = [(one.name, one.type, one.shape, one.offset) for one in (spec.tensor, spec.input_norm) if one]
    return tensors, spec.paired_head_size, spec.norm_offset, spec.transposed


def _digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
