"""The rule that chooses a runtime for a model. The loader, the memory estimate and `doctor` all use it."""

import platform
import sys
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

from msgspec.structs import replace

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.extras import llamacpp_libraries, llamacpp_obstacle, mlx_obstacle
from stoker.models.families import DECODERS, ENCODERS, whisper
from stoker.models.formats.gguf.translation import named_tensors
from stoker.models.pooling import read_pooling
from stoker.models.speech import check_speech_model, transcribes
from stoker.models.tensors import QUANT_BLOCKS
from stoker.models.vision import usable_vision
from stoker.options import EngineOptions


class RuntimeSpec(NamedTuple):
    module: str  # the runtime is installed if this module is
    formats: tuple[str, ...]
    options: tuple[str, ...] = ()  # which of the `restricted_options` it supports
    obstacle: Callable[[Checkpoint], str] = lambda checkpoint: ""  # why the headers rule it out, unless it is native


# Without an accelerator, earlier entries are preferred. A runtime's package and its extra share its name.
RUNTIMES = {
    "native": RuntimeSpec(
        "stoker._kernels",
        ("gguf", "safetensors", "mlx"),
        ("weights", "kv_bits", "device", "gpu_layers=0", "speculate=mtp", "lora"),
    ),
    "llamacpp": RuntimeSpec("llama_cpp", ("gguf",), ("kv_bits", "gpu_layers", "gpu_layers=0"), llamacpp_obstacle),
    "onnx": RuntimeSpec("onnxruntime", ("onnx",), ("providers",)),
    "mlx": RuntimeSpec("mlx_lm", ("safetensors", "mlx"), (), mlx_obstacle),
}

NVRTC_PACKAGE = "nvidia-cuda-nvrtc"  # what the cuda extra installs
SLOW_FALLBACK = "MLX is very slow on a CPU; a GGUF file of this model would be much faster"
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

# Returns the name of the accelerator that a runtime would use, or "" for the CPU.
AcceleratorProbe = Callable[[str], str]


def _runtimes_for(format: str) -> list[str]:
    return [name for name, spec in RUNTIMES.items() if format in spec.formats]


def restricted_options(options: EngineOptions) -> list[str]:
    """Returns the options that are set and that only some runtimes support."""
    is_set = {
        "weights": options.weights,
        "kv_bits": options.kv_bits == 8,
        "device": options.device != "auto",
        "gpu_layers": options.gpu_layers,
        "gpu_layers=0": options.gpu_layers == 0,
        "providers": options.providers,
        "speculate=mtp": options.speculate == "mtp",
        "lora": options.lora,
    }
    return [option for option, value in is_set.items() if value]


def options_for_format(options: EngineOptions, format: str) -> EngineOptions:
    """Resets the options that only other formats support, so that one command line can serve several formats."""
    kept = {option for name in _runtimes_for(format) for option in RUNTIMES[name].options}
    kept |= {"speculate=mtp", "lora"}  # a model that cannot have these is refused instead
    if format == "gguf":
        kept.remove("weights")
    fields = [option.partition("=")[0] for option in restricted_options(options) if option not in kept]
    return replace(options, **{field: getattr(EngineOptions(), field) for field in fields})


def candidate_runtimes(checkpoint: Checkpoint, options: EngineOptions, accelerator: AcceleratorProbe) -> dict[str, str]:
    """Maps the runtimes to try, best first, to the reason for each. Raises if there is none."""
    if transcribes(checkpoint):
        check_speech_model(checkpoint, options)
        _eligible_runtimes(checkpoint.format, options)  # It refuses the other runtimes' options.
        return {"native": "only it runs speech models"}
    names, reason = _eligible_runtimes(checkpoint.format, options)
    if len(names) == 1:
        return {names[0]: reason}
    devices = {name: device for name in names if options.gpu_layers != 0 and (device := accelerator(name))}
    # Only the native runtime has vision encoders. But whoever chose MLX's quantization wants MLX's GPU.
    if devices and "native" not in devices and checkpoint.format != "mlx" and usable_vision(checkpoint):
        faster, device = next(iter(devices.items()))
        reason = f"only it takes this model's images; for text alone, runtime {faster} would use {device}"
        return dict.fromkeys(names, reason)
    accelerated = {name: f"it can use {device}" for name, device in devices.items()}
    if "native" in devices:  # It may yet find that the model does not fit there.
        accelerated["native"] = f"it supports the {devices['native']}"
    return accelerated | {name: f"{reason}, and no accelerator is in use" for name in names if name not in devices}


def _eligible_runtimes(format: str, options: EngineOptions) -> tuple[list[str], str]:
    """Returns the runtimes that support the format and the options, and why."""
    names = _runtimes_for(format)
    reason = f"the model's format is {format}"
    if options.runtime != "auto":
        if options.runtime not in names:
            choices = " or ".join(names)
            raise ModelError(f"runtime {options.runtime} cannot run a model in {format} format; use {choices}")
        names, reason = [options.runtime], "it was asked for"
    if options.weights and format == "gguf":
        raise ModelError("the weights option is for safetensors; a GGUF file runs as it is stored")
    for option in restricted_options(options):
        supporting = [name for name, spec in RUNTIMES.items() if option in spec.options]
        remaining = [name for name in names if name in supporting]
        if not remaining:
            why = "" if names == _runtimes_for(format) else f": {reason}"
            problem = f"the {option} option is for the {' or '.join(supporting)} runtime"
            raise ModelError(f"{problem}, but this model runs on {' or '.join(names)}{why}")
        if remaining != names:
            names, reason = remaining, f"the {option} option needs it"
            if option == "device" and options.device == "cpu":  # A restart sets this too, to stay on the CPU.
                reason = "the device is set to cpu"
    return names, reason


