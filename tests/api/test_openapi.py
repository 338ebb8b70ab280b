import jsonschema

from stoker.api.dialects import DIALECTS
from tests.servers import CHAT, user


def test_the_document_has_every_route_and_no_other(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    described = {(method.upper(), path) for path, operations in paths.items() for method in operations}
    served = {(getattr(one, "method", "POST"), one.path.replace(":path", "")) for d in DIALECTS for one in d.routes}
    assert described == served | {("GET", "/health"), ("GET", "/metrics")}


def test_its_schemas_tell_a_good_request_from_a_bad_one(server):
    document = server.http.get("/openapi.json").json()
    schema = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    for fields in ({"max_tokens": 1}, {"max_tokens": -1}, {"top_p": 2}, {"messages": [{"role": "owl"}]}):
        body = {"messages": user("Hi")} | fields
        assert validator.is_valid(body) == server.post(CHAT, **body).is_success
