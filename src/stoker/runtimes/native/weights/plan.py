"""Builds a model twice: a dry run finds errors and lists the matrices, which are then packed for the real build."""

import hashlib
import itertools
import logging
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Device, Program
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.weight_cache import ensure_pack
from stoker.runtimes.native.kv import anonymous_memory, prefer_huge_pages
from stoker.runtimes.native.weights.packing import PackSpec, pack
from stoker.runtimes.native.weights.parameters import Parameters

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # raise this when a layout or a quantizer changes, to rebuild cached packs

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
        version = _digest(
            FORMAT_VERSION,
            [(status.st_size, status.st_mtime_ns, status.st_ino) for status in map(Path.stat, sources)],
            [(spec.tensor.name, spec.paired_head_size) for spec in self._specs],
        )
        self.weights_digest = (_digest(sources, [spec.format for spec in self._specs]), version)

    def build(self) -> Model:
        ends = list(itertools.accumulate(spec.size for spec in self._specs))
        matrices = np.split(np.frombuffer(self._map_pack(), np.uint8), ends[:-1])
        return self._build_with(dict(zip(self._specs, matrices, strict=True)).__getitem__)[0]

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
            file = ensure_pack(*self.weights_digest, self.weight_bytes, self._specs[0].tensor.file, self._write_pack)
            with file.open("rb") as stream:
                return prefer_huge_pages(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            log.warning("Packed weights cannot be cached (%s), so they are packed again at every start", error)
        memory = anonymous_memory(self.weight_bytes)
        self._write_pack(memory)
        return memory

    def _write_pack(self, stream: BinaryIO | mmap.mmap) -> None:
        for spec in self._specs:
            for piece in pack(spec, self.device):
                stream.write(piece.data)


def _digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
