"""Which runtime will probably take a model, for estimates made before any is imported. `runtimes.choice` decides."""

import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.models.multimodal import VISION
from stoker.options import EngineOptions

if TYPE_CHECKING:
    from stoker.models.checkpoint import Checkpoint

_CPU_LIBRARIES = ("base", "cpu", "blas")


def likely_runtime(checkpoint: "Checkpoint", options: EngineOptions) -> str:
    if options.runtime != "auto":
        return options.runtime
    if checkpoint.format == "gguf":
        offloads = llamacpp_has_gpu_backend() if options.gpu_layers is None else options.gpu_layers
        return "llamacpp" if checkpoint.unsupported or (offloads and options.speculate != "mtp") else "native"
    if checkpoint.format == "safetensors":
        tied = options.weights or options.kv_bits != 16 or options.speculate == "mtp" or VISION in checkpoint.config
        return "mlx" if not tied and is_apple_silicon() and find_spec("mlx_lm") else "native"
    return checkpoint.format


def is_apple_silicon() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def llamacpp_has_gpu_backend() -> bool:
    spec = find_spec("llama_cpp")
    libraries = Path(spec.origin).parent.glob("lib/*ggml-*") if spec and spec.origin else ()
    return any(not file.name.partition("ggml-")[2].startswith(_CPU_LIBRARIES) for file in libraries)
