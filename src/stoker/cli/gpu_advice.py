"""What `doctor` says about a GPU that no runtime uses."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker.models.extras import install_command, llamacpp_build_command
from stoker.models.runtime_choice import built_for_accelerator

_VULKAN = "VULKAN", "the Vulkan SDK"
_LLAMACPP_BUILDS = {  # the backend, and what its build needs
    "NVIDIA": ("CUDA", "the CUDA Toolkit"),
    "AMD": _VULKAN,
    "Intel": _VULKAN,
    "Apple": ("METAL", "Xcode's command line tools"),
}


def describe_unused_gpu(vendors: Sequence[str], runtimes: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yields labelled lines for the first of `vendors`. `runtimes` is the survey of `runtimes/installed.py`."""
    if any(runtimes[name].get("accelerator") for name in ("native", "llamacpp", "mlx")):
        return
    cuda = runtimes["native"].get("needs_cuda_extra")  # Under WSL, only the driver shows the GPU.
    if not cuda and not vendors:
        return
    vendor = "NVIDIA" if cuda else vendors[0]
    yield "Unused GPU", f"{vendor}; models run on the CPU"
    if cuda:
        yield "To use it natively", f"run: {install_command('cuda')}"
    if vendor == "Apple":
        yield "To use it with MLX", f"run: {install_command('mlx')}"
    backend, toolkit = _LLAMACPP_BUILDS[vendor]
    steps = f"install {toolkit} and a C++ compiler" if vendor != "Apple" else f"install {toolkit}"
    if built_for_accelerator("llamacpp"):
        steps = f"check its driver, since llama.cpp is built for a GPU but finds none. Or else {steps}"
    yield "To use it with llama.cpp", f"{steps}, run the next line, and give a GGUF model with --runtime llamacpp"
    yield "Command", llamacpp_build_command(backend)
