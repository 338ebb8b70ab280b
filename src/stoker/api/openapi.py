"""Builds the OpenAPI document from the routes and their body types."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from stoker.api.body import Schema
from stoker.api.dialect import PROGRESS_TYPE, Dialect, GenerationRoute, Route, StreamingHandler
from stoker.api.forms import FormDecoder
from stoker.api.multipart import FORM_TYPE
from stoker.protocol.request import PRIORITIES
from stoker.sessions.idempotency import IDEMPOTENCY_HEADER

_JSON = "application/json"
_REF = "#/components/schemas/{name}"
_STRING = {"schema": {"type": "string"}}
_PRIORITY = {"name": "x-stoker-priority", "in": "header", "schema": {"enum": list(PRIORITIES)}}
_IDEMPOTENCY = {"name": IDEMPOTENCY_HEADER, "in": "header", **_STRING}
_ERROR = {"description": "An error in the dialect's format, which names the field at fault", "content": {_JSON: {}}}


def build_document(dialects: Sequence[Dialect]) -> dict[str, Any]:
    components: dict[str, Any] = {}
    paths = {
        "/health": {"get": _operation("200 if the server is ready, otherwise 503", [_JSON])},
        "/metrics": {"get": _operation("Prometheus metrics", ["text/plain"])},
    }
    for dialect in dialects:
        for route in dialect.routes:
            paths.setdefault(route.path.replace(":path", ""), {})[route.method.lower()] = _describe(route, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": version("stoker")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(summary: str, media_types: list[str]) -> dict[str, Any]:
    success = {"description": "Success", "content": {media_type: {} for media_type in media_types}}
    return {"summary": summary, "responses": {"200": success, "default": _ERROR}}


def _describe(route: Route, components: dict[str, Any]) -> dict[str, Any]:
    media_types = [_JSON]
    path_names = re.findall(r"{(\w+)", route.path)
    parameters = [{"name": name, "in": "path", "required": True, **_STRING} for name in path_names]
    if isinstance(route, GenerationRoute):
        parameters.append(_PRIORITY)
        media_types += route.handler.media_types
        if issubclass(route.handler, StreamingHandler):
            media_types.append(route.handler.stream_type.partition(";")[0])
    else:
        media_types = [route.media_type, *[PROGRESS_TYPE] * route.reports_progress]
        parameters += [{"name": name, "in": "query", **_STRING} for name in route.query]
    if route.method != "GET":
        parameters.append(_IDEMPOTENCY)
    operation = _operation(route.summary, media_types) | {"parameters": parameters}
    if route.body and route.method != "GET":
        body_type = FORM_TYPE if isinstance(route.body, FormDecoder) else _JSON
        content = {body_type: {"schema": _json_schema(route.body.schema, components)}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _json_schema(schema: Schema, components: dict[str, Any]) -> dict[str, Any]:
    """Adds the named types in the schema to `components`."""
    if schema.objects == [schema]:
        components[schema.type.__name__] = {
            "type": "object",
            "properties": {name: _json_schema(field, components) for name, field in schema.fields.items()},
            "required": sorted(schema.type.__required_keys__),
        }
        return {"$ref": _REF.format(name=schema.type.__name__)}

    result: dict[str, Any]
    if schema.options:
        result = {"anyOf": [_json_schema(option, components) for option in schema.options]}
    else:
        (result,), structs = msgspec.json.schema_components([schema.outline], ref_template=_REF)
        components.update(structs)
        if schema.items:
            result["items"] = _json_schema(schema.items, components)
    if schema.absent:
        result = {"anyOf": [result, {"enum": schema.absent}]}
    return result | ({"description": f"An alias of {schema.alias.target}"} if schema.alias else {})
