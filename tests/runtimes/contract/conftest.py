from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.extras import need
from tests.runtimes.contract.subjects import Subject, subject_modules
from tests.runtimes.forward import load

MODULES = subject_modules()


@dataclass
class Model:
    """A subject that has been written to disk."""

    runtime: str
    subject: Subject
    path: Path

    def load(self, **options):
        defaults = {"threads": 1, "context": 512, "speculate": "lookup", "max_running": 8}
        return load(self.path, runtime=self.runtime, **defaults | self.subject.options | options)

    def assert_close(self, ours, theirs):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=self.subject.drift)


@pytest.fixture(
    scope="session",
    params=[pytest.param((name, s), id=f"{name}-{s.name}") for name, each in MODULES.items() for s in each.SUBJECTS],
)
def model(request, tmp_path_factory):
    runtime, subject = request.param
    need(MODULES[runtime].NEEDS, runtime)
    return Model(runtime, subject, subject.write(tmp_path_factory.mktemp(runtime)))


@pytest.fixture(scope="session")
def roomy(model):
    """A runtime with ample memory. It is shared, so tests must free their states."""
    probe = model.load()
    return model.load(kv_memory=probe.cost(4096) + 127 * probe.cost(0))


@pytest.fixture
def tight(model, roomy):
    """A runtime with memory for only a few short sequences."""
    return model.load(context=128, kv_memory=roomy.cost(384) + 23 * roomy.cost(0))
