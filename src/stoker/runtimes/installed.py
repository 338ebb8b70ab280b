"""Detects the installed runtimes and their accelerators. Run as a module, it prints them as JSON for `doctor`."""

import json
import sys
from importlib import import_module

from stoker.errors import DeviceError
from stoker.models.extras import install_command
from stoker.models.runtime_choice import RUNTIMES, built_for_accelerator, is_installed

_CUDA_DISCOVERY = "stoker.runtimes.native.cuda.discovery"


def accelerator(runtime: str) -> str:
    """An `AcceleratorProbe` that asks the runtime's library. It does not import a CPU build of llama.cpp or MLX."""
    device = built_for_accelerator(runtime)
    try:
        if runtime == "native":
            return str(import_module(_CUDA_DISCOVERY).gpu_name("auto"))
        if runtime == "llamacpp" and device:
            return ", ".join(gpu.name for gpu in import_module("stoker.models.formats.gguf.llamacpp").accelerators())
        if runtime == "mlx" and device == "CUDA" and not import_module("mlx.core").cuda.is_available():
            return ""
        if runtime == "onnx":
            return ", ".join(import_module("stoker.runtimes.onnx.loading").accelerators())
    except (DeviceError, ImportError, OSError, RuntimeError):  # it is not installed, or its driver is missing
        return ""
    return device


def survey(device: str = "auto") -> dict[str, dict[str, object]]:
    runtimes: dict[str, dict[str, object]] = {
        name: {"installed": True, "accelerator": accelerator(name)}
        if is_installed(name)
        else {"installed": False, "install": install_command(name)}
        for name in RUNTIMES
    }
    discovery = import_module(_CUDA_DISCOVERY)
    try:
        runtimes["native"]["accelerator"] = discovery.gpu_name(device)
    except DeviceError as error:
        needs_extra = isinstance(error, discovery.MissingExtraError)
        runtimes["native"] |= {"accelerator": "", "problem": str(error), "needs_cuda_extra": needs_extra}
    return runtimes


if __name__ == "__main__":
    print(json.dumps(survey(*sys.argv[1:])))
