"""Runs the checks on the CPU. The one argument is the number of threads."""

import sys

from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.self_test.checks import run_checks

run_checks(CpuBackend(int(sys.argv[1])))
