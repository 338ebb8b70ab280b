"""/api/pull and /api/delete, and why the routes that upload are absent."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from stoker.api.body import BodyDecoder, ModelBody
from stoker.api.dialect import Call, JsonRoute, Progress
from stoker.api.downloads import PullEvent
from stoker.api.replies import warnings_field
from stoker.checks import require_at_most
from stoker.errors import RequestError
from stoker.models.hub.names import MAX_NAME_LENGTH
from stoker.models.hub.pull_process import FileProgress
from stoker.request_warnings import warn_ignored

_SUCCESS = {"status": "success"}


class DeleteBody(ModelBody, total=False):
    name: str  # The older name of `model`. Ollama's command line sends it, with an empty `model`.


class PullBody(DeleteBody, total=False):
    stream: bool
    username: str
    password: str


def _pull(call: Call) -> Progress:
    _check_allowed(call, "Pulling a model")
    for field in ("username", "password"):
        if call.body.get(field):
            warn_ignored(field, "the server uses its own HF_TOKEN")
    return Progress(_lines(call.downloads.pull(_name(call)), warnings_field()), call.body.get("stream", True))


async def _lines(events: AsyncGenerator[PullEvent], warnings: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
    line: dict[str, Any] = {"status": "pulling manifest"}
    async with aclosing(events):
        async for event in events:
            if isinstance(event, FileProgress):
                sizes = {"total": event.total, "completed": event.completed}
                line = {"status": f"pulling {event.name}", "digest": event.digest, **sizes}
            elif event:
                line = {"status": event.text}
            yield line
    yield _SUCCESS | warnings


def _delete(call: Call) -> dict[str, Any]:
    if not call.models.delete_preset(name := _name(call)):
        _check_allowed(call, "Deleting a model")
        call.downloads.delete(name)
    return _SUCCESS


def _name(call: Call) -> str:
    name: str = (call.body.get("model") or call.body.get("name", "")).strip()
    if not name:
        raise RequestError("model is required", param="model", code="missing_required_parameter")
    require_at_most(len(name), MAX_NAME_LENGTH, "model", "characters")
    return name


def _check_allowed(call: Call, action: str) -> None:
    if not call.admin:
        raise RequestError(f"{action} needs an admin key", code="forbidden")
    if not call.downloads.allowed:
        raise RequestError(f"{action} needs a server that was started with --allow-downloads", code="forbidden")


ROUTES = [
    # Open WebUI always sends `insecure`. The server's own settings decide which hub is asked, and how.
    JsonRoute(
        "POST",
        "/api/pull",
        "Download or update a model",
        _pull,
        BodyDecoder(PullBody, ignored={"insecure"}),
        reports_progress=True,
    ),
    JsonRoute("DELETE", "/api/delete", "Delete a model or a preset", _delete, BodyDecoder(DeleteBody)),
]
ABSENT = {
    "/api/push": "this server never uploads a model; to publish one on Hugging Face, use: hf upload",
    "/api/me": "this server has no account at ollama.com, and never uploads a model",  # `ollama push` asks this first.
    "/api/blobs/": "this server takes no uploaded weights; pull a model, or name its file when starting stoker serve",
}
