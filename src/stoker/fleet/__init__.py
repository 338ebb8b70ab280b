"""Stoker on Ray Serve: `serve run stoker.fleet:app model=MODEL`. It needs the extra `ray`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stoker.errors import StokerError
from stoker.fleet.settings import read_settings

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["app"]


def app(args: Mapping[str, Any]) -> "Application":
    """Builds one ingress, and replicas that each run an engine."""
    settings = read_settings(args)
    try:
        from stoker.fleet.deployment import bind
    except ModuleNotFoundError as error:
        raise StokerError(f"{error.name} is missing; install it with: pip install 'stoker[ray]'") from None
    return bind(settings)
