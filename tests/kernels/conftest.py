import fcntl
import os
import shutil
import subprocess

import pytest

from stoker._kernels import supported_isas
from tests.kernels.backends import Emulated, Local

CROSS_TOOLS = ["aarch64-linux-gnu-g++", "qemu-aarch64", "cmake"]


def _build_neon_driver(source, build):
    if missing := [tool for tool in CROSS_TOOLS if not shutil.which(tool)]:
        pytest.fail(f"NEON needs {', '.join(missing)}")
    settings = {
        "STOKER_KERNEL_DRIVER": "ON",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": CROSS_TOOLS[0],
        "CMAKE_EXE_LINKER_FLAGS": "-static",
    }
    subprocess.run(["cmake", "-S", source, "-B", build, *(f"-D{k}={v}" for k, v in settings.items())], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)
    return build / "driver"


@pytest.fixture(scope="session", params=dict.fromkeys([*supported_isas(), "neon"]))
def backend(request, tmp_path_factory):
    if request.param in supported_isas():
        return Local(request.param)
    if not os.environ.get("STOKER_TEST_NEON"):
        pytest.skip("set STOKER_TEST_NEON=1 to cross-compile the NEON kernels and emulate them")
    # The build takes most of a minute, so all modules and xdist workers of a test run share it.
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent
    with (run_folder / "neon.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        driver = _build_neon_driver(request.config.rootpath, run_folder / "neon")
    return Emulated(["qemu-aarch64", "-cpu", "neoverse-n1", driver, "neon"])
