"""Stoker: fast, exact, local LLM inference."""

from importlib import import_module
from typing import TYPE_CHECKING

from stoker.errors import EngineError, ModelError, ParseError, RequestError, StokerError

__all__ = [
    "Choice",
    "Completion",
    "Delta",
    "Embeddings",
    "EngineError",
    "Frame",
    "ItemError",
    "Logprob",
    "Model",
    "ModelError",
    "ParseError",
    "Ranked",
    "Reply",
    "RequestError",
    "RequestWarning",
    "Score",
    "Segment",
    "Session",
    "Speculation",
    "StokerError",
    "Stream",
    "ToolCall",
    "Usage",
    "load",
]

if TYPE_CHECKING:
    from stoker.generation.frames import Choice, Delta, Frame, Logprob, Reply, Segment, Speculation, ToolCall, Usage
    from stoker.generation.output.completion import Completion, Stream
    from stoker.library.mapping import ItemError
    from stoker.library.model import Model, load
    from stoker.library.session import Session
    from stoker.request_warnings import RequestWarning
    from stoker.tasks.pooling import Embeddings, Ranked
    from stoker.tasks.scoring import Score

    __version__: str
else:
    # The engine process and `stoker --help` import this package too, and need none of the frontend.
    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("stoker")
        if name not in __all__:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        modules = dict.fromkeys(("Completion", "Stream"), "generation.output.completion")
        modules |= dict.fromkeys(("Model", "load"), "library.model") | {"Session": "library.session"}
        modules |= dict.fromkeys(("Embeddings", "Ranked"), "tasks.pooling") | {"RequestWarning": "request_warnings"}
        modules |= {"ItemError": "library.mapping", "Score": "tasks.scoring"}
        return getattr(import_module(f"stoker.{modules.get(name, 'generation.frames')}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
