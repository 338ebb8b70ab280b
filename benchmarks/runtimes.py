"""Compares Stoker over HTTP with its runtime library's own loop, in alternating runs. Reports medians."""

import argparse
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.library_loops import LOOPS
from benchmarks.peers import PeerProcess
from benchmarks.served import Served
from stoker.hardware import default_threads
from stoker.models.reader import open_checkpoint
from stoker.workloads import WORKLOADS


def library(stack, runtime, path, threads, vocab_size):
    """Returns `measure(workload, repeat)`, which gives tokens/s."""
    if runtime == "llamacpp":
        return partial(measure_engine, stack.enter_context(PeerProcess("llama.cpp", path, threads)), vocab_size)
    decode = LOOPS[runtime](path, threads)
    return lambda workload, repeat: decode(workload.prompts(vocab_size, repeat)[0], workload.output_tokens - 1)


def measure_engine(engine, vocab_size, workload, repeat):
    return workload.measure(engine.generate, vocab_size, repeat)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["llamacpp", *LOOPS])
    parser.add_argument("model", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="for llamacpp; the others have only decode")
    parser.add_argument("--tokens", type=int, help="output tokens per request, for a slow runtime")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    runtime, path, threads = arguments.runtime, arguments.model, arguments.threads
    names = (arguments.workloads or ["decode", "batch16"]) if runtime == "llamacpp" else ["decode"]
    vocab_size = open_checkpoint(path).vocab_size

    with ExitStack() as stack:
        server = stack.enter_context(Served(path, "--runtime", runtime, "--threads", threads, "--speculate", "off"))
        engines = [partial(measure_engine, server, vocab_size), library(stack, runtime, path, threads, vocab_size)]
        print("| Tokens/s | Stoker | The library's loop | Median ratio | Lowest | Highest |")
        for workload in map(WORKLOADS.get, names):
            workload = workload._replace(output_tokens=arguments.tokens or workload.output_tokens)
            for measure in engines:
                measure(workload._replace(output_tokens=2), -1)
            rates = [], []
            for repeat in range(arguments.repeats):
                for measure, own in list(zip(engines, rates, strict=True))[:: -1 if repeat % 2 else 1]:
                    time.sleep(0.2)  # lets the other's threads stop spinning
                    own.append(measure(workload, repeat))
            ours, theirs = map(median, rates)
            turns = [one / other for one, other in zip(*rates, strict=True)]
            ratios = " | ".join(f"{pick(turns):.2f}" for pick in (median, min, max))
            print(f"| {workload.name} | {ours:.1f} | {theirs:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
