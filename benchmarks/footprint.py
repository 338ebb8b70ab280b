"""Measures a server's start-up time (packed weights cached), resident memory and idle CPU use. Linux only."""

import argparse
import time

from benchmarks.served import Served, cpu_seconds
from stoker.models.footprint import estimate
from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.workloads import WORKLOADS

IDLE_SECONDS = 10
SETTLE_SECONDS = 6  # An engine indexes its vocabulary for grammars once, after 3 s without requests.


def report_memory(label, server, kv_bytes):
    resident = sum(process.memory_info().rss for process in server.processes)
    weights = sum(area.rss for area in server.processes[1].memory_maps() if area.path.endswith(".pack"))
    sizes = {"resident": resident, "weights": weights, "KV in use": kv_bytes, "the rest": resident - weights - kv_bytes}
    print(f"{label}: " + ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in sizes.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    checkpoint = open_checkpoint(locate(model).path)

    with Served(model):
        pass
    with Served(model) as server:
        print(f"ready after {server.ready_seconds:.2f} s")
        report_memory("at the start", server, 0)
        tokens = 0
        for workload in (WORKLOADS["prefill"], WORKLOADS["batch16"]):
            workload.measure(server.generate, checkpoint.vocab_size, 0)
            tokens += workload.requests * (workload.prompt_tokens + workload.output_tokens)
        report_memory("after prefill and batch16", server, tokens * estimate(checkpoint, EngineOptions()).token_bytes)
        time.sleep(SETTLE_SECONDS)
        before = cpu_seconds(server.processes)
        time.sleep(IDLE_SECONDS)
        print(f"idle: {(cpu_seconds(server.processes) - before) * 1e3:.1f} ms of CPU in {IDLE_SECONDS} s")


if __name__ == "__main__":
    main()
