import pytest

from tests.sessions.turns import open_in


@pytest.fixture
def erased():
    return []


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "sessions"


@pytest.fixture
def store(folder, erased):
    return open_in(folder, erased=erased)
