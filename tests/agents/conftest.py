import pytest

from tests.agents.harness import write_model


@pytest.fixture(scope="session")
def model(small_model_path, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny", small_model_path)
