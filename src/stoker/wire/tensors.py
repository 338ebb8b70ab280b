"""Tensors on the wire: `[dtype, shape, data]`, with the data inline or in a ZeroMQ frame of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec.msgpack import Ext

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_INLINE = 3  # The msgpack extension types 1 and 2 are pickles, and are never read.
_OWN_FRAME_BYTES = 256
_NUMPY_NAMES = {"bfloat16": "<u2", "float8_e4m3fn": "u1", "float8_e5m2": "u1"}
Data = bytes | memoryview  # A view spares the copy of a large tensor.


class Tensor:
    """The data is row-major and little-endian. `dtype` is a PyTorch or NumPy name, such as "float32" or "<f4"."""

    __slots__ = ("data", "dtype", "shape")

    def __init__(self, dtype: str, shape: Sequence[int], data: Data) -> None:
        import numpy as np

        try:
            element = np.dtype(_NUMPY_NAMES.get(dtype, dtype))
        except (TypeError, ValueError, SyntaxError):
            element = np.dtype(object)
        if element.kind not in "biufc":
            raise ValueError(f"{dtype[:32]!r} is not a tensor type")
        if min(shape, default=0) < 0 or math.prod(shape) * element.itemsize != len(data):
            raise ValueError(f"{len(data)} bytes are not a {dtype} tensor of shape {list(shape)}")
        self.dtype, self.shape, self.data = dtype, tuple(shape), data

    @classmethod
    def of(cls, array: "NDArray[Any]") -> Self:
        return cls(array.dtype.name, array.shape, array.tobytes())

    def floats(self) -> "NDArray[np.float32]":
        """Raises ValueError unless it holds floats of 16 bits or more."""
        import numpy as np

        array = np.frombuffer(self.data, _NUMPY_NAMES.get(self.dtype, self.dtype)).reshape(self.shape)
        if self.dtype == "bfloat16":
            return (array.astype(np.uint32) << 16).view(np.float32)
        if array.dtype.kind != "f":
            raise ValueError(f"a {self.dtype} tensor does not hold floats")
        return array.astype(np.float32, copy=False)

    def octets(self) -> "NDArray[np.uint8]":
        """Raises ValueError unless it holds unsigned bytes."""
        import numpy as np

        if self.dtype != "uint8":
            raise ValueError(f"a {self.dtype} tensor does not hold unsigned bytes")
        return np.frombuffer(self.data, np.uint8).reshape(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and all(getattr(self, n) == getattr(other, n) for n in self.__slots__)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype!r}, {list(self.shape)})"


@dataclass
class TensorFrames:
    """The frames that follow a payload. With None, every tensor is written inline."""

    frames: list[Data] | None

    def write(self, tensor: Any) -> tuple[str, tuple[int, ...], Ext | int]:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{type(tensor).__name__} cannot be sent on the wire")
        if self.frames is None or len(tensor.data) < _OWN_FRAME_BYTES:
            return tensor.dtype, tensor.shape, Ext(_INLINE, tensor.data)
        self.frames.append(tensor.data)
        return tensor.dtype, tensor.shape, len(self.frames)

    def read(self, _type: type, value: Any) -> Tensor:
        dtype, shape, data = msgspec.convert(value, tuple[str, list[int], Any])
        if isinstance(data, Ext) and data.code == _INLINE:
            return Tensor(dtype, shape, bytes(data.data))
        if type(data) is int and self.frames and 1 <= data <= len(self.frames):
            return Tensor(dtype, shape, self.frames[data - 1])
        raise ValueError("a tensor's data must be of extension type 3, or the number of a frame")


def read_tensor(value: Any) -> Tensor:
    """Reads an inline tensor from a field that has no type in the schema, such as the finish details."""
    return value if isinstance(value, Tensor) else TensorFrames(None).read(Tensor, value)
