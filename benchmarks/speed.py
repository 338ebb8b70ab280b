"""Compares Stoker over HTTP with its peers on the same GGUF files, in alternating runs. Reports medians."""

import argparse
import json
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.limits import Limits, Probe, ceiling
from benchmarks.peers import PEERS, PeerProcess
from benchmarks.served import Served
from stoker.hardware import default_threads
from stoker.models.reader import open_checkpoint
from stoker.workloads import WORKLOADS


def compare(file, workloads, peers, threads, repeats):
    checkpoint, probe = open_checkpoint(file), Probe(threads)
    rates, limits = defaultdict(lambda: defaultdict(list)), []
    with ExitStack() as stack:
        engines = {"Stoker": stack.enter_context(Served(file, "--threads", threads, "--speculate", "off"))}
        engines |= {name: stack.enter_context(PeerProcess(name, file, threads)) for name in peers}
        for engine in engines.values():
            engine.generate([[1000] * 40], 4)
        for repeat in range(repeats):
            limits.append(probe.measure())
            for workload in workloads:
                for name, engine in engines.items():
                    time.sleep(0.2)  # lets the last engine's threads stop spinning
                    rates[workload.name][name].append(workload.measure(engine.generate, checkpoint.vocab_size, repeat))
    limit = Limits(*map(median, zip(*limits, strict=True)))
    print(f"\n{file.name}: int8 peak {limit.operations / 1e9:.0f} GOP/s, bandwidth {limit.bandwidth / 1e9:.1f} GB/s")
    print(f"| Tokens/s | {' | '.join(engines)} | To the best peer | Of the limit |")
    results = {}
    for workload in workloads:
        row = results[workload.name] = {name: median(values) for name, values in rates[workload.name].items()}
        ours, best = row["Stoker"], max((row[name] for name in peers), default=row["Stoker"])
        figures = " | ".join(f"{rate:.1f}" for rate in row.values())
        share = ours / ceiling(workload, checkpoint, limit)
        print(f"| {workload.name} | {figures} | {ours / best:.2f} | {share:.0%} |", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the medians here, for `benchmarks.chart`")
    arguments = parser.parse_args()
    workloads = [WORKLOADS[name] for name in arguments.workloads]
    results = {}
    for file in arguments.files:
        results[file.stem] = compare(file, workloads, arguments.peers, arguments.threads, arguments.repeats)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
