import os
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """The folder whose files select the faults of `tests/faults/sitecustomize.py`."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("faults")
        patch.setenv("FAULTS", str(folder))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "faults"), prepend=os.pathsep)
        yield folder
