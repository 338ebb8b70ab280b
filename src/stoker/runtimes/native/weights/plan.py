"""Packed weights on disk: written once, then memory-mapped and shared by every process that uses them."""

import fcntl
import hashlib
import itertools
import logging
import mmap
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Device, Program
from stoker.errors import ModelError
from stoker.home import cache_folder
from stoker.models import packs
from stoker.models.checkpoint import Checkpoint
from stoker.options import format_size
from stoker.runtimes.native.kv.blocks import prefer_huge_pages
from stoker.runtimes.native.weights.packing import Packing, pack
from stoker.runtimes.native.weights.parameters import Parameters

Described = TypeVar("Described")


class Plan(Generic[Described]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        describe: Callable[[Parameters, Program], Described],
        weights: str | None,
        norm_offset: float = 0,
    ) -> None:
        self._checkpoint, self._device, self._describe = checkpoint, device, describe
        self._weights, self._norm_offset = weights or "q8", norm_offset
        # The sketch has the right shapes, but must not be run.
        self.sketch, self._packings = self._run(lambda packing: np.empty(packing.size, np.uint8))
        self.weight_bytes = sum(packing.size for packing in self._packings)
        self.identity = identify(self._packings)

    def build(self) -> Described:
        return self._run(packed_weights(self._packings, self._device).__getitem__)[0]

    def _run(self, packed: Callable[[Packing], NDArray[np.uint8]]) -> tuple[Described, list[Packing]]:
        parameters = Parameters(self._checkpoint, self._weights, self._norm_offset, packed)
        try:
            described = self._describe(parameters, Program(self._device))
        except ValueError as error:
            raise ModelError(f"{self._checkpoint.config_file}: unsupported model configuration: {error}") from None
        parameters.check_all_used()
        return described, list(parameters.packings)


log = logging.getLogger(__name__)

# Raise this whenever a layout or an encoder changes. Files of other versions are rebuilt.
FORMAT_VERSION = 1


def packed_weights(packings: Sequence[Packing], device: Device) -> dict[Packing, NDArray[np.uint8]]:
    """A file is the matrices back to back. Its name says which model it is for, and for which state of its files."""
    offsets = list(itertools.accumulate((packing.size for packing in packings), initial=0))
    try:
        memory = _map_file(packings, offsets[-1], device)
    except OSError as error:
        log.warning("Packed weights cannot be cached (%s), so they are packed again at every start", error)
        memory = mmap.mmap(-1, offsets[-1], flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        prefer_huge_pages(memory)
        _write(packings, device, memory)
    data = np.frombuffer(memory, np.uint8)
    return {
        packing: data[start:end] for packing, (start, end) in zip(packings, itertools.pairwise(offsets), strict=True)
    }


def identify(packings: Sequence[Packing]) -> tuple[str, str]:
    """Digests of which model this is, and of the state of its files."""
    sources = [file.resolve() for file in dict.fromkeys(packing.tensor.file for packing in packings)]
    model = _digest(sources, [packing.format for packing in packings])
    state = _digest(
        FORMAT_VERSION,
        [(status.st_size, status.st_mtime_ns, status.st_ino) for status in map(Path.stat, sources)],
        [(packing.tensor.name, packing.paired_head_size) for packing in packings],
    )
    return model, state


def _map_file(packings: Sequence[Packing], size: int, device: Device) -> mmap.mmap:
    model, state = identify(packings)
    file = cache_folder(packs.FOLDER) / f"{model}-{state}.pack"
    if not _is_whole(file, size):
        with file.with_name(f"{model}.lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(file, size):
                os.write(lock.fileno(), os.fsencode(packings[0].tensor.file.resolve()))
                for outdated in [*file.parent.glob(f"{model}-*"), *packs.orphaned_packs(file.parent)]:
                    outdated.unlink(missing_ok=True)
                log.info("Packing the weights (%s), once, into %s", format_size(size), file.parent)
                _write_file(packings, device, file)
    with file.open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    prefer_huge_pages(memory)
    return memory


def _write_file(packings: Sequence[Packing], device: Device, file: Path) -> None:
    partial = file.with_suffix(".partial")
    try:
        with partial.open("wb") as stream:
            _write(packings, device, stream)
            stream.flush()
            os.fsync(stream.fileno())
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)


def _write(packings: Sequence[Packing], device: Device, stream: BinaryIO | mmap.mmap) -> None:
    for packing in packings:
        for piece in pack(packing, device):
            stream.write(piece.data)


def _is_whole(file: Path, size: int) -> bool:
    return file.exists() and file.stat().st_size == size


def _digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
