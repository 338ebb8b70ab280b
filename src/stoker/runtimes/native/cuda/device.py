"""An open GPU with its compiled kernels, and arrays in its memory."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stoker.graph.operations import Floats
from stoker.runtimes.native.cuda import compiler
from stoker.runtimes.native.cuda.compiler import Module
from stoker.runtimes.native.cuda.driver import Allocation, Gpu, Kernel, Stream


class Device(Stream):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._modules: dict[Module, int] = {}
        self._kernels: dict[tuple[Module, str], Kernel] = {}

    def kernel(self, module: Module, name: str) -> Kernel:
        if (module, name) not in self._kernels:
            if module not in self._modules:
                self._modules[module] = self.load_module(compiler.machine_code(module, self.gpu.capability))
            self._kernels[module, name] = self.find_kernel(self._modules[module], name)
        return self._kernels[module, name]

    def allocate_from(self, data: Any) -> Allocation:
        """Copies bytes or an array to new memory."""
        allocation = Allocation(memoryview(data).nbytes)
        self.upload(allocation.address, data)
        return allocation


open_device = cache(Device)  # A model and its draft model share their kernels.


class Workspace:
    """Named areas of memory, each of which grows on demand and then loses its contents."""

    def __init__(self) -> None:
        self.areas: dict[object, Allocation] = {}
        self.reallocations = 0  # This counts how often an area has changed its address.

    def reserve(self, name: object, size: int) -> int:
        """Returns the area's address."""
        if name not in self.areas or self.areas[name].size < size:
            self.reallocations += self.areas.pop(name, None) is not None
            self.areas[name] = Allocation(size)
        return self.areas[name].address


class Packer:
    """Joins arrays for one upload. A struct refers to them by their offsets, to which the kernels add its address."""

    def __init__(self, header_bytes: int) -> None:
        self.data = bytearray(header_bytes)

    def add(self, data: Any) -> int:
        """Returns the offset of bytes or an array. None gets 0."""
        if data is None:
            return 0
        self.data += bytes(-len(self.data) % 8)
        offset = len(self.data)
        self.data += data if isinstance(data, bytes) else data.tobytes()
        return offset


class DeviceArray:
    """A row or a matrix of floats that stays on the GPU until numpy asks for its values. Slices are views."""

    def __init__(self, device: Device, owner: Allocation, address: int, shape: tuple[int, ...], stride: int) -> None:
        self._device = device
        self._owner = owner
        self.address = address
        self.shape = shape
        self._stride = stride  # in floats, along the first axis

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["DeviceArray"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        rows, columns = index if isinstance(index, tuple) and len(index) == 2 else (index, slice(None))
        if len(self.shape) == 1 or not (isinstance(rows, int) or _is_run(rows)) or not _is_run(columns):
            return self.copy()[index]
        is_row = isinstance(rows, int)
        kept: Any = range(self.shape[0])[rows]
        columns = range(self.shape[1])[columns]
        first, stride = (kept, 1) if is_row else (kept.start, self._stride)
        shape = (len(columns),) if is_row else (len(kept), len(columns))
        address = self.address + 4 * (first * self._stride + columns.start)
        return DeviceArray(self._device, self._owner, address, shape, stride)

    def copy(self) -> Floats:
        """Returns the values on the host."""
        if len(self.shape) == 2 and self.shape[1] != self._stride:
            return np.array([row.copy() for row in self], np.float32).reshape(self.shape)
        self._device.download(self.address, values := np.empty(self.shape, np.float32))
        return values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return np.asarray(self.copy(), dtype)


def _is_run(index: object) -> bool:
    return isinstance(index, slice) and index.step is None
