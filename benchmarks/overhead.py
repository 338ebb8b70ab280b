"""Measures a decode step's time outside the kernels, for short and long sequences and for batches. Linux only.

The engine's part (scheduler, lookup drafter, runtime, sampler, wire) is timed in this process, around the steps of a
real model on the native runtime.
The frontend's part (wire, text, SSE) is the CPU time of a real server process.
"""

import argparse
import gc
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.served import Served, cpu_seconds
from stoker.engine.engine import Engine
from stoker.engine.loop import EngineLoop
from stoker.engine.speculation.loading import load_with_speculator
from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.protocol.request import GenerationRequest
from stoker.wire.engine_adapter import EngineAdapter
from stoker.wire.engine_link import EngineLink
from stoker.wire.frontend_link import FrontendLink
from stoker.wire.handshake import Registration

SAMPLER = {"temperature": 0.8, "top_p": 0.95}
OTHER_FIELDS = {"seed": 1, "ignore_eos": True}
MAX_RUNNING = 256


class Size(NamedTuple):
    sequences: int
    length: int  # tokens in each sequence
    cached: int  # tokens in the prefix cache
    steps: int


SIZES = [
    Size(1, 400, 10_000, 256),
    Size(1, 4000, 10_000, 256),
    Size(1, 400, 100_000, 256),
    Size(16, 40, 10_000, 64),
    Size(MAX_RUNNING, 4, 10_000, 32),
]


class KernelTimer:
    """Times the program's runs alone, so that the runtime's own Python counts as overhead."""

    def __init__(self, program):
        self._run, program.run = program.run, self
        self.seconds = self.tokens = 0  # of the last run

    def __call__(self, step, *arguments):
        started = time.perf_counter()
        self._run(step, *arguments)
        self.seconds, self.tokens = time.perf_counter() - started, len(step.tokens)


def random_tokens(length):
    return random.choices(range(1000, 20_000), k=length)


def request(rid, length, count):
    fields = {"sampler": SAMPLER, "created_time": time.time(), **OTHER_FIELDS}
    return GenerationRequest(rid=str(rid), prompt_ids=random_tokens(length), max_tokens=count, **fields)


def fill_cache(engine, runtime, tokens):
    """No kernel runs, because this KV is never read."""

    def skip(spans):
        for span in spans:
            span.state.length += len(span.tokens)
        return np.zeros((sum(span.logit_rows for span in spans), runtime.capabilities.vocab_size), np.float32)

    with patch.object(runtime, "step", skip):
        for _ in range(tokens // 1000):
            engine.add(request("filler", 1000, 0))
            while not engine.idle:
                engine.step()


def engine_seconds(checkpoint, link, size):
    """Returns the seconds per step inside and outside the kernels. The loop is that of the engine's process."""
    runtime, speculator = load_with_speculator(checkpoint, EngineOptions(max_running=MAX_RUNNING))
    engine = Engine(runtime, checkpoint.end_tokens, speculator, max_running=MAX_RUNNING)
    fill_cache(engine, runtime, size.cached)
    adapter = EngineAdapter(link.send)
    loop = EngineLoop(engine, 0, adapter.send_outputs)
    for rid in range(size.sequences):
        loop.add(request(rid, size.length, None))
    while any(len(sequence.tokens) < size.length + 2 for sequence in engine.live.values()):
        loop.step()
    gc.collect()
    gc.freeze()
    kernels, steps = KernelTimer(runtime._program), []
    for _ in range(size.steps):
        started = time.perf_counter()
        adapter.dispatch(link.receive(wait_ms=loop.wait_ms), loop)
        loop.step()
        steps.append((kernels.tokens, kernels.seconds, time.perf_counter() - started - kernels.seconds))
    gc.unfreeze()
    # Draft tokens lengthen the kernels' time, which would make the share outside them look smaller.
    fewest = min(steps)[0]
    return np.mean([seconds for tokens, *seconds in steps if tokens == fewest], axis=0)


def frontend_seconds(server, size):
    """Returns CPU seconds per step, from the difference between long and one-token replies."""
    prompts, spent = [random_tokens(size.length) for _ in range(size.sequences)], []
    for count in (1, 1, size.steps + 1):
        before = cpu_seconds(server.processes[:1])
        server.generate(prompts, count, **SAMPLER, **OTHER_FIELDS)
        spent.append(cpu_seconds(server.processes[:1]) - before)
    return (spent[2] - spent[1]) / size.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    checkpoint = open_checkpoint(locate(model).path)
    random.seed(0)
    with Served(model, "--speculate", "off", "--max-running", MAX_RUNNING) as server:
        frontend = {size: frontend_seconds(server, size) for size in SIZES}

    print("| Sequences | Tokens in each | Cache | Kernels, ms | Engine, ms | Frontend, ms | Outside the kernels |")
    with tempfile.TemporaryDirectory() as folder, closing(FrontendLink(Path(folder))) as other_end:
        with ThreadPoolExecutor() as pool:
            pool.submit(other_end.accept, lambda: None)
            link = EngineLink(other_end.address, 0, Registration())
        with closing(link):
            for size in SIZES:
                parts = [*engine_seconds(checkpoint, link, size), frontend[size]]
                cells = " | ".join([*map(str, size[:3]), *(f"{seconds * 1e3:.2f}" for seconds in parts)])
                print(f"| {cells} | {sum(parts[1:]) / sum(parts):.1%} |", flush=True)


if __name__ == "__main__":
    main()
