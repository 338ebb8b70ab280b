import os
import platform
import shutil
import signal
import subprocess
import sys

import pytest

from stoker._kernels import supported_isas
from stoker.runtimes.native.self_test.checks import CHECKS
from tests.cli.commands import error_line, run_here
from tests.extras import lacking

BEST, *OTHERS = supported_isas()
# Each statement runs in the self-test's process, whenever it reads a result of the kernels.
FAULTS = {
    "rows.view('u4')[0, 0] ^= 1": "the results differ from the recorded bits",
    "os.kill(os.getpid(), signal.SIGILL)": "the process crashed (Illegal instruction",
}
_FAULTY_BACKEND = """
import os, resource, signal
from stoker.runtimes.native.cpu import CpuProgram

def read(program, output, correct=CpuProgram.read):
    rows = correct(program, output).copy()
    {}
    return rows

CpuProgram.read = read
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""


@pytest.mark.parametrize("isa", [BEST, *(pytest.param(isa, marks=pytest.mark.slow) for isa in OTHERS)])
def test_the_self_test_passes(isa, monkeypatch):
    monkeypatch.setenv("STOKER_ISA", isa)
    result = run_here("doctor", "--self-test")
    assert (result.returncode, result.stdout) == (0, f"The {isa} kernels passed all {len(CHECKS)} checks.\n")


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), FAULTS.items(), ids=["one bit", "crash"])
def test_a_failure_is_reported_with_advice(fault, reason, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(_FAULTY_BACKEND.format(fault))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("STOKER_ISA", BEST)
    line = error_line(run_here("doctor", "--self-test"))
    assert f"the {BEST} kernels failed at F32 weights: {reason}" in line
    assert (f"STOKER_ISA={OTHERS[0]}" if OTHERS else "another compiler") in line


def test_the_self_test_takes_no_model():
    assert "takes no model" in error_line(run_here("doctor", "--self-test", "some/model"), status=2)


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it emulates x86-64 Linux")
@pytest.mark.parametrize("processor", ["Nehalem", "Haswell"])  # The first has no AVX, and the second no VNNI.
def test_an_older_processor_meets_no_illegal_instruction(processor, tmp_path):
    if not shutil.which("qemu-x86_64"):
        lacking("qemu-x86_64 is not installed")

    def run_python(*arguments):
        command = ["qemu-x86_64", "-cpu", processor, sys.executable, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)

    if (core := os.environ.get("OPENBLAS_CORETYPE")) and run_python("-c", "import numpy").returncode == -signal.SIGILL:
        pytest.skip(f"NumPy itself crashes on {processor}, because OPENBLAS_CORETYPE forces its {core} kernels")
    result = run_python("-m", "stoker.runtimes.native.self_test", "2")
    assert (result.returncode, result.stdout.splitlines()) == (0, list(CHECKS)), result.stderr
