"""The graphs that `stoker.models.families` names. A decoder's graph returns its logits buffer."""

from pkgutil import resolve_name
from typing import Any


def find_graph(name: str) -> Any:
    return resolve_name(f"{__name__}.{name}")
