"""Which runtimes can run a model as asked, and in which order to try them. Nothing here looks at the machine."""

from collections.abc import Callable
from typing import NamedTuple

from stoker.errors import ModelError
from stoker.options import EngineOptions

# On a CPU, the first is preferred.
_BY_FORMAT = {"gguf": ("native", "llamacpp"), "safetensors": ("native", "mlx"), "onnx": ("onnx",), "mlx": ("mlx",)}


class UnsupportedError(ModelError):
    """The model is beyond this runtime whatever the options, so another may be tried."""


class Candidate(NamedTuple):
    runtime: str
    reason: str


def _demands(options: EngineOptions) -> dict[str, tuple[str, ...]]:
    """The given options that not every runtime honours, each with those that do."""
    table: list[tuple[str, object, tuple[str, ...]]] = [
        ("weights", options.weights, ("native",)),
        ("kv_bits", options.kv_bits != 16, ("native", "llamacpp")),
        ("gpu_layers", options.gpu_layers, ("llamacpp",)),
        ("gpu_layers=0", options.gpu_layers == 0, ("native", "llamacpp")),
        ("providers", options.providers, ("onnx",)),
        ("speculate=mtp", options.speculate == "mtp", ("native",)),
    ]
    return {option: runtimes for option, given, runtimes in table if given}


def candidates(
    format: str, options: EngineOptions, accelerator: Callable[[str], str], *, sees: bool = False
) -> list[Candidate]:
    """Best first. `accelerator` names the device that a runtime would use here, if it is installed and has one.

    A model that `sees` has a vision tower which the native runtime knows.
    """
    names, reason = list(_BY_FORMAT[format]), f"the model's format is {format}"
    if options.runtime != "auto":
        if options.runtime not in names:
            raise ModelError(f"runtime {options.runtime} cannot run a model in {format} format; use {_either(names)}")
        names, reason = [options.runtime], "it was asked for"
    for option, able in _demands(options).items():
        if not (left := [name for name in names if name in able]):
            raise ModelError(
                f"the {option} option is for the {_either(able)} runtime, but this model runs on {_either(names)}"
                + ("" if names == list(_BY_FORMAT[format]) else f": {reason}")
            )
        if left != names:
            names, reason = left, f"{option} needs it"
    if len(names) == 1:
        return [Candidate(names[0], reason)]
    devices = {name: "" if options.gpu_layers == 0 else accelerator(name) for name in names}
    if sees and (faster := next(filter(devices.get, names), None)):
        reason = f"only it takes this model's images; for text alone, runtime {faster} would use {devices[faster]}"
        return [Candidate(name, reason) for name in names]
    return [
        Candidate(name, f"it can use {devices[name]}" if devices[name] else f"{reason}, and no accelerator is in use")
        for name in sorted(names, key=lambda name: not devices[name])
    ]


def _either(names: list[str] | tuple[str, ...]) -> str:
    return " or ".join(names)
