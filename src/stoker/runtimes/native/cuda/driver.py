"""Calls NVIDIA's driver: a GPU with one stream, its memory, its kernels and CUDA graphs."""

import ctypes
import math
import struct
import sys
import weakref
from collections.abc import Callable, Iterable
from ctypes import addressof, byref, c_char_p, c_int, c_uint64, c_void_p, create_string_buffer
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DeviceError

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
MIN_CAPABILITY = 80  # 8.0 added `mma.m16n8k32` and `cp.async`.
_MIN_DRIVER_VERSION = 13000  # The driver must know the machine code of NVRTC 13.

# These values are from cuda.h.
_NO_GPU = 34, 100  # The driver is the toolkit's stub, or it finds no device.
_SM_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SM_SHARED_BYTES = 16, 75, 76, 81
_MAX_DYNAMIC_SHARED_BYTES, _PREFERRED_SHARED_PERCENT = 8, 9
_STREAM_NON_BLOCKING = 1
_CAPTURE_RELAXED = 2  # The garbage collector may free memory during a capture.
_LAUNCH_CONFIG = struct.Struct("<7I4xQQI4x")
_PROGRAMMATIC_LAUNCH = create_string_buffer(struct.pack("<i4xi60x", 6, 1))  # one launch attribute


class NoGpuError(DeviceError):
    """The machine has no NVIDIA driver, or the driver finds no GPU."""


@cache
def _function(name: str, arguments: int) -> Any:
    try:
        function = ctypes.CDLL(DRIVER)[name]
    except OSError:
        raise NoGpuError(f"NVIDIA's driver is not installed: {DRIVER} cannot be loaded") from None
    function.argtypes = [c_void_p] * arguments  # Every argument is a pointer, or an integer that goes in a register.
    return function


def call(name: str, *arguments: object) -> None:
    if status := _function(name, len(arguments))(*arguments):
        text = c_char_p(b"unknown error")
        _function("cuGetErrorString", 2)(status, byref(text))
        kind = NoGpuError if status in _NO_GPU else DeviceError
        raise kind(f"the GPU's driver reports: {(text.value or b'').decode()} (error {status} in {name})")


def _get(kind: Callable[[], Any], name: str, *arguments: object) -> int:
    """Calls a function whose first argument receives the result."""
    call(name, byref(result := kind()), *arguments)
    return int(result.value)


def _free_when_collected(owner: object, name: str, handle: int) -> None:
    """Ignores a failure, which a lost device has already caused elsewhere."""
    weakref.finalize(owner, _function(name, 1), handle).atexit = False


class Gpu(NamedTuple):
    ordinal: int
    handle: int
    name: str
    capability: int  # 90 stands for 9.0.

    def check_capability(self) -> None:
        if self.capability < MIN_CAPABILITY:
            found, needed = self.capability / 10, MIN_CAPABILITY / 10
            raise DeviceError(f"the GPU's compute capability is {found}, and {needed} is needed")


