"""Measures how long requests with heavy output stall another stream, and another request's first frame."""

import argparse
import threading
import time
from itertools import pairwise

import stoker

CASES = {
    "n=1024, top_logprobs=20": {"prompt": [5], "n": 1024, "max_tokens": 8},
    "echo of 4,000 tokens, top_logprobs=20, n=4": {"prompt": [5] * 4000, "n": 4, "max_tokens": 1, "echo": True},
    "echo of 30,000 tokens, top_logprobs=20": {"prompt": [6] * 30_000, "max_tokens": 1, "echo": True},
}


def measure(model, keywords):
    """Returns the stream's longest gap, and the longest wait for an acceptance, in seconds."""
    stream = model.complete([7], max_tokens=model.context - 1, ignore_eos=True, priority="interactive")
    times, waits = [], []
    reader = threading.Thread(target=lambda: times.extend(time.perf_counter() for _ in stream.frames()))
    reader.start()
    heavy = model.complete(**keywords, logprobs=True, top_logprobs=20, ignore_eos=True, priority="background")
    waiter = threading.Thread(target=lambda: sum(1 for _ in heavy.frames()))
    waiter.start()
    while waiter.is_alive():
        started = time.perf_counter()
        with model.complete([8], max_tokens=1, priority="interactive") as probe:
            next(probe.frames())
        waits.append(time.perf_counter() - started)
        waiter.join(0.05)
    stream.cancel()
    reader.join()
    return max(later - earlier for earlier, later in pairwise(times)), max(waits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a tiny one loads the frontend most")
    with stoker.load(parser.parse_args().model, disk_cache=0) as model:
        print("| Heavy request | Longest gap in a stream, ms | Longest wait for an acceptance, ms |")
        for name, keywords in CASES.items():
            if len(keywords["prompt"]) < model.context:
                gap, wait = measure(model, keywords)
                print(f"| {name} | {1000 * gap:.0f} | {1000 * wait:.0f} |", flush=True)


if __name__ == "__main__":
    main()
