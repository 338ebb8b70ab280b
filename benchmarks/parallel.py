"""Models the parallel efficiency of an engine's steps on more cores than this machine has. It needs two to run.

Real steps run on one thread, with their jobs cut as for N threads. The times of their tasks are then replayed through
the policy of csrc/cpu/thread_pool.cpp. Everything between jobs counts as serial, including the engine's Python. The
model leaves out the limit of memory bandwidth, and the time that activations take to move between cores.
"""

import argparse
import heapq
import itertools
import math
import os
import random
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.random_gguf import LLAMA_SHAPES, write_random
from stoker.engine.engine import Engine
from stoker.graph.operations import StoreKV
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.protocol.request import GenerationRequest
from stoker.runtimes.native.loading import load_native
from stoker.workloads import WORKLOADS

SHAPE = LLAMA_SHAPES["Llama-3-8B"]
PREFILL_TOKENS = 256
CHILDREN, SPIN_SECONDS = 4, 150e-6  # as in the pool


class Costs(NamedTuple):
    """The seconds that the pool adds to a job on two threads."""

    job: float
    wake: float  # if the worker is asleep


class Part(NamedTuple):
    """A stretch of a step: serial work, and then the tasks of a job."""

    name: str
    serial: float
    tasks: list[float]
    pauses: bool = False  # whether the workers then sleep


def measure_costs(folder):
    source, csrc = Path(__file__).with_suffix(".cpp"), Path(__file__).parents[1] / "csrc"
    command = ["c++", "-std=c++20", "-O2", "-pthread", f"-I{csrc}", source, csrc / "cpu/thread_pool.cpp"]
    subprocess.run([*command, "-o", folder / "costs"], check=True)
    # The cost depends on which two cores the threads get, so the worst run counts.
    runs = [subprocess.check_output(folder / "costs", timeout=60).split() for _ in range(5)]
    return Costs(*np.array(runs, float).max(axis=0).tolist())


class Recorder:
    """Runs two layers of the shape, of which the first stands for all but the last."""

    def __init__(self, folder, repeats):
        # Tying the embeddings only makes the file smaller.
        config = SHAPE | {"num_hidden_layers": 2, "tie_word_embeddings": True}
        checkpoint = open_checkpoint(write_random(config, folder / "model.gguf"))
        runtime = load_native(checkpoint, EngineOptions(device="cpu", kv_memory=1 << 28))
        self._device = runtime.sample._device
        self._operations = runtime._model.graph.sections[0]
        self._engine = Engine(runtime, frozenset(), step_tokens=PREFILL_TOKENS)
        self._repeats = repeats
        self._random = random.Random(0)

    def decode(self, workload, thread_counts):
        """Yields the parts of a step for each number of threads."""
        for number in range(workload.requests):
            self._add(number, workload.prompt_tokens, 1000)
        self._engine.step()
        while any(sequence.num_uncomputed > 1 for sequence in self._engine.live.values()):
            self._engine.step()
        yield from (self._record(threads, lambda: None, 4 * self._repeats) for threads in thread_counts)
        self._engine.abort(list(self._engine.live))

    def prefill(self, thread_counts):
        for threads in thread_counts:
            yield self._record(threads, lambda: self._add(0, PREFILL_TOKENS, 1), self._repeats)

    def _add(self, number, length, max_tokens):
        prompt = self._random.choices(range(SHAPE["vocab_size"]), k=length)
        self._engine.add(GenerationRequest(rid=str(number), prompt_ids=prompt, max_tokens=max_tokens, seed=number))

    def _record(self, threads, prepare, repeats):
        """Takes each time's minimum over the repeats, because other processes only ever add to it."""
        durations = defaultdict(list)
        for _ in range(repeats):
            prepare()
            events, times = zip(*self._device.trace(threads, self._engine.step), strict=True)
            durations[events].append(np.diff(times))
        events = max(durations, key=lambda events: len(durations[events]))  # A new segment of keys adds tasks.
        return self._parts(events[1:], np.min(durations[events], axis=0).tolist())

    def _parts(self, events, durations):
        names = (type(operation).__name__ for operation in self._operations)
        name, parts, starts = "engine", [], []
        for event, seconds in zip(events, durations, strict=True):
            if event == "task":
                parts[-1].tasks.append(seconds)
            else:
                parts.append(Part(name, seconds, [], event == "pause"))
            if event == "operation":
                name = next(names)
                starts.append(len(parts))
            elif event == "pause":
                name = "engine"  # This includes sampling.
        first, last = (start for start, op in zip(starts, self._operations, strict=True) if isinstance(op, StoreKV))
        return parts[:first] + parts[first:last] * (SHAPE["num_hidden_layers"] - 1) + parts[last:]


