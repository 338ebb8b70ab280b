"""Loading the best runtime that can run a model."""

import logging
from importlib import import_module

from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.runtime_choice import is_installed, rank_runtimes
from stoker.options import EngineOptions
from stoker.runtimes.base import Runtime, UnsupportedError
from stoker.runtimes.installed import accelerator, install_command
from stoker.runtimes.native.architectures import ARCHITECTURES

log = logging.getLogger(__name__)


def load_runtime(checkpoint: Checkpoint, options: EngineOptions) -> Runtime:
    refusals: list[str] = []
    for name, reason in rank_runtimes(checkpoint, options, accelerator):
        try:
            runtime = _load(name, checkpoint, options)
        except ModelError as error:
            refusals.append(f"{name}: {error}" if refusals else str(error))
            if name == "native" and not _worth_another_try(checkpoint, error):
                break
        else:
            why = f"the first choice refused: {refusals[0]}" if refusals else reason
            log.info("Chose the %s runtime on %s, because %s", name, runtime.capabilities.device, why)
            return runtime
    raise ModelError("; ".join(refusals))


def _worth_another_try(checkpoint: Checkpoint, error: ModelError) -> bool:
    """llama.cpp defines what a GGUF file means. But mlx-lm would ignore the setting that made a known family odd."""
    if checkpoint.format == "gguf":
        return isinstance(error, UnsupportedError)
    return str(checkpoint.config.get("model_type")) not in ARCHITECTURES


def _load(name: str, checkpoint: Checkpoint, options: EngineOptions) -> Runtime:
    if not is_installed(name):
        raise ModelError(f"the {name} extra is not installed; to add it, run: {install_command(name)}")
    try:
        module = import_module(f"stoker.runtimes.{name}.loading")
    except (ImportError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"the {name} extra is broken ({reason}); to mend it, run: {install_command(name)}") from None
    runtime: Runtime = getattr(module, f"load_{name}")(checkpoint, options)
    return runtime
