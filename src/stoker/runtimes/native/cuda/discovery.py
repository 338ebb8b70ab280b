"""Finds the GPU that the `device` option asks for."""

from stoker.errors import DeviceError
from stoker.models.extras import install_command
from stoker.models.runtime_choice import built_for_accelerator
from stoker.options import EngineOptions
from stoker.runtimes.native.cuda.driver import Gpu, NoGpuError, find_gpu


class MissingExtraError(DeviceError):
    """The GPU and its driver suit the CUDA backend, but NVRTC is not installed."""


def wanted_gpu(options: EngineOptions) -> Gpu | None:
    """Returns the GPU that the native runtime should try, or None for the CPU. Raises if that GPU cannot be used."""
    automatic = options.device == "auto"
    if options.device == "cpu" or (automatic and options.gpu_layers == 0):
        return None
    try:
        gpu = find_gpu(int(options.device.partition(":")[2] or 0))
    except NoGpuError:
        if automatic:
            return None
        raise
    if not built_for_accelerator("native"):
        gpu.check_capability()  # The extra would not help a GPU that is too old.
        raise MissingExtraError(f"the {gpu.name} needs the cuda extra; to add it, run: {install_command('cuda')}")
    return gpu


def gpu_name(device: str) -> str:
    """Returns the name of the GPU that `device` chooses, or "" for the CPU. Raises if it cannot be used."""
    if (gpu := wanted_gpu(EngineOptions(device=device))) is None:
        return ""
    gpu.check_capability()
    return gpu.name