def native_obstacle(checkpoint: Checkpoint) -> str:
    """Returns why the native runtime cannot generate with this model, or "" if the headers show no reason."""
    if checkpoint.unsupported:
        return checkpoint.unsupported
    if checkpoint.model_type not in DECODERS:
        return f"the architecture {checkpoint.model_type!r} is not supported"
    try:
        checkpoint.parse_config(DECODERS[checkpoint.model_type].config)
    except ModelError as error:
        return str(error).removeprefix(f"{checkpoint.config_file}: ")
    if checkpoint.format != "gguf":
        return ""
    if types := sorted({tensor.type for tensor in checkpoint.tensors.values()} - QUANT_BLOCKS.keys()):
        return f"its tensors of type {', '.join(types)} are not supported"
    unknown = next((name for name in named_tensors(checkpoint) if name.startswith("blk.")), None)
    return f"tensor {unknown} is not part of a supported architecture" if unknown else ""


def may_fall_back(checkpoint: Checkpoint) -> bool:
    """llama.cpp is the reference for GGUF, but mlx-lm may silently ignore a setting that the native runtime refused."""
    return checkpoint.format != "safetensors" or checkpoint.model_type not in DECODERS


def generates(checkpoint: Checkpoint) -> bool:
    """Whether a model that does not pool is made to continue text."""
    classes = checkpoint.config.get("architectures")
    named = not isinstance(classes, list) or any(str(name).endswith(_GENERATING_CLASSES) for name in classes)
    return named and not checkpoint.config.get("is_encoder_decoder") and not transcribes(checkpoint)


def check_pooling_model(checkpoint: Checkpoint, options: EngineOptions, task: str) -> None:
    if options.runtime not in ("auto", "native") or checkpoint.format not in RUNTIMES["native"].formats:
        needs = "safetensors or GGUF, and the native runtime"
        raise ModelError(f"{checkpoint.path}: a model that embeds or reranks needs {needs}")
    if checkpoint.unsupported:
        raise ModelError(f"{checkpoint.path}: {checkpoint.unsupported}")
    if options.weights and checkpoint.format == "gguf":
        raise ModelError("the weights option is for safetensors; a GGUF file runs as it is stored")
    supported = [name for name in (*ENCODERS, *DECODERS) if name not in whisper.FAMILIES]
    if checkpoint.model_type not in supported:
        problem = f"{checkpoint.config_file}: the architecture {checkpoint.model_type!r} is not supported"
        raise ModelError(f"{problem}; supported to {task}: {', '.join(supported)}")


def predict_runtime(
    checkpoint: Checkpoint, options: EngineOptions, accelerator: AcceleratorProbe, native_refusal: str = ""
) -> str:
    """Returns the runtime that the loader will use if it is installed. Raises if the headers show that all refuse.

    `native_refusal` is a reason that the caller has found by building the model's graph.
    """
    if pooling := read_pooling(checkpoint):
        check_pooling_model(checkpoint, options, pooling.task)
        if native_refusal:
            raise ModelError(f"{checkpoint.path} cannot run on the native runtime: {native_refusal}")
        return "native"
    refusals = []
    for name in candidate_runtimes(checkpoint, options, accelerator):
        is_native = name == "native"
        obstacle = (native_obstacle(checkpoint) or native_refusal) if is_native else RUNTIMES[name].obstacle(checkpoint)
        if not obstacle:
            return name
        refusals.append(f"on the {name} runtime: {obstacle}")
        if is_native and not may_fall_back(checkpoint):
            break
    raise ModelError(f"{checkpoint.path} cannot run {'; nor '.join(refusals)}{_alternative(checkpoint)}")


def _alternative(checkpoint: Checkpoint) -> str:
    if checkpoint.format == "gguf" or transcribes(checkpoint):
        return ""
    if checkpoint.model_type in DECODERS:
        has_mlx = checkpoint.format == "safetensors" and is_installed("mlx") and not mlx_obstacle(checkpoint)
        other = "; --runtime mlx may run it too, but may ignore a setting" if has_mlx else ""
        return f"; try the model's original repository, or a GGUF file of it{other}"
    return "; a GGUF file of it may run, with the llamacpp extra"


def runtime_for_estimate(checkpoint: Checkpoint, options: EngineOptions) -> str:
    """Never raises, because a server also lists models that will then fail to load."""
    try:
        return predict_runtime(checkpoint, options, built_for_accelerator)
    except ModelError:
        return _runtimes_for(checkpoint.format)[0]


def is_installed(runtime: str) -> bool:
    return find_spec(RUNTIMES[runtime].module) is not None


def built_for_accelerator(runtime: str) -> str:
    """An `AcceleratorProbe` that reads only the installed files, and so assumes that the hardware is present.

    The frontend uses it because importing a GPU build is slow, and a driver can crash the process.
    """
    if runtime == "native" and list(metadata.distributions(name=NVRTC_PACKAGE)):
        return "CUDA"
    if runtime == "llamacpp" and (folder := llamacpp_libraries()):
        backends = [file.name.partition("ggml-")[2] for file in folder.glob("*ggml-*")]
        if any(not backend.startswith(("base", "cpu", "blas")) for backend in backends):
            return "GPU"
    if runtime == "mlx" and is_installed(runtime):
        if (sys.platform, platform.machine()) == ("darwin", "arm64"):
            return "Apple silicon"
        if any(list(metadata.distributions(name=name)) for name in ("mlx-cuda", "mlx-cuda-12", "mlx-cuda-13")):
            return "CUDA"
    return ""
