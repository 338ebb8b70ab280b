"""/v1/batches. These routes only read and write the store; `server/batches/` runs what they leave there."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from stoker.api.body import BodyDecoder
from stoker.api.dialect import Call, JsonRoute
from stoker.api.models import Models
from stoker.api.openai.files import ExpiresAfter
from stoker.api.replies import page, page_size
from stoker.batches.lines import LineError, read_lines
from stoker.batches.records import Batch, BatchError, now
from stoker.batches.requests import BatchRequest, Endpoint, read_requests
from stoker.checks import require_at_most
from stoker.errors import RequestError
from stoker.request_warnings import RequestWarning

PATH = "/v1/batches"
MAX_REQUESTS = 50_000
_MAX_MODEL_NAMES = 64
_MAX_MODEL_NAME_LENGTH = 512
_MAX_ERRORS = 100
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class NewBatchBody(TypedDict):
    input_file_id: str
    endpoint: Endpoint
    completion_window: NotRequired[Literal["24h"]]
    metadata: NotRequired[Annotated[_Metadata, Meta(max_length=16)]]
    output_expires_after: NotRequired[ExpiresAfter]


class CancelBatchBody(TypedDict):
    pass


def served_model(models: Models, name: str, endpoint: str) -> str:
    """Returns the model that would answer a request which names `name`."""
    return models.describe(name, "embed" if endpoint == "/v1/embeddings" else "generate").name


def _create(call: Call) -> dict[str, Any]:
    """Validates the file at once, so that no batch is ever `validating`."""
    body: NewBatchBody = call.body
    file = call.batches.file(body["input_file_id"], "input_file_id")
    if file.purpose != "batch":
        raise RequestError("input_file_id must be a file with the purpose batch", param="input_file_id")
    call.batches.check_room_for_batch()
    batch = Batch(endpoint=body["endpoint"], input_file_id=file.id, metadata=body.get("metadata"))
    if expiry := body.get("output_expires_after"):
        batch.output_expires_after = expiry.seconds
    requests = read_requests(read_lines(call.batches.content_path(file)), [batch.endpoint])
    if errors := _validate(batch, requests, call.models):
        batch.request_counts.total = 0
        batch.end(errors)
    else:
        batch.in_progress_at = now()
    call.batches.add_batch(batch)
    return _view(batch)


def _validate(batch: Batch, requests: Iterable[BatchRequest], models: Models) -> list[BatchError]:
    """Counts the requests and finds their models. Returns the first errors."""
    errors: list[BatchError] = []
    counts = batch.request_counts
    try:
        for request in requests:
            counts.total += 1
            if counts.total > MAX_REQUESTS:
                raise LineError(request.line, f"A batch can have {MAX_REQUESTS:,} requests", code="too_many_requests")
            if error := request.error or _find_model(batch, request.model or "", models):
                errors.append(BatchError(error.code, str(error), request.line, error.param))
                if len(errors) == _MAX_ERRORS:
                    break
    except LineError as error:
        errors.append(BatchError(error.code, str(error), error.line))
    if len(names := set(batch.served_by.values())) == 1:
        (batch.model,) = names
    return errors if errors or counts.total else [BatchError("empty_file", "The file has no requests")]


def _find_model(batch: Batch, name: str, models: Models) -> RequestError | None:
    try:
        if name not in batch.served_by:
            require_at_most(len(name), _MAX_MODEL_NAME_LENGTH, "model", "characters")
            require_at_most(len(batch.served_by) + 1, _MAX_MODEL_NAMES, "model", "different names in a batch")
            batch.served_by[name] = served_model(models, name, batch.endpoint)
    except RequestError as error:
        return error
    return None


def _list(call: Call) -> dict[str, Any]:
    limit = page_size(call.query, default=20, maximum=100)
    return page(list(map(_view, call.batches.batches(limit + 1, call.query.get("after") or None))), limit)


def _show(call: Call) -> dict[str, Any]:
    return _view(call.batches.batch(call.path["id"]))


def _cancel(call: Call) -> dict[str, Any]:
    def cancel(batch: Batch) -> None:
        if batch.status == "in_progress":
            batch.status, batch.cancelling_at = "cancelling", now()
        elif batch.cancelling_at is None:
            raise RequestError(f"The batch has {batch.status} already, so it cannot be cancelled", code="conflict")

    return _view(call.batches.update_batch(call.batches.batch(call.path["id"]).id, cancel))


def _view(batch: Batch) -> dict[str, Any]:
    view = dict(msgspec.to_builtins(batch))
    del view["served_by"], view["output_expires_after"], view["mixed_models"]
    if batch.mixed_models:
        message = (
            f"The weights or settings of {', '.join(batch.mixed_models)} changed while the batch ran; "
            "each reply's system_fingerprint tells which it had"
        )
        view["stoker"] = {"warnings": [RequestWarning("model_changed", "model", message)]}
    return view | dict.fromkeys(("expires_at", "expired_at", "finalizing_at"))


ROUTES = [
    JsonRoute("POST", PATH, "Start a batch", _create, BodyDecoder(NewBatchBody)),
    JsonRoute("GET", PATH, "List the batches, newest first", _list, query=("limit", "after")),
    JsonRoute("GET", f"{PATH}/{{id}}", "Get a batch", _show),
    JsonRoute("POST", f"{PATH}/{{id}}/cancel", "Cancel a batch", _cancel, BodyDecoder(CancelBatchBody)),
]
