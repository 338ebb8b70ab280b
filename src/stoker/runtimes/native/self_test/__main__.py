"""Runs the checks on the device that the one argument names: a number of the CPU's threads, or a GPU such as cuda:0."""

import sys

from stoker.errors import DeviceError
from stoker.options import EngineOptions
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.cuda.backend import CudaBackend
from stoker.runtimes.native.cuda.discovery import wanted_gpu
from stoker.runtimes.native.self_test.checks import run_checks

try:
    gpu = None if sys.argv[1].isdigit() else wanted_gpu(EngineOptions(device=sys.argv[1]))
    run_checks(CudaBackend(gpu) if gpu else CpuBackend(int(sys.argv[1])))
except DeviceError as error:
    sys.exit(str(error))
