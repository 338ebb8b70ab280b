"""Stoker's errors as pydantic-ai's, on which its fallbacks, retries and compaction act."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic_ai import exceptions

from stoker.errors import EngineError, RequestError

_BY_CODE = {
    "context_length_exceeded": exceptions.ModelContextWindowExceededError,
    "engine_unavailable": exceptions.ModelUnavailableError,
    "overloaded": exceptions.ModelOverloadedError,
}


@contextmanager
def translated_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except (RequestError, EngineError) as error:
        other = exceptions.ModelRequestRejectedError if isinstance(error, RequestError) else exceptions.ModelServerError
        raise _BY_CODE.get(error.code, other)(model_name, str(error), provider_error_code=error.code) from error
