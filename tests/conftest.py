import signal

import pytest

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, which the commands under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def stoker_home(tmp_path_factory):
    """Tests never touch the user's own state."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_HOME", str(home))
        yield home


@pytest.fixture(scope="session")
def small_model_path():
    from stoker.models.locate import locate

    return locate(SMALL_MODEL).path
