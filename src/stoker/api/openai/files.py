"""/v1/files, which holds the inputs and outputs of batches."""

from collections.abc import Iterator
from typing import IO, Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from stoker.api.body import CheckedLater
from stoker.api.dialect import Call, JsonRoute
from stoker.api.forms import FileField, FormDecoder, form_file
from stoker.api.replies import page, page_size
from stoker.batches.records import File
from stoker.errors import RequestError
from stoker.system import open_for_reading

MAX_FILE_BYTES = 200 << 20
_MAX_NAME_LENGTH = 255
_CHUNK_BYTES = 1 << 20


class ExpiresAfter(msgspec.Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=30 * 24 * 3600)]


class NewFileBody(TypedDict):
    file: FileField
    purpose: CheckedLater[Literal["batch"]]
    expires_after: NotRequired[CheckedLater[ExpiresAfter]]


def _create(call: Call) -> dict[str, Any]:
    if call.body["purpose"] != "batch":
        raise RequestError("purpose must be batch, because only batches read files", param="purpose")
    part = form_file(call.body, "file")
    if len(name := part.filename or "") > _MAX_NAME_LENGTH:
        raise RequestError(f"The name of file is over {_MAX_NAME_LENGTH} characters", param="file")
    file = File(filename=name, purpose="batch")
    if "expires_after" in call.body:
        try:  # A form's numbers are text.
            file.expires_at = (
                file.created_at + msgspec.convert(call.body["expires_after"], ExpiresAfter, strict=False).seconds
            )
        except msgspec.ValidationError as error:
            raise RequestError(f"Invalid expires_after: {error}", param="expires_after") from None
    call.batches.add_file(file, part.size, part.pieces())
    return _view(file)


def _list(call: Call) -> dict[str, Any]:
    limit = page_size(call.query, default=10_000, maximum=10_000)
    if (order := call.query.get("order", "desc")) not in ("asc", "desc"):
        raise RequestError("order must be asc or desc", param="order")
    after, purpose = call.query.get("after") or None, call.query.get("purpose") or None
    return page(list(map(_view, call.batches.files(limit + 1, after, purpose, oldest_first=order == "asc"))), limit)


def _show(call: Call) -> dict[str, Any]:
    return _view(call.batches.file(call.path["id"]))


def _content(call: Call) -> Iterator[bytes]:
    path = call.batches.content_path(call.batches.file(call.path["id"]))
    try:  # It is opened now, while an error can still set the status.
        return _chunks(open(path, "rb", opener=open_for_reading))
    except FileNotFoundError:
        raise RequestError("The content of this file has been deleted", code="not_found") from None


def _chunks(content: IO[bytes]) -> Iterator[bytes]:
    with content:
        while chunk := content.read(_CHUNK_BYTES):
            yield chunk


def _delete(call: Call) -> dict[str, Any]:
    call.batches.delete_file(call.path["id"])
    return {"id": call.path["id"], "object": "file", "deleted": True}


def _view(file: File) -> dict[str, Any]:
    return dict(msgspec.to_builtins(file))


_PATH = "/v1/files/{id}"
ROUTES = [
    JsonRoute("POST", "/v1/files", "Upload a batch's input", _create, FormDecoder(NewFileBody, MAX_FILE_BYTES)),
    JsonRoute("GET", "/v1/files", "List the files", _list, query=("limit", "order", "after", "purpose")),
    JsonRoute("GET", _PATH, "Describe a file", _show),
    JsonRoute("GET", f"{_PATH}/content", "Download a file", _content, media_type="application/octet-stream"),
    JsonRoute("DELETE", _PATH, "Delete a file", _delete),
]
