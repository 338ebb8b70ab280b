"""/v1/suggested_models: models that would suit the server, and whether the caller may pull them."""

from typing import Any

from stoker.api.dialect import Call, JsonRoute
from stoker.models.hub.suggestions import suggest


def _list(call: Call) -> dict[str, Any]:
    limit = call.models.memory_limit
    suggestions = suggest(limit, [model.name for model in call.models.list_models()])
    return {
        "object": "list",
        "data": [
            {"id": one.name, "description": one.description, "size": one.size, "memory": one.memory}
            for one in suggestions
        ],
        "memory_limit": limit,
        "downloads_allowed": call.downloads.allowed,
        "admin": call.admin,
    }


ROUTE = JsonRoute("GET", "/v1/suggested_models", "Suggest models that suit this machine", _list)
