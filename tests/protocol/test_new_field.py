"""A field that is added to its declaration and to the sampler works everywhere, with no other edit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.models.tokenizers.loading import folder_tokenizer
from tests.servers import serving, user, write_long_model

PATH = os.pathsep.join(filter(None, [str(Path(__file__).with_name("new_field")), os.environ.get("PYTHONPATH")]))
CONFIGURED, REQUESTED = "q", "z"
# Each route's body, given the sampling fields. Every reply has three tokens.
BODIES = {
    "/v1/completions": lambda fields: {"prompt": "a", "max_tokens": 3, **fields},
    "/v1/chat/completions": lambda fields: {"messages": user("a"), "max_tokens": 3, **fields},
    "/v1/responses": lambda fields: {"input": "a", "max_output_tokens": 3, **fields},
    "/v1/messages": lambda fields: {"messages": user("a"), "max_tokens": 3, **fields},
    "/api/chat": lambda fields: {"messages": user("a"), "stream": False, "options": {"num_predict": 3, **fields}},
    "/api/generate": lambda fields: {"prompt": "a", "stream": False, "options": {"num_predict": 3, **fields}},
    "/completion": lambda fields: {"prompt": "a", "n_predict": 3, **fields},
    "/infill": lambda fields: {"input_prefix": "a", "input_suffix": "b", "n_predict": 3, **fields},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_long_model(tmp_path_factory.mktemp("new_field") / "tiny")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def token(model):
    return lambda text: folder_tokenizer(model).encode(text)[0]


@pytest.fixture(scope="module")
def server(model, token):
    config = model.with_name("stoker.toml")
    config.write_text(f'[models.tiny]\nmodel = "tiny"\nsampling = {{ only_token = {token(CONFIGURED)} }}')
    with serving(model.parent, "tiny", "--config", config, "--threads", 1, environment={"PYTHONPATH": PATH}) as server:
        yield server


@pytest.mark.parametrize("route", BODIES)
def test_every_dialect_takes_it_and_checks_its_range(server, token, route):
    def post(**fields):
        return server.post(route, model="tiny", **BODIES[route](fields))

    assert f'"{CONFIGURED * 3}"' in post().text
    assert f'"{REQUESTED * 3}"' in post(only_token=token(REQUESTED)).text
    refused = post(only_token=201)
    assert refused.status_code == 400
    assert "only_token" in refused.text


@pytest.mark.parametrize("route", BODIES)
def test_the_openapi_document_lists_it(server, route):
    document = server.http.get("/openapi.json").json()

    def lists_it(schema):
        if isinstance(schema, list):
            return any(map(lists_it, schema))
        if not isinstance(schema, dict):
            return False
        if "$ref" in schema:
            return lists_it(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        return "only_token" in schema or lists_it(list(schema.values()))

    assert lists_it(document["paths"][route]["post"]["requestBody"])


def test_the_library_takes_it(model, token):
    program = f"""
import stoker
with stoker.load({str(model)!r}, threads=1) as model:
    print(model.complete("a", max_tokens=3, only_token={token(REQUESTED)}).result().text)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": PATH}, text=True)
    assert printed == f"{REQUESTED * 3}\n"
