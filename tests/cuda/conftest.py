import pytest

from tests.devices import CHOSEN


@pytest.fixture
def gpu():
    if CHOSEN == "cpu":
        pytest.skip("it needs STOKER_TEST_DEVICE=cuda or emulator; .ci/cuda runs it")


@pytest.fixture
def emulated(monkeypatch):
    """A function that sets the variables of `emulator/driver.cpp`."""
    if CHOSEN != "emulator":
        pytest.skip("it needs STOKER_TEST_DEVICE=emulator; .ci/cuda runs it")

    def describe(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"EMULATOR_{name.upper()}", str(value))

    return describe
