"""An error as an HTTP response."""

import logging

from starlette.responses import Response

from stoker.api.dialect import Dialect
from stoker.errors import EngineError, RequestError, StokerError

log = logging.getLogger(__name__)

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "conflict": 409,
    "request_too_large": 413,
    "overloaded": 429,
    "engine_unavailable": 503,
    "insufficient_memory": 507,
}
_HEADERS_BY_CODE = {
    "invalid_api_key": {"www-authenticate": "Bearer"},
    "overloaded": {"retry-after": "1"},
    "engine_unavailable": {"retry-after": "5"},
    "engine_crashed": {"x-should-retry": "false"},  # SDKs retry a 500, and each try would cost two more restarts
    "insufficient_memory": {"x-should-retry": "false"},
    "model_load_failed": {"x-should-retry": "false"},
}


def shown(failure: Exception) -> StokerError:
    if isinstance(failure, StokerError):
        return failure
    log.error("A request failed", exc_info=failure)
    return StokerError("The server failed; its log has the details")


def code_of(error: StokerError) -> str:
    return error.code if isinstance(error, RequestError | EngineError) else "internal_error"


def error_response(dialect: Dialect, error: StokerError) -> Response:
    code = code_of(error)
    status = _STATUS_BY_CODE.get(code, 400 if isinstance(error, RequestError) else 500)
    return Response(dialect.error_body(error, status), status, _HEADERS_BY_CODE.get(code), "application/json")
