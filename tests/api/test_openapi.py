from collections import defaultdict

import jsonschema
import pytest

from stoker.api.body import Schema
from stoker.api.dialects import DIALECTS
from stoker.protocol.sampling import SAMPLER_FIELDS
from tests.servers import CHAT, MESSAGES, user

ROUTES = [route for dialect in DIALECTS for route in dialect.routes]
POST_ROUTES = [route for route in ROUTES if route.method == "POST"]


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def body_schema(document, path):
    content = document["paths"][path.replace(":path", "")]["post"]["requestBody"]["content"]
    return content["multipart/form-data" if path.startswith(("/v1/files", "/v1/audio/")) else "application/json"][
        "schema"
    ]


def documented_fields(document, schema, prefix=""):
    """Yields the path of every property, with `[]` for the items of a list."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for option in schema.get("anyOf", ()):
        yield from documented_fields(document, option, prefix)
    if isinstance(schema.get("items"), dict):
        yield from documented_fields(document, schema["items"], f"{prefix}[]")
    for name, field in schema.get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from documented_fields(document, field, f"{prefix}.{name}")


def decoded_objects(schema: Schema, prefix=""):
    """Yields every TypedDict that the decoder visits, with its path."""
    if schema.items:
        yield from decoded_objects(schema.items, f"{prefix}[]")
    for one in schema.objects:
        yield prefix, one
        for name, field in one.fields.items():
            yield from decoded_objects(field, f"{prefix}.{name}")


def test_the_document_has_every_route_and_no_other(document):
    described = {(method.upper(), path) for path, operations in document["paths"].items() for method in operations}
    served = {(route.method, route.path.replace(":path", "")) for route in ROUTES}
    assert described == served | {("GET", "/health"), ("GET", "/metrics")}


@pytest.mark.parametrize("route", POST_ROUTES, ids=lambda route: route.path)
def test_the_document_lists_every_field_that_a_route_decodes(document, route):
    decoded = {f"{prefix}.{name}" for prefix, one in decoded_objects(route.body.schema) for name in one.fields}
    documented = set(documented_fields(document, body_schema(document, route.path)))
    assert decoded <= documented
    assert {path for path in documented if path.count(".") == 1} <= decoded


def test_body_types_have_distinct_names():
    """The document's components are keyed by name, so one type would replace the other."""
    types = defaultdict(set)
    for route in POST_ROUTES:
        for _, one in decoded_objects(route.body.schema):
            types[one.type.__name__].add(one.type)
    assert [name for name, found in types.items() if len(found) > 1] == []


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/api/chat", ".messages[].images"),
        ("/api/generate", ".options.num_predict"),
        (CHAT, ".messages[].content[].image_url.url"),
        (CHAT, ".max_completion_tokens"),
        (MESSAGES, ".messages[].content[].content[].source.data"),
        ("/v1/responses", ".input[].call_id"),
        ("/infill", ".input_extra[].filename"),
    ],
)
def test_the_document_has_nested_fields_and_aliases(document, path, field):
    assert field in set(documented_fields(document, body_schema(document, path)))


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/v1/responses", MESSAGES, "/api/chat", "/api/generate", "/completion", "/infill"]
)
def test_every_generating_route_documents_every_sampler_field(document, path):
    prefix = ".options" if path.startswith("/api") else ""
    assert {f"{prefix}.{name}" for name in SAMPLER_FIELDS} <= set(
        documented_fields(document, body_schema(document, path))
    )


@pytest.mark.parametrize(
    ("path", "fields", "valid"),
    [
        (CHAT, {"max_tokens": 1}, True),
        (CHAT, {"max_tokens": -2}, False),
        (CHAT, {"top_p": 2}, False),
        (CHAT, {"messages": [{"role": "owl"}]}, False),
        (CHAT, {"max_tokens": 1, "n_predict": -1, "messages": user([{"type": "text", "text": "Hi"}])}, True),
        (CHAT, {"messages": user([{"type": "text", "text": 7}])}, False),
        (MESSAGES, {"max_tokens": 1, "min_p": 0.5}, True),
        (MESSAGES, {"max_tokens": 1, "min_p": 2}, False),
        (MESSAGES, {"messages": []}, False),
        (MESSAGES, {"messages": user([{"type": "document"}])}, False),
        ("/api/chat", {"options": {"num_predict": 1, "seed": -1, "repetition_penalty": 1.5}}, True),
        ("/api/chat", {"options": {"num_predict": -3}}, False),
        ("/api/chat", {"messages": [{"role": "user", "images": [7]}]}, False),
        ("/v1/responses", {"messages": None, "input": user("Hi"), "max_output_tokens": 1}, True),
        ("/v1/responses", {"messages": None, "input": [{"type": "function_call", "name": "add"}]}, False),
    ],
)
def test_the_document_and_the_server_agree_on_what_is_valid(server, document, path, fields, valid):
    validator = jsonschema.Draft202012Validator(body_schema(document, path) | {"components": document["components"]})
    body = {"messages": user("Hi")} | fields
    assert (validator.is_valid(body), server.post(path, **body).status_code) == (valid, 200 if valid else 400)
