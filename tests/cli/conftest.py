import json
import socket

import pytest
from huggingface_hub import constants, hf_api

from stoker.cli.commands import doctor
from tests.checkpoints import write_gguf
from tests.hub import Hub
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


@pytest.fixture
def cache(tmp_path, monkeypatch, dry_run_here):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "user"))  # LM Studio's folder is found from there.
    return tmp_path / "cache"


@pytest.fixture(scope="package")
def gguf(owl, tmp_path_factory):
    return write_gguf(owl, tmp_path_factory.mktemp("gguf") / "owl.gguf").read_bytes()


@pytest.fixture
def hub(cache, owl, gguf, monkeypatch):
    with Hub() as hub:
        hub.add_folder(owl)
        hub.files |= {"owl-Q8_0.gguf": gguf, "owl-Q6_K.gguf": gguf, "owl-Q4_0.gguf": gguf + bytes(32)}
        switches = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in switches.items():
            monkeypatch.setenv(name, str(int(value)))
            monkeypatch.setattr(constants, name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub


@pytest.fixture(scope="package")
def surveyed():
    return doctor.survey_runtimes()


@pytest.fixture
def runtimes(surveyed, monkeypatch):
    """Reuses one survey, which is slow because it imports every installed runtime."""
    monkeypatch.setattr(doctor, "survey_runtimes", lambda device: runtimes)
    return (runtimes := dict(surveyed))
