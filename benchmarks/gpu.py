"""Checks the CUDA backend's bits and memory accesses on a real GPU, and measures it beside PyTorch and the host's CPU.

It needs the extras `cuda` and `test`, PyTorch for CUDA, NVIDIA's compute-sanitizer and a C++ compiler, but no network
and no model.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from benchmarks.limits import Probe
from benchmarks.random_gguf import LLAMA_SHAPES, write_random
from benchmarks.served import Served
from stoker.hardware import default_threads
from stoker.models.tensors import QUANT_BLOCKS
from stoker.workloads import WORKLOADS, Workload

GPU_WORKLOADS = [
    WORKLOADS["prefill"],
    WORKLOADS["long"],
    Workload("decode", 1, 4, 128, "output"),
    WORKLOADS["deep"],
    Workload("batch32", 32, 8, 128, "all"),
]
_ROUNDS = 5
_CONTEXT = 8192
_SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck"
_SANITIZED_TESTS = "self_test", *(f"batches and {family}" for family in ("qwen3_moe", "gemma4_moe", "qwen3_5"))


def check_bits(_):
    tests = ["tests/kernels", "tests/golden/test_hashes.py", "tests/cuda"]
    tests += ["tests/runtimes/contract/test_runtime.py", "tests/runtimes/contract/test_engine.py"]
    chosen = "not (real_model or llamacpp or onnx or mlx)"  # Those need a download or another runtime.
    options = ["-q", "-rf", "--dist=load", "-n", str(min(12, default_threads())), "-k", chosen]
    return subprocess.run([sys.executable, "-m", "pytest", *options, *tests]).returncode


def sanitize(_):
    """Runs each test under each tool, all side by side, because racecheck takes a minute for one test."""
    runs = {}
    for tool, test in itertools.product(_SANITIZER_TOOLS, _SANITIZED_TESTS):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        command += [sys.executable, "-m", "pytest", "-q", "tests/cuda/test_backend.py", "-k", test]
        runs[tool, test] = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    for (tool, test), run in runs.items():
        output = run.communicate()[0]
        print(f"{tool}, {test}:", f"failed\n{output}" if run.returncode else "passed")
    return any(run.returncode for run in runs.values())


@cache
def _model_file(folder, name):
    return write_random(LLAMA_SHAPES[name], folder / f"{name}.gguf")


def _rates(workload, engines, vocab_size, rounds):
    """Returns each engine's tokens per second in each round. They take turns, after one round of warm-up."""
    rates = [
        [workload.measure(engine.generate, vocab_size, repeat) for engine in engines] for repeat in range(rounds + 1)
    ]
    return list(zip(*rates[1:], strict=True))


def measure_gpu(folder):
    from benchmarks.torch_loop import TorchLoop, copy_bandwidth

    bandwidth = copy_bandwidth()
    print(f"A copy on the GPU moves {bandwidth / 1e9:,.0f} GB/s.\n")
    print("| Shape | Workload | Stoker Q8_0, tokens/s | Range | PyTorch bf16, tokens/s | Ratio |")
    print("|---|---|---|---|---|---|")
    for name, config in LLAMA_SHAPES.items():
        file, peer = _model_file(folder, name), TorchLoop(config)
        with Served(file, "--device", "cuda", "--speculate", "off", "--context", _CONTEXT) as served:
            if (device := served.get("/v1/models")["data"][0]["device"]) == "cpu":
                raise SystemExit(f"{name} runs on the {device}")
            medians = {}
            for workload in GPU_WORKLOADS:
                ours, theirs = _rates(workload, [served, peer], config["vocab_size"], _ROUNDS)
                medians[workload.name], other = statistics.median(ours), statistics.median(theirs)
                figures = f"{medians[workload.name]:,.0f} | {min(ours):,.0f} to {max(ours):,.0f} | {other:,.0f}"
                print(f"| {name} | {workload.name} | {figures} | {medians[workload.name] / other:.2f} |")
        read = _bytes_per_token(file, config) * medians["decode"]
        print(f"Decoding the {name} reads {read / 1e9:,.0f} GB/s, {read / bandwidth:.0%} of the copy's rate.")


def _bytes_per_token(file, config):
    """An embedding that is not also the output head is read one row at a time."""
    block = QUANT_BLOCKS["Q8_0"]
    embedding = config["vocab_size"] * config["hidden_size"] // block.values * block.size
    return file.stat().st_size - (0 if config["tie_word_embeddings"] else embedding)


def measure_cpu(folder):
    name, config = next(iter(LLAMA_SHAPES.items()))
    workloads = [Workload("prefill", 1, 256, 1, "prompt"), Workload("decode", 1, 4, 33, "output")]
    print(f"| Threads | {name} Q8_0 prefill, tokens/s | Decode, tokens/s | Int8 peak, TOPS | Bandwidth, GB/s |")
    print("|---|---|---|---|---|")
    cores = default_threads()
    for threads in sorted({1 << power for power in range(cores.bit_length())} | {cores}):
        with Served(_model_file(folder, name), "--device", "cpu", "--speculate", "off", "--threads", threads) as served:
            rates = [statistics.median(_rates(one, [served], config["vocab_size"], 3)[0]) for one in workloads]
        peak, bandwidth = Probe(threads).measure()
        print(f"| {threads} | {rates[0]:,.0f} | {rates[1]:.1f} | {peak / 1e12:.2f} | {bandwidth / 1e9:.0f} |")


STAGES = {"bits": check_bits, "sanitizer": sanitize, "gpu": measure_gpu, "cpu": measure_cpu}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    stages, failed = parser.parse_args().stages, []
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STOKER_HOME=folder, STOKER_TEST_DEVICE="cuda")
        for name in stages:
            started = time.monotonic()
            failed += [name] if STAGES[name](Path(folder)) else []
            print(f"The stage {name} took {time.monotonic() - started:.0f} s.\n", flush=True)
    sys.exit(f"These stages failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
