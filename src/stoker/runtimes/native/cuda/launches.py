"""A list of kernel launches, with the memory that they use. The structs are those of `csrc/cuda/`."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph, assign_memory
from stoker.graph.operations import Activation, Buffer, Matrix
from stoker.runtimes.native.cuda.compiler import Module
from stoker.runtimes.native.cuda.device import Device, Workspace
from stoker.runtimes.native.cuda.driver import Allocation, Argument, Launch
from stoker.runtimes.native.weights.packing import packed_size

ACTIVATIONS = {name: index for index, name in enumerate(get_args(Activation))}
_MATRIX = struct.Struct("<QQii")


class StepSize(NamedTuple):
    """Upper bounds on a step. One list of launches serves every step within them."""

    tokens: int
    selected: int
    sequences: int
    segments: int  # of attention's keys, in the longest sequence; 0 if segments are not split among thread blocks


class Rows(NamedTuple):
    address: int = 0
    count_address: int = 0
    width: int = 0
    capacity: int = 0  # the most rows that a step can have

    def packed(self) -> bytes:
        return struct.pack("<QQii", *self)


class GraphMemory:
    """A graph's weights, constants and buffers on the GPU. A constant is copied when it is first asked for."""

    def __init__(self, device: Device, graph: Graph, weights: NDArray[np.uint8]) -> None:
        self.device = device
        self.buffers = graph.buffers
        self.area_of = assign_memory(graph.buffers)  # for each buffer
        self.workspace = Workspace()
        self._weights = device.allocate_from(weights)
        # The keys hold ids, so the values keep their objects alive.
        self._constants: dict[object, tuple[object, Allocation]] = {}

    def constant(self, values: Any, dtype: str = "float32") -> int:
        if values is None:
            return 0
        if (key := (id(values), dtype)) not in self._constants:
            self._constants[key] = values, self.device.allocate_from(np.ascontiguousarray(values, dtype))
        return self._constants[key][1].address

    def matrix_table(self, matrices: Sequence[Matrix], format: str) -> int:
        """The matrices of other formats get empty entries."""
        if (key := (*map(id, matrices), format)) not in self._constants:
            entries = (self._entry(one) if one.format == format else bytes(_MATRIX.size) for one in matrices)
            self._constants[key] = matrices, self.device.allocate_from(b"".join(entries))
        return self._constants[key][1].address

    def _entry(self, matrix: Matrix) -> bytes:
        if matrix.offset + packed_size(matrix.format, matrix.rows, matrix.columns) > self._weights.size:
            raise ValueError("a matrix of that shape does not fit in the packed weights")
        address = self._weights.address + matrix.offset
        return _MATRIX.pack(address, self.constant(matrix.bias), matrix.rows, matrix.columns)


class LaunchList:
    """Collects the launches for one size of step, and reserves their memory."""

    def __init__(self, memory: GraphMemory, step: int, size: StepSize) -> None:
        self.launches: list[Launch] = []
        self.memory = memory
        self.step = step  # its address
        self.size = size
        self.reserve = memory.workspace.reserve

    def rows(self, buffer: Buffer | None) -> Rows:
        if buffer is None:
            return Rows()
        info = self.memory.buffers[buffer]
        capacity = self.size.selected if info.gathered else self.size.tokens
        address = self.reserve(self.memory.area_of[buffer], 4 * capacity * info.width)
        return Rows(address, self.step + 4 * info.gathered, info.width, capacity)  # A step starts with both counts.

    def scratch_rows(self, name: str, like: Rows, width: int) -> Rows:
        return like._replace(address=self.reserve(name, 4 * like.capacity * width), width=width)

    def add(
        self, module: Module, name: str, over: Rows | tuple[int, ...], *arguments: Argument | Rows, spread: bool = False
    ) -> None:
        """`over` has the items in two or three dimensions. For rows, those are the rows and the columns."""
        x, y, z = (over.capacity, over.width, 1) if isinstance(over, Rows) else (*over, 1)[:3]
        if x:
            packed = tuple(one.packed() if isinstance(one, Rows) else one for one in arguments)
            self.launches.append(Launch(self.memory.device.kernel(module, name), (x, y, z), packed, spread))
