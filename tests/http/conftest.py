import pytest

from stoker.models.tokenizer_reader import folder_tokenizer
from tests.http.servers import serving


@pytest.fixture(scope="session")
def server(small_model_path, tmp_path_factory):
    """Its KV memory holds about 2,000 tokens, so that the tests also meet eviction."""
    with serving(tmp_path_factory.mktemp("server"), small_model_path, "--context", 512, "--kv-memory", "48M") as server:
        yield server


@pytest.fixture(scope="session")
def tokenizer(small_model_path):
    return folder_tokenizer(small_model_path)
