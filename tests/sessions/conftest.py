import pytest


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty STOKER_HOME for one test."""
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
