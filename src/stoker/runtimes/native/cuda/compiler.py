"""Compiles the files in `csrc/cuda/` with NVRTC, and caches their machine code."""

import ctypes
import logging
import os
import re
from contextlib import suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p, create_string_buffer
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

import xxhash

from stoker.errors import DeviceError
from stoker.home import cache_folder
from stoker.models.runtime_choice import NVRTC_PACKAGE

log = logging.getLogger(__name__)

SOURCES = Path(str(import_module("stoker._kernels").__file__)).with_name("csrc")
# The arithmetic allows no implicit fused multiply-add. NVRTC's defaults keep denormals and round divisions exactly.
_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--fmad=false", "--generate-line-info")
_LIBRARY = re.compile(r"(lib)?nvrtc(-builtins)?(64_[\d_]+\.dll|\.so[\d.]+)")
_CHECKSUM_BYTES = 16
MAX_HEAD_SIZE = 512


class Module(NamedTuple):
    """A source file, and the macros that specialize it."""

    name: str
    macros: tuple[str, ...] = ()  # each as NAME=VALUE


def matmul_module(format: str) -> Module:
    return Module("matmul", (f"FORMAT={format}",))


def attention_module(head_size: int, bits: int, *, adjusts_scores: bool = False) -> Module:
    _check_head_size(head_size)
    return Module("attention", (f"HEAD_SIZE={head_size}", f"KV_BITS={bits}", f"ADJUSTS_SCORES={adjusts_scores:d}"))


def delta_rule_module(key_size: int) -> Module:
    _check_head_size(key_size)
    return Module("delta_rule", (f"KEY_SIZE={key_size}",))


def _check_head_size(size: int) -> None:
    if size > MAX_HEAD_SIZE:
        raise DeviceError(f"the CUDA backend takes heads of up to {MAX_HEAD_SIZE} dimensions, and these have {size}")


ROWWISE, EXPERTS, SAMPLER = Module("rowwise"), Module("experts"), Module("sampler")


def machine_code(module: Module, capability: int) -> bytes:
    """Returns a cubin. It is not PTX, which a driver that is older than the compiler would refuse."""
    key = module, capability, _OPTIONS, metadata.version(NVRTC_PACKAGE), sources_digest()
    name = f"{module.name}-{xxhash.xxh3_128_hexdigest(repr(key).encode())}.cubin"
    with suppress(OSError):
        stored = (cache_folder("cuda") / name).read_bytes()
        code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if xxhash.xxh3_128_digest(code) == checksum:  # The driver can crash on damaged code.
            return code
    log.info("Compiling the GPU's %s kernels", " ".join((module.name, *module.macros)))
    code, _ = compile_module(module, capability)
    try:
        (cache_folder("cuda") / name).write_bytes(code + xxhash.xxh3_128_digest(code))
    except OSError as error:
        log.warning("The GPU's kernels cannot be cached (%s), so they are compiled again at every start", error)
    return code


@cache
def sources_digest() -> str:
    files = sorted(file for folder in ("common", "cuda") for file in (SOURCES / folder).iterdir())
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, files)))


def compile_module(module: Module, capability: int, *more_options: str) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's messages."""
    nvrtc, file = _nvrtc(), SOURCES / "cuda" / f"{module.name}.cu"
    macros = (f"-D{macro}" for macro in module.macros)
    options = [*_OPTIONS, f"--gpu-architecture=sm_{capability}", f"-I{file.parent}", *macros, *more_options]
    nvrtc.nvrtcCreateProgram(byref(program := c_void_p()), file.read_bytes(), os.fsencode(file), 0, None, None)

    def result(kind: str) -> bytes:
        nvrtc[f"nvrtcGet{kind}Size"](program, byref(size := c_size_t()))
        nvrtc[f"nvrtcGet{kind}"](program, data := create_string_buffer(size.value))
        return data.raw

    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*map(os.fsencode, options)))
        messages = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise DeviceError(f"NVRTC cannot compile {file.name} for sm_{capability}: {' '.join(messages.split())}")
        return result("CUBIN"), messages
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


@cache
def _nvrtc() -> ctypes.CDLL:
    files = sorted(str(file.locate()) for file in metadata.files(NVRTC_PACKAGE) or () if _LIBRARY.fullmatch(file.name))
    try:
        # NVRTC opens its built-ins by name, and finds them only if they are loaded already.
        _builtins, nvrtc = map(ctypes.CDLL, files)
    except (OSError, ValueError) as error:
        raise DeviceError(f"the package {NVRTC_PACKAGE} is damaged ({error}); install it again") from None
    return nvrtc
