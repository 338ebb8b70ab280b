"""Loads a model with the first runtime that accepts it, in the order of `rank_runtimes`."""

import logging
from importlib import import_module

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.runtime_choice import is_installed, native_obstacle, rank_runtimes
from stoker.options import EngineOptions
from stoker.runtimes.base import Runtime, UnsupportedError
from stoker.runtimes.installed import accelerator, install_command

log = logging.getLogger(__name__)


def load_runtime(checkpoint: Checkpoint, options: EngineOptions) -> Runtime:
    refusals: list[str] = []
    for name, reason in rank_runtimes(checkpoint, options, accelerator).items():
        try:
            runtime = _load(name, checkpoint, options)
        except ModelError as error:
            refusals.append(f"{name}: {error}" if refusals else str(error))
            if name == "native" and not _may_fall_back(checkpoint, error):
                break
        else:
            why = f"the first choice refused the model: {refusals[0]}" if refusals else reason
            log.info("Chose the %s runtime on %s, because %s", name, runtime.capabilities.device, why)
            return runtime
    raise ModelError("; ".join(refusals))


def _may_fall_back(checkpoint: Checkpoint, error: ModelError) -> bool:
    """llama.cpp is the reference for GGUF, but mlx-lm may silently ignore a setting that the native runtime refused."""
    if checkpoint.format == "gguf":
        return isinstance(error, UnsupportedError)
    return bool(native_obstacle(checkpoint))


def _load(name: str, checkpoint: Checkpoint, options: EngineOptions) -> Runtime:
    if not is_installed(name):
        raise ModelError(f"the {name} extra is not installed; to add it, run: {install_command(name)}")
    try:
        module = import_module(f"stoker.runtimes.{name}.loading")
    except (ImportError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"the {name} extra is broken ({reason}); to fix it, run: {install_command(name)}") from None
    runtime: Runtime = getattr(module, f"load_{name}")(checkpoint, options)
    return runtime