class Pool:
    """A job costs log2(threads) times what it does on two threads, and each stolen task adds the two-thread cost."""

    def __init__(self, threads, costs):
        self.now = 0.0
        self._threads = threads
        self._costs = costs
        self._asleep_from = [0.0] * threads

    def run(self, part):
        self.now += part.serial
        if len(part.tasks) > 1:
            self._run_job(part.tasks)
        else:
            self.now += sum(part.tasks)
        if part.pauses:
            self._asleep_from = [self.now] * self._threads

    def _run_job(self, tasks):
        shares = min(len(tasks), self._threads)
        owners = [share * self._threads // shares for share in range(shares)]
        bounds = [len(tasks) * share // shares for share in range(shares + 1)]
        queues = [iter(tasks[first:end]) for first, end in itertools.pairwise(bounds)]
        distances = [0, *(1 << power for power in range((shares - 1).bit_length()))]
        visits = [[(share + distance) % shares for distance in distances] for share in range(shares)]
        visits[0] = list(range(shares))

        self._asleep_from = [time if time <= self.now else self.now + SPIN_SECONDS for time in self._asleep_from]
        ready = [(time, share) for share, time in enumerate(self._start_times(owners))]
        heapq.heapify(ready)
        while ready:
            time, share = heapq.heappop(ready)
            while visits[share] and (task := next(queues[visits[share][0]], None)) is None:
                del visits[share][0]
            if visits[share]:
                time += task + self._costs.job * (visits[share][0] != share)
                self.now = max(self.now, time)
                heapq.heappush(ready, (time, share))
            else:
                self._asleep_from[owners[share]] = time + SPIN_SECONDS
        self.now += self._costs.job * math.log2(self._threads)

    def _start_times(self, owners):
        """A sleeping worker is woken by its parent. The system call delays the parent by a quarter of that cost."""
        times = [self.now] * len(owners)
        for share in range(1, len(owners)):
            if self._asleep_from[owners[share]] <= self.now:
                parent = (share - 1) // CHILDREN
                times[share] = times[parent] + self._costs.wake
                times[parent] += self._costs.wake / 4
        return times


def report(name, parts, threads, costs):
    pool, elapsed, work = Pool(threads, costs), Counter(), Counter()
    for part in parts:
        start = pool.now
        pool.run(part)
        elapsed[part.name] += pool.now - start
        work[part.name] += (part.serial + sum(part.tasks)) / threads
    kernels = (work.total() - work["engine"]) / (pool.now - elapsed["engine"])
    losses = ", ".join(f"{kind} {seconds / pool.now:.1%}" for kind, seconds in (elapsed - work).most_common(6))
    cells = name, threads, f"{pool.now * 1e3:.1f} ms", f"{work.total() / pool.now:.0%}", f"{kernels:.0%}", losses
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--repeats", type=int, default=4, help="of a prefill step; a decode step gets 4 times as many")
    parser.add_argument(
        "--costs", type=float, nargs=2, metavar=("JOB", "WAKE"), help="in µs, instead of measuring them"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STOKER_HOME"] = folder
        costs = Costs(*(cost * 1e-6 for cost in arguments.costs)) if arguments.costs else measure_costs(Path(folder))
        print("This is a model, and not a measurement, of Llama-3-8B's shape in Q8_0.")
        print(
            f"On two threads, a job costs {costs.job * 1e6:.2f} µs, and waking the worker {costs.wake * 1e6:.0f} µs.\n"
        )
        print(
            "| Step | Threads | Time | Efficiency | Of the forward pass alone | The largest losses |\n"
            + "|---" * 6
            + "|"
        )
        recorder = Recorder(Path(folder), arguments.repeats)
        steps = {name: recorder.decode(WORKLOADS[name], arguments.threads) for name in ("decode", "deep", "batch16")}
        steps[f"prefill of {PREFILL_TOKENS}"] = recorder.prefill(arguments.threads)
        for name, recorded in steps.items():
            for threads, parts in zip(arguments.threads, recorded, strict=True):
                report(name, parts, threads, costs)


if __name__ == "__main__":
    main()
