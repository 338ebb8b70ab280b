import json
import socket

import pytest

from tests.servers import serving, write_long_model

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
KEY = "a key for tests"


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    """The default port may be the user's own server, so tests get one that is closed."""
    for name in ("STOKER_HOST", "STOKER_API_KEY", "OPENCODE_CONFIG_CONTENT"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STOKER_PORT", str(reserved.getsockname()[1]))
        yield


@pytest.fixture(scope="session")
def owl(tmp_path_factory):
    """A tiny chat model that never ends a reply."""
    folder = write_long_model(tmp_path_factory.mktemp("models") / "owl")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": None}))
    return folder


@pytest.fixture(scope="package")
def owl_server(owl, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), owl, "--context", 40_000, "--threads", 1, key=KEY) as server:
        yield server


@pytest.fixture
def server(owl_server, no_server, monkeypatch):
    monkeypatch.setenv("STOKER_PORT", owl_server.url.rpartition(":")[2])
    monkeypatch.setenv("STOKER_API_KEY", KEY)
    return owl_server
