"""The benchmarks use Stoker's internals, so a change there can break them unnoticed."""

import shutil

import pytest

from benchmarks.limits import Probe


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="the probe needs a C++ compiler")
def test_the_roofline_probe_builds_from_the_kernels_headers():
    assert min(Probe(1).measure()) > 0
