import pytest

from tests.http.servers import write_long_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_long_model(tmp_path_factory.mktemp("fleet") / "tiny")
