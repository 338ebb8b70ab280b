import signal

import pytest

from stoker.models.hub.locate import locate
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.runtimes.native.dry_run import graph_refusal
from tests.extras import need
from tests.servers import serving, write_long_model

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEECH_MODEL = "openai/whisper-tiny"


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, which the commands under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def stoker_home(tmp_path_factory):
    """Keeps the tests away from the user's own state."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_HOME", str(home))
        patch.setenv("OLLAMA_MODELS", str(home / "ollama"))
        yield home


@pytest.fixture(scope="session")
def small_model_path():
    return locate(SMALL_MODEL).path


@pytest.fixture(scope="session")
def speech_model_path():
    return locate(SPEECH_MODEL).path


@pytest.fixture(scope="session")
def speech_server(speech_model_path, tmp_path_factory):
    """It serves only the speech model."""
    need("av", "audio")
    with serving(tmp_path_factory.mktemp("speech"), speech_model_path) as server:
        yield server


@pytest.fixture(scope="session")
def tokenizer(small_model_path):
    return folder_tokenizer(small_model_path)


@pytest.fixture(scope="session")
def server(small_model_path, tmp_path_factory):
    """Its KV memory holds about 2,000 tokens, so the tests also exercise eviction."""
    with serving(tmp_path_factory.mktemp("server"), small_model_path, "--context", 512, "--kv-memory", "48M") as server:
        yield server


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_long_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def dry_run_here(monkeypatch):
    """Builds a model's graph in this process where a command would start a child for it, which is slow."""
    monkeypatch.setattr("stoker.models.runnable._graph_refusal", graph_refusal)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty STOKER_HOME for one test."""
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
