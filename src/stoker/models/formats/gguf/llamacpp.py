"""llama.cpp's log, devices and model loading. Importing this needs the llamacpp extra."""

import ctypes
import functools
import logging
import os
import weakref
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp._ggml import libggml

log = logging.getLogger(__name__)

api: Any = llama_cpp  # its annotations describe ctypes' objects, not the Python values that it takes
_ERROR = 4  # in ggml_log_level
_GPU_KINDS = (1, 2)  # in ggml_backend_dev_type: discrete and integrated
_errors: deque[str] = deque(maxlen=64)


class GgmlDevice(NamedTuple):
    name: str
    free: int  # bytes
    is_gpu: bool


def _on_log(level: int, text: bytes, _: object) -> None:
    if line := " ".join(text.decode(errors="replace").split()).strip("."):
        log.debug("llama.cpp: %s", line)
        if level == _ERROR:
            _errors.append(line)


_log_callback = api.llama_log_callback(_on_log)
_start_backends = functools.cache(api.llama_backend_init)


def start() -> None:
    api.llama_log_set(_log_callback, None)  # each time, as another user of the library may have set its own
    _start_backends()


def take_error() -> str:
    """Returns the first error logged since the last call. Later ones only repeat that something failed."""
    first = _errors[0] if _errors else "it gave no reason"
    _errors.clear()
    return first


def load_model(owner: object, file: Path, **model_params: int) -> Any:
    """Returns a handle that is freed with `owner`. If it is null, `take_error` says why."""
    start()
    take_error()
    settings = api.llama_model_default_params()
    # llama.cpp's AMX kernels crash if compiled with GCC 12. Without repacked weights, they never run.
    settings.use_extra_bufts = b"AMX_INT8 = 1" not in api.llama_print_system_info()
    for name, value in model_params.items():
        setattr(settings, name, value)
    if model := api.llama_model_load_from_file(os.fsencode(file), settings):
        weakref.finalize(owner, api.llama_model_free, model)
    return model


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Calls a ggml function that the Python bindings omit."""
    return ctypes.CFUNCTYPE(result, *map(type, arguments))((name, libggml))(*arguments)


def devices() -> list[GgmlDevice]:
    start()
    found = []
    for index in range(_ggml("ggml_backend_dev_count", ctypes.c_size_t)):
        device = ctypes.c_void_p(_ggml("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t(index)))
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        _ggml("ggml_backend_dev_memory", None, device, ctypes.pointer(free), ctypes.pointer(total))
        name = _ggml("ggml_backend_dev_name", ctypes.c_char_p, device).decode()
        found.append(GgmlDevice(name, free.value, _ggml("ggml_backend_dev_type", ctypes.c_int, device) in _GPU_KINDS))
    return found


def accelerators() -> list[GgmlDevice]:
    return [device for device in devices() if device.is_gpu]
