"""The reply objects, events and errors that several dialects share."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from msgspec import to_builtins
from msgspec.json import encode

from stoker.errors import EngineError, RequestError, StokerError
from stoker.generation.frames import Frame, Logprob, Reply, ToolCall
from stoker.request_warnings import RequestWarning, collected_warnings, rename_warning_fields

log = logging.getLogger(__name__)

INVALID_JSON = "INVALID_JSON"  # The key under which arguments that do not parse are returned.
WARNINGS_HEADER = "x-stoker-warnings"
_MAX_HEADER_BYTES = 2048
Event = dict[str, Any]  # A server-sent event whose `type` is also its name.
_UNICODE_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


def json_line(data: Any) -> bytes:
    """Also escapes Unicode's line breaks. JSON allows them, but httpx, and so Ollama's SDK, would split the line."""
    line = encode(data)
    if not line.isascii():
        for line_break, escape in _UNICODE_LINE_BREAKS.items():
            line = line.replace(line_break, escape)
    return line + b"\n"


def data_event(data: Any) -> bytes:
    return b"data: %b\n" % json_line(data)


def named_event(event: Event) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), data_event(event))


def public_error(failure: Exception) -> StokerError:
    """Returns an error that a client may see. An unexpected exception is logged and replaced."""
    if isinstance(failure, StokerError):
        return failure
    log.error("A request failed", exc_info=failure)
    return StokerError("The server failed; its log has the details")


@contextmanager
def rename_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors and warnings use the dialect's name for a field instead of Stoker's."""
    try:
        with rename_warning_fields(names):
            yield
    except RequestError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        raise RequestError(re.sub(rf"\b{error.param}\b", name, str(error)), param=name, code=error.code) from None


def error_code(error: StokerError) -> str:
    return error.code if isinstance(error, RequestError | EngineError) else "internal_error"


def error_message(error: StokerError) -> str:
    """Adds the field's name to the message, because many clients show nothing else."""
    param = error.param if isinstance(error, RequestError) else None
    return f"{error} (in {param})" if param and param not in str(error) else str(error)


def error_body(error: StokerError, _status: int = 500) -> bytes:
    """Returns the error in OpenAI's format."""
    fields = {
        "message": error_message(error),
        "type": "invalid_request_error" if isinstance(error, RequestError) else "server_error",
        "param": error.param if isinstance(error, RequestError) else None,
        "code": error_code(error),
    }
    # A message may quote a client's lone surrogate, which only an escaping encoder can write.
    return json.dumps({"error": fields}).encode()


def extension_fields(source: Reply | Frame, **notes: Any) -> dict[str, Any]:
    """Returns what every dialect adds to a reply and to the end of a stream. `notes` go into the `stoker` object."""
    extras = {name: getattr(source, name) for name in ("speculation", "fim", "session", "warnings")} | notes
    stoker = {"warm": source.usage.cached_tokens} | ({} if source.seed is None else {"seed": source.seed})
    return fingerprint_field(source) | {"stoker": stoker | {name: value for name, value in extras.items() if value}}


def fingerprint_field(source: Reply | Frame) -> dict[str, str]:
    return {"system_fingerprint": source.system_fingerprint} if source.system_fingerprint else {}


def warnings_field(reply: Reply | Frame | None = None) -> dict[str, Any]:
    """Returns `stoker.warnings` for a response that lacks the whole `stoker` object, or nothing if there are none."""
    warnings = reply.warnings if reply else collected_warnings()
    return {"stoker": {"warnings": warnings}} if warnings else {}


def warnings_header(warnings: list[RequestWarning]) -> dict[str, str]:
    """For a response that is not JSON. A list that is too long for a proxy's buffer is sent without its messages."""
    objects = to_builtins(warnings)
    if len(json.dumps(objects)) > _MAX_HEADER_BYTES:
        distinct = dict.fromkeys((one.code, one.param) for one in warnings)
        objects = [{"code": code, "param": param} for code, param in distinct]
    return {WARNINGS_HEADER: json.dumps(objects)} if warnings else {}


def call_arguments(call: ToolCall) -> dict[str, Any]:
    """For dialects that need an object. Broken arguments must not look like a valid call without any."""
    return {INVALID_JSON: call.raw_arguments} if call.arguments is None else call.arguments


def logprob_object(entry: Logprob, *, with_ids: bool = False) -> dict[str, Any]:
    def fields(one: Logprob) -> dict[str, Any]:
        shown = {"token": one.token, "logprob": one.logprob, "bytes": list(one.data)}
        return {"id": one.token_id, **shown} if with_ids else shown

    return fields(entry) | {"top_logprobs": list(map(fields, entry.top))}


def page_size(query: Mapping[str, str], default: int, maximum: int) -> int:
    text = query.get("limit", str(default))
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= maximum):
        raise RequestError(f"limit must be from 1 to {maximum}", param="limit")
    return int(text)


def page(items: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    data = items[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(items) > limit}
