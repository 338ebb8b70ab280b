"""Measures a decode step's time outside the kernels, at usual sizes and at ten times those. Linux only.

The engine's part (scheduler, lookup drafter, sampler, wire) is timed in this process, around a real model's steps.
The frontend's part (wire, text, SSE) is the CPU time of a real server process.
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.served import Served, cpu_seconds
from stoker.engine.engine import Engine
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
SIZES = [(400, 10_000), (4000, 10_000), (400, 100_000)]  # tokens in the sequence, and in the prefix cache
STEPS = 128


class TimedRuntime:
    def __init__(self, runtime):
        self._runtime, self.seconds, self.skipping = runtime, 0.0, False

    def __getattr__(self, name):
        setattr(self, name, value := getattr(self._runtime, name))
        return value

    def step(self, spans):
        if self.skipping:  # these requests only fill the cache, so their KV is never read
            for span in spans:
                span.state.length += len(span.tokens)
            return np.zeros((sum(span.logit_rows for span in spans), self.capabilities.vocab_size), np.float32)
        started = time.perf_counter()
        logits = self._runtime.step(spans)
        self.seconds += time.perf_counter() - started
        return logits


def random_tokens(length):
    return random.choices(range(1000, 20_000), k=length)


def add(engine, tokens, count):
    engine.add(GenerationRequest(rid="one", prompt_ids=tokens, max_tokens=count, sampler=SAMPLER, **OTHER_FIELDS))


def engine_seconds(checkpoint, link, length, cached):
    """Returns the seconds per step inside and outside the kernels."""
    runtime, speculator = load_with_speculator(checkpoint, EngineOptions())
    engine = Engine(runtime := TimedRuntime(runtime), checkpoint.end_tokens, speculator)
    runtime.skipping = True
    for _ in range(cached // 1000):
        add(engine, random_tokens(1000), 0)
        while not engine.idle:
            engine.step()
    runtime.skipping = False
    add(engine, random_tokens(length), STEPS)
    while not engine.step():
        pass
    runtime.seconds, steps, started = 0.0, 0, time.perf_counter()
    while not engine.idle:
        link.receive(wait_ms=0)
        EngineAdapter(link.send).send_outputs(engine.step(), engine.load(0))
        steps += 1
    return runtime.seconds / steps, (time.perf_counter() - started - runtime.seconds) / steps


def frontend_seconds(server, length):
    """Returns CPU seconds per token, from the difference between a long and a one-token reply."""
    prompt, spent = random_tokens(length), []
    for count in (1, 1, STEPS + 1):
        before = cpu_seconds(server.processes[:1])
        server.generate([prompt], count, **SAMPLER, **OTHER_FIELDS)
        spent.append(cpu_seconds(server.processes[:1]) - before)
    return (spent[2] - spent[1]) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    checkpoint = open_checkpoint(locate(model).path)
    random.seed(0)
    with Served(model, "--speculate", "off") as server:
        frontend = {length: frontend_seconds(server, length) for length in dict(SIZES)}

    print("| Sequence | Cache | Kernels, ms | Engine, ms | Frontend, ms | Outside the kernels |")
    with tempfile.TemporaryDirectory() as folder, closing(FrontendLink(Path(folder))) as other_end:
        with ThreadPoolExecutor() as pool:
            pool.submit(other_end.accept, lambda: None)
            link = EngineLink(other_end.address, 0, Registration())
        with closing(link):
            for length, cached in SIZES:
                parts = [*engine_seconds(checkpoint, link, length, cached), frontend[length]]
                cells = " | ".join(f"{seconds * 1e3:.2f}" for seconds in parts)
                print(f"| {length} | {cached} | {cells} | {sum(parts[1:]) / sum(parts):.1%} |", flush=True)


if __name__ == "__main__":
    main()
