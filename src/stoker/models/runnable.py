"""Says whether an installed runtime can run a model, without loading it. `doctor` and downloads ask this."""

import platform
import sys
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.extras import install_command
from stoker.models.mtp_head import is_mtp_head
from stoker.models.pooling import read_pooling
from stoker.models.runtime_choice import (
    RUNTIMES,
    AcceleratorProbe,
    built_for_accelerator,
    generates,
    is_installed,
    native_obstacle,
    options_for_format,
    predict_runtime,
)
from stoker.models.speech import transcribes
from stoker.options import EngineOptions
from stoker.system import run_module


def check_runnable(checkpoint: Checkpoint, options: EngineOptions | None, *, builds_graph: bool = True) -> str:
    """Returns the runtime that would run the model, or raises. Without `options`, it may be one that must be named."""
    if is_mtp_head(checkpoint) and not options:
        return "native"
    given = options_for_format(options or EngineOptions(), checkpoint.format)
    try:
        runtime, refusal = verify_runtime(checkpoint, given, built_for_accelerator, builds_graph=builds_graph)
    except ModelError:
        for name in filter(
            is_installed, () if options or not _may_generate(checkpoint) else RUNTIMES.keys() - {"native"}
        ):
            with suppress(ModelError):
                return predict_runtime(checkpoint, replace(given, runtime=name), built_for_accelerator)
        raise
    if not is_installed(runtime):
        raise ModelError(missing_extra(checkpoint, runtime, install_command(runtime), refusal))
    return runtime


def verify_runtime(
    checkpoint: Checkpoint, options: EngineOptions, accelerator: AcceleratorProbe, *, builds_graph: bool = True
) -> tuple[str, str]:
    """Like `predict_runtime`, but also builds the native graph. Also returns why the native runtime refuses, or ""."""
    if is_mtp_head(checkpoint):
        raise ModelError(f"{checkpoint.path} is a draft head; name its model, and add --speculate mtp")
    pools = read_pooling(checkpoint) is not None
    refusal = "" if pools or checkpoint.format == "onnx" else native_obstacle(checkpoint)
    if not pools and (refusal or checkpoint.format == "onnx") and not _may_generate(checkpoint):
        problem = "is not made to generate text, or to embed or rerank in a known way"
        raise ModelError(f"{checkpoint.path} {problem}: its architecture is {checkpoint.model_type!r}")
    runtime = predict_runtime(checkpoint, options, accelerator)
    if runtime == "native" and builds_graph and (refusal := _graph_refusal(checkpoint.path)):
        runtime = predict_runtime(checkpoint, options, accelerator, refusal)
    return runtime, refusal


def _may_generate(checkpoint: Checkpoint) -> bool:
    """A class such as ChatGLMModel does not say what it is for. It may generate if an extra is there to try it."""
    if generates(checkpoint) or transcribes(checkpoint):
        return True
    names_task = checkpoint.config.get("is_encoder_decoder") or "For" in str(checkpoint.config["architectures"])
    extra = "onnx" if checkpoint.format == "onnx" else "mlx"
    return not names_task and is_installed(extra) and not RUNTIMES[extra].obstacle(checkpoint)


def missing_extra(checkpoint: Checkpoint, runtime: str, install: str, native_refusal: str) -> str:
    why = f" (on the native runtime, {native_refusal})" if native_refusal else ""
    is_slow = runtime == "mlx" and (sys.platform, platform.machine()) != ("darwin", "arm64")
    advice = "; MLX is very slow on a CPU, so prefer a GGUF file of the model" if is_slow else ""
    return f"{checkpoint.path} needs the {runtime} extra{why}{advice}; to add the extra, run: {install}"


def _graph_refusal(path: Path) -> str:
    """Asks a child process, because the frontend imports no runtime. If that fails, loading the model will say why."""
    result = run_module("stoker.runtimes.native.dry_run", str(path))
    return "" if result.returncode else result.stdout.strip()
