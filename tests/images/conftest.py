import numpy as np
import pytest

import stoker
from tests.images.samples import EXPECTED, UNQUANTIZED
from tests.runtimes.native.families import vision, vision_any_size


@pytest.fixture(scope="session")
def expected():
    with np.load(EXPECTED) as values:
        return dict(values)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    writers = vision.WRITERS | vision_any_size.WRITERS
    return {family: write(tmp_path_factory.mktemp(family)) for family, write in writers.items()}


@pytest.fixture(scope="module")
def models(folders):
    with (
        stoker.load(folders["smolvlm"], **UNQUANTIZED) as smolvlm,
        stoker.load(folders["gemma3"], **UNQUANTIZED) as gemma3,
    ):
        yield {"smolvlm": smolvlm, "gemma3": gemma3}


@pytest.fixture
def model(models):
    return models["smolvlm"]
