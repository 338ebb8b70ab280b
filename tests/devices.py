"""Chooses where the tests of the kernels, the golden hashes and the runtimes' contract run.

The default is the CPU. STOKER_TEST_DEVICE=cuda runs them on the first GPU, and =emulator on an emulated one.
STOKER_TEST_ISAS lists the CPU's instruction sets to test, in place of all that it has.
"""

import os

from stoker._kernels import supported_isas
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.cuda.backend import CudaBackend
from stoker.runtimes.native.cuda.driver import find_gpu

CHOSEN = os.environ.get("STOKER_TEST_DEVICE", "cpu")
DEVICE = {"cpu": "cpu", "cuda": "cuda", "emulator": "cuda"}[CHOSEN]
_ISAS = os.environ.get("STOKER_TEST_ISAS", "").split() or supported_isas()
TARGETS = _ISAS if DEVICE == "cpu" else ["cuda"]

if CHOSEN == "emulator":
    from tests.cuda.emulator import install

    install()


def backend_for(target=TARGETS[0], threads=2):
    return CudaBackend(find_gpu(0)) if target == "cuda" else CpuBackend(threads, target)
