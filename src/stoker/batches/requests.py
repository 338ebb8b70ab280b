"""Reads JSON Lines in OpenAI's batch format. A request's body is left for its route to check."""

from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple, get_args

import msgspec
import xxhash

from stoker.batches.lines import check_text
from stoker.errors import RequestError
from stoker.json_limits import JsonBudget

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
ENDPOINTS = get_args(Endpoint)
_KEYS = ("custom_id", "method", "url", "body")
_Fields = dict[str, msgspec.Raw]


class BatchRequest(NamedTuple):
    """One line of the file. If it has an `error`, it cannot be run."""

    line: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    model: str | None = None
    error: RequestError | None = None


def read_requests(lines: Iterable[str], endpoints: Collection[str] = ENDPOINTS) -> Iterator[BatchRequest]:
    """Skips empty lines."""
    first_lines: dict[int, int] = {}  # By the hash of a custom_id, which may be long.
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        custom_id = None
        try:
            fields = _parse_line(check_text(line, number))
            custom_id = _text(fields, "custom_id")
            if (first := first_lines.setdefault(xxhash.xxh3_128_intdigest(custom_id.encode()), number)) != number:
                raise RequestError(f"Line {first} has this custom_id", param="custom_id", code="duplicate_custom_id")
            request = _read_request(number, custom_id, fields, endpoints)
        except RequestError as error:
            request = BatchRequest(number, custom_id, error=error.with_traceback(None))
        yield request


def _parse_line(line: str) -> _Fields:
    JsonBudget().spend(line)
    try:
        return msgspec.json.decode(line, type=_Fields)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"The line is not one JSON object: {error}", code="invalid_json_line") from None


def _read_request(line: int, custom_id: str, fields: _Fields, endpoints: Collection[str]) -> BatchRequest:
    if unknown := next((key[:64] for key in fields if key not in _KEYS), None):
        message = f"A line has only the keys {', '.join(_KEYS)}, but this one has {unknown!r}"
        raise RequestError(message, param=unknown, code="unknown_parameter")
    if "method" in fields and _text(fields, "method").upper() != "POST":
        raise RequestError("method must be POST", param="method")
    if (url := _text(fields, "url")) not in endpoints:
        raise RequestError(f"url must be {' or '.join(endpoints)}", param="url", code="invalid_url")
    try:
        body = msgspec.json.decode(_required(fields, "body"), type=_Fields)
    except msgspec.DecodeError:
        raise RequestError("body must be a JSON object", param="body") from None
    # Requests run in no fixed order, and one that a crash has interrupted runs again, so none can be a session's turn.
    for name in ("session", "stream"):
        if _is_set(body, name):
            raise RequestError(f"{name} is not supported in a batch", param=name, code="unsupported_parameter")
    model = _text(body, "model") if _is_set(body, "model") else None
    return BatchRequest(line, custom_id, url, bytes(fields["body"]), model)


def _is_set(fields: _Fields, name: str) -> bool:
    return bytes(fields.get(name, b"null")) not in (b"null", b"false")


def _required(fields: _Fields, name: str) -> msgspec.Raw:
    if name not in fields:
        raise RequestError(f"{name} is required", param=name, code="missing_required_parameter")
    return fields[name]


def _text(fields: _Fields, name: str) -> str:
    try:
        return msgspec.json.decode(_required(fields, name), type=str)
    except msgspec.DecodeError:
        raise RequestError(f"{name} must be a string", param=name) from None
