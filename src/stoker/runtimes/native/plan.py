"""A model is described twice: a dry run over untouched memory finds what to pack, and every mistake, before packing."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import Device, Program
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.runtimes.native.packing import Packing
from stoker.runtimes.native.parameters import Parameters
from stoker.runtimes.native.weight_cache import identify, packed_weights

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