def find_gpu(ordinal: int) -> Gpu:
    """Takes none of the GPU's memory."""
    call("cuInit", 0)
    if (version := _get(c_int, "cuDriverGetVersion")) < _MIN_DRIVER_VERSION:
        supported = f"CUDA {version // 1000}.{version % 1000 // 10}"
        raise DeviceError(f"NVIDIA's driver supports {supported}, but CUDA 13 is needed; update it to 580 or later")
    if ordinal >= (count := _get(c_int, "cuDeviceGetCount")):
        raise DeviceError(f"there is no GPU cuda:{ordinal}; the driver finds {count}, numbered from 0")
    handle = _get(c_int, "cuDeviceGet", ordinal)
    call("cuDeviceGetName", name := create_string_buffer(256), len(name), handle)
    major, minor = (_get(c_int, "cuDeviceGetAttribute", one, handle) for one in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    return Gpu(ordinal, handle, name.value.decode(), 10 * major + minor)


class Region(NamedTuple):
    """A part of the GPU's memory."""

    address: int
    size: int


class Kernel(NamedTuple):
    """A loaded kernel, with the fields of its `Shape` in `csrc/cuda/step.h`."""

    name: str
    handle: int
    threads: int
    shared_bytes: int
    x: int
    y: int


# Bytes are a struct, and a float has 32 bits. An integer serves for any type of integer or pointer.
Argument = bytes | float | int


class Launch(NamedTuple):
    kernel: Kernel
    items: tuple[int, int, int]  # Each thread block takes `kernel.x` by `kernel.y` of the first two dimensions.
    arguments: tuple[Argument, ...]
    spread: bool = False  # whether every multiprocessor should get equally many thread blocks


class Stream:
    """Runs copies and kernels on one GPU, in order. Only the thread that opened it may use it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        call("cuCtxSetCurrent", _get(c_uint64, "cuDevicePrimaryCtxRetain", gpu.handle))
        self._handle = _get(c_uint64, "cuStreamCreate", _STREAM_NON_BLOCKING)
        self._overlaps_kernels = gpu.capability >= 90
        self._sm_count = _get(c_int, "cuDeviceGetAttribute", _SM_COUNT, gpu.handle)
        self._sm_shared_bytes = _get(c_int, "cuDeviceGetAttribute", _SM_SHARED_BYTES, gpu.handle)

    def free_memory(self) -> int:
        return _get(c_uint64, "cuMemGetInfo_v2", byref(c_uint64()))

    def upload(self, address: int, data: Any) -> None:
        """Copies bytes or an array, and waits, so that the caller may free it."""
        if size := memoryview(data).nbytes:
            source = data if isinstance(data, bytes) else np.frombuffer(data, np.uint8).ctypes.data
            call("cuMemcpyHtoDAsync_v2", address, source, size, self._handle)
            self.wait()

    def download(self, address: int, target: NDArray[Any]) -> None:
        if target.size:
            call("cuMemcpyDtoHAsync_v2", target.ctypes.data, address, target.nbytes, self._handle)
            self.wait()

    def copy(self, source: Region, target: Region) -> None:
        call("cuMemcpyDtoDAsync_v2", target.address, source.address, source.size, self._handle)

    def clear(self, region: Region) -> None:
        call("cuMemsetD8Async", region.address, 0, region.size, self._handle)

    def wait(self) -> None:
        """Raises if any earlier work failed."""
        call("cuStreamSynchronize", self._handle)

    def load_module(self, image: bytes) -> int:
        return _get(c_uint64, "cuModuleLoadData", image)

    def find_kernel(self, module: int, name: str) -> Kernel:
        handle = _get(c_uint64, "cuModuleGetFunction", module, name.encode())
        shape = np.empty(4, np.int32)
        self.download(_get(c_uint64, "cuModuleGetGlobal_v2", None, module, f"{name}_shape".encode()), shape)
        kernel = Kernel(name, handle, *shape.tolist())
        call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_BYTES, self._shared_bytes_to_spread(kernel, 1))
        # Two kernels can share a multiprocessor only if they split its memory alike between L1 and shared memory.
        call("cuFuncSetAttribute", handle, _PREFERRED_SHARED_PERCENT, 100)
        return kernel

    def _shared_bytes_to_spread(self, kernel: Kernel, blocks: int) -> int:
        """Returns so much shared memory for each thread block that no multiprocessor can take more than its share.

        A kernel that overlaps the previous one would otherwise crowd onto the multiprocessors that become free first.
        """
        if not self._overlaps_kernels:
            return kernel.shared_bytes
        share = -(-blocks // self._sm_count)
        # The driver adds a little to each thread block's memory, so one more does not fit.
        return max(kernel.shared_bytes, self._sm_shared_bytes // (share + 1))

    def launch(self, launch: Launch) -> None:
        kernel, (x, y, z), arguments, spread = launch
        values = list(map(_pack, arguments))
        pointers = (c_char_p * len(values))(*values)
        grid, block = (-(-x // kernel.x), -(-y // kernel.y), z), (kernel.threads, 1, 1)
        attributes = addressof(_PROGRAMMATIC_LAUNCH), self._overlaps_kernels
        shared_bytes = self._shared_bytes_to_spread(kernel, math.prod(grid)) if spread else kernel.shared_bytes
        config = _LAUNCH_CONFIG.pack(*grid, *block, shared_bytes, self._handle, *attributes)
        call("cuLaunchKernelEx", config, kernel.handle, pointers, None)

    def capture(self, launches: Iterable[Launch]) -> Callable[[], None]:
        """Returns a function that starts all the launches as one CUDA graph."""
        call("cuStreamBeginCapture_v2", self._handle, _CAPTURE_RELAXED)
        try:
            for launch in launches:
                self.launch(launch)
        finally:  # If this fails too, the launch's error is the one to report. Otherwise the next call fails.
            _function("cuStreamEndCapture", 2)(self._handle, byref(graph := c_uint64()))
        executable = _get(c_uint64, "cuGraphInstantiateWithFlags", graph.value, 0)
        call("cuGraphDestroy", graph.value)

        def start() -> None:
            call("cuGraphLaunch", executable, self._handle)

        _free_when_collected(start, "cuGraphExecDestroy", executable)
        return start


def _pack(argument: Argument) -> bytes:
    return (
        argument
        if isinstance(argument, bytes)
        else struct.pack("<f" if isinstance(argument, float) else "<q", argument)
    )


class Allocation:
    """Memory on the GPU, which is freed with this object."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = _get(c_uint64, "cuMemAlloc_v2", max(size, 1))
        _free_when_collected(self, "cuMemFree_v2", self.address)
