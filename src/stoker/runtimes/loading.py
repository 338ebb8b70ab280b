"""Choosing and loading a runtime."""

from stoker.models.checkpoint import Checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.base import Runtime
from stoker.runtimes.native.loading import load_native


def load_runtime(checkpoint: Checkpoint, options: EngineOptions) -> Runtime:
    loaders = {"auto": load_native, "native": load_native}
    return loaders[options.runtime](checkpoint, options)
