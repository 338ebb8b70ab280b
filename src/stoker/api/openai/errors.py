"""OpenAI's error object. Its `type` says whose fault it is."""

import json

from stoker.api.dialect import named_message
from stoker.errors import EngineError, RequestError, StokerError


def error_body(error: StokerError, _status: int = 500) -> bytes:
    fields = {
        "message": named_message(error),
        "type": "invalid_request_error" if isinstance(error, RequestError) else "server_error",
        "param": error.param if isinstance(error, RequestError) else None,
        "code": error.code if isinstance(error, RequestError | EngineError) else "internal_error",
    }
    # A message may quote a client's lone surrogate, which only an escaping encoder can write.
    return json.dumps({"error": fields}).encode()
