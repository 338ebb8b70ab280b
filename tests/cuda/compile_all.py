"""Compiles every kernel with NVRTC for each generation of GPU, and fails if one spills registers. It needs no GPU."""

import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from stoker.hardware import default_threads
from stoker.models.tensors import QUANT_BLOCKS
from stoker.runtimes.native.cuda import compiler
from stoker.runtimes.native.cuda.compiler import MAX_HEAD_SIZE

CAPABILITIES = 80, 89, 90, 120
_HEAD_SIZES = 16, 64, 80, 96, 128, 256, MAX_HEAD_SIZE  # those of published models, and both limits
MODULES = [
    *(compiler.ROWWISE, compiler.EXPERTS, compiler.SAMPLER),
    *map(compiler.matmul_module, QUANT_BLOCKS),
    *(compiler.attention_module(size, bits) for size in _HEAD_SIZES for bits in (8, 16)),
    *(compiler.attention_module(size, bits, adjusts_scores=True) for size, bits in ((64, 16), (128, 8), (256, 8))),
    *map(compiler.delta_rule_module, (16, 128, MAX_HEAD_SIZE)),
]
_REPORT = re.compile(r"entry function '(\w+)'.*?(\d+) bytes spill stores", re.DOTALL)


def spills(module, capability):
    """Returns each kernel's spilled bytes. With a GPU, NVRTC would cache the code and then report nothing."""
    _, messages = compiler.compile_module(module, capability, "--ptxas-options=--verbose", "--no-cache")
    found = {
        f"{kernel} {' '.join(module.macros)} sm_{capability}": int(size) for kernel, size in _REPORT.findall(messages)
    }
    assert found and "warning" not in messages, messages  # noqa: PT018
    return found


if __name__ == "__main__":
    assert {module.name for module in MODULES} == {file.stem for file in (compiler.SOURCES / "cuda").glob("*.cu")}
    with ThreadPoolExecutor(default_threads()) as pool:
        reports = pool.map(lambda pair: spills(*pair), itertools.product(MODULES, CAPABILITIES))
        kernels = {name: size for report in reports for name, size in report.items()}
    print(f"Compiled {len(kernels)} kernels.")
    sys.exit("\n".join(f"{name} spills {size} bytes" for name, size in kernels.items() if size) or 0)
