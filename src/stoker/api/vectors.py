"""What the routes that embed or rerank have in common."""

from typing import Any

from stoker.api.dialect import Exchange, take
from stoker.checks import countable
from stoker.errors import RequestError
from stoker.generation.request.types import SchedulingOptions
from stoker.tasks.pooling import MAX_INPUTS, PoolingPipeline, check_texts


class VectorExchange(Exchange):
    _pooler: PoolingPipeline

    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self._scheduling = scheduling
        self.model: str | None = take(fields, "model", str)
        self._truncate = bool(take(fields, "truncate", bool))


def read_texts(value: Any, name: str) -> list[str]:
    if isinstance(value, list) and not 0 < len(value) <= MAX_INPUTS:
        raise RequestError(f"{name} must have 1 to {MAX_INPUTS} texts", param=name)
    countable("".join(texts := check_texts(value, name)), name)
    return texts
