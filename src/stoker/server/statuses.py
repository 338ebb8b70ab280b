"""The HTTP status and headers of each error."""

from starlette.responses import Response

from stoker.api.dialect import Dialect
from stoker.api.replies import error_code
from stoker.errors import RequestError, StokerError
from stoker.server.rate_limits import RateLimitError

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "request_timeout": 408,
    "conflict": 409,
    "request_too_large": 413,
    "idempotency_key_reused": 422,
    "overloaded": 429,
    "rate_limit_exceeded": 429,
    "download_failed": 502,
    "engine_unavailable": 503,
    "insufficient_memory": 507,
    "insufficient_storage": 507,
}
_HEADERS_BY_CODE = {
    "invalid_api_key": {"www-authenticate": "Bearer"},
    "request_timeout": {"connection": "close"},
    "overloaded": {"retry-after": "1"},
    "engine_unavailable": {"retry-after": "5"},
    "engine_crashed": {"x-should-retry": "false"},  # SDKs retry a 500, and each retry would cause two more restarts.
    "insufficient_memory": {"x-should-retry": "false"},
    "model_load_failed": {"x-should-retry": "false"},
}


def error_response(dialect: Dialect, error: StokerError) -> Response:
    code = error_code(error)
    status = _STATUS_BY_CODE.get(code, 400 if isinstance(error, RequestError) else 500)
    headers = (
        {"retry-after": str(error.retry_after)} if isinstance(error, RateLimitError) else _HEADERS_BY_CODE.get(code)
    )
    return Response(dialect.error_body(error, status), status, headers, "application/json")
