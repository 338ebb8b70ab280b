"""Runs the CUDA backend on an x86-64 CPU. g++ compiles the same kernels, and a library stands in for the driver.

EMULATOR_FLAGS adds to the compiler's flags, for example for a sanitizer. EMULATOR_SEED seeds the order of the threads.
"""

import os
import subprocess
from functools import cache, wraps
from pathlib import Path

import xxhash
from filelock import FileLock

from stoker.runtimes.native.cuda import compiler, driver

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[2]
_FLAGS = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC", "-shared"]
_FLAGS += ["-fcf-protection=none", *os.environ.get("EMULATOR_FLAGS", "").split()]


@cache
def _folder():
    digest = xxhash.xxh3_64(repr((_FLAGS, compiler.sources_digest())).encode())
    for file in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")]):
        digest.update(file.read_bytes())
    (folder := _ROOT / "build" / "emulator" / digest.hexdigest()).mkdir(parents=True, exist_ok=True)
    return folder


def _build(name, *arguments):
    library = _folder() / f"{name}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            # A sanitizer's runtime, which is preloaded into Python, would slow the compiler down.
            environment = os.environ | {"LD_PRELOAD": ""}
            partial = library.with_suffix(".partial")
            subprocess.run(["g++", *_FLAGS, f"-I{_HERE}", *arguments, "-o", partial], check=True, env=environment)
            partial.rename(library)
    return library


def _machine_code(module, capability):
    source = compiler.SOURCES / "cuda" / f"{module.name}.cu"
    macros = [f"-D{macro}" for macro in module.macros]
    arguments = *macros, "-x", "c++", source, "-x", "none", driver.DRIVER
    return os.fsencode(_build("-".join((module.name, *module.macros)), *arguments))


@cache
def install():
    """Also installs it in the Python processes that this one starts."""
    driver.DRIVER = str(_build("driver", _HERE / "driver.cpp", _HERE / "scheduler.cpp"))
    compiler.machine_code = wraps(compiler.machine_code)(_machine_code)
    paths = [str(_HERE / "site"), str(_ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(paths)))
