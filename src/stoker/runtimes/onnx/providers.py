"""Choosing execution providers."""

from collections.abc import Sequence

import onnxruntime

from stoker.errors import ModelError

CPU = "CPUExecutionProvider"
# Azure's calls a web service. TensorRT's build an engine for each new shape, so they run only when named.
_NOT_BY_DEFAULT = ("cpu", "azure", "tensorrt", "nvtensorrtrtx")


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def accelerators() -> list[str]:
    """Those of the installed build, best first. Their hardware may be absent."""
    return [name for name in onnxruntime.get_available_providers() if short_name(name) not in _NOT_BY_DEFAULT]


def named_providers(names: Sequence[str]) -> list[str]:
    """Each may be written as "cuda" or as "CUDAExecutionProvider"."""
    available = {short_name(name): name for name in onnxruntime.get_available_providers()}
    for name in names:
        if short_name(name) not in available:
            raise ModelError(
                f"providers: {name!r} is not in the installed build of ONNX Runtime, which has {', '.join(available)}"
            )
    return list(dict.fromkeys(available[short_name(name)] for name in names))
