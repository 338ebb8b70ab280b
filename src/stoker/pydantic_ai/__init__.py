"""A Stoker model for pydantic-ai's agents, with no server between them."""

from importlib.util import find_spec

if find_spec("pydantic_ai") is None:
    raise ImportError('pydantic-ai is not installed: in Stoker\'s clone, run pip install ".[pydantic-ai]"')

from stoker.pydantic_ai.model import StokerModel

__all__ = ["StokerModel"]
