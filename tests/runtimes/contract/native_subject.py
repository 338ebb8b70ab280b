from functools import partial

from tests.checkpoints import write_tiny
from tests.runtimes.contract.subjects import Subject
from tests.runtimes.native.families.oracle import write_variant

NEEDS = "stoker._kernels"
_exact = partial(Subject, tolerance=0.005, drift=0, options={"weights": "bf16"})
SUBJECTS = [
    _exact(name="plain", write=write_tiny),
    _exact(name="hybrid", write=partial(write_variant, "qwen3_5"), reference="qwen3_5"),
]


def write_small(source, folder):
    return source
