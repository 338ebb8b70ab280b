"""Measures what rank-16 adapters on all linear layers add to the time of the native runtime's steps.

Steps with and without adapters alternate on the same states' lengths, and each figure compares their medians. Whole
replies through the library are then compared in the same way.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import stoker
from stoker.models.formats.lora import read_lora
from stoker.models.hub.locate import locate
from stoker.runtimes.base import Span
from tests.adapters import linear_shapes, seeded_factors, write_peft
from tests.runtimes.forward import load

# Each is the streams, the adapters among them, a stream's tokens in a step, and the steps.
CASES = {
    "decode": (1, 1, 1, 200),
    "16 streams, 1 adapter": (16, 1, 1, 64),
    "16 streams, 8 adapters": (16, 8, 1, 64),
    "prefill": (1, 1, 256, 4),
}


def step_seconds(runtime, adapters, streams, tokens, steps):
    """Returns the median time of a step without adapters, and with them."""
    sides = [([runtime.new_state() for _ in range(streams)], chosen, []) for chosen in ([None], adapters)]
    for step in range(steps):
        for states, chosen, times in sides:
            spans = []
            for index, state in enumerate(states):
                runtime.reserve(state, (step + 1) * tokens)
                spans.append(Span(state, [100 + step + index] * tokens, 1, adapter=chosen[index % len(chosen)]))
            started = time.perf_counter()
            runtime.step(spans)
            times.append(time.perf_counter() - started)
    for states, _, _ in sides:
        for state in states:
            runtime.free(state)
    return [median(times) for _, _, times in sides]


def reply_rates(model, names, streams, tokens=48, rounds=15):
    """Returns the median tokens/s of whole replies without adapters, and with them."""
    sides = [([None], []), (names, [])]
    for _ in range(rounds):
        for chosen, rates in sides:
            keywords = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
            started = time.perf_counter()
            running = [
                model.complete([100 + at], adapter=chosen[at % len(chosen)], **keywords) for at in range(streams)
            ]
            rates.append(sum(one.result().usage.completion_tokens for one in running) / (time.perf_counter() - started))
    return [median(rates) for _, rates in sides]


def compare_replies(path, options):
    with tempfile.TemporaryDirectory() as folder:
        shapes = linear_shapes(path)
        lora = {f"a{i}": write_peft(Path(folder, str(i)), seeded_factors(shapes, rank=16, seed=i)) for i in range(8)}
        with stoker.load(path, lora=lora, speculate="off", disk_cache=0, **options) as model:
            for name, (streams, count, tokens, _) in CASES.items():
                if tokens == 1:
                    plain, adapted = reply_rates(model, list(lora)[:count], streams)
                    print(f"{name:24} {plain:7.0f} tokens/s, {adapted:7.0f} adapted: {adapted / plain - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="in safetensors")
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    path = locate(arguments.model).path
    runtime = load(path, weights=arguments.weights, threads=arguments.threads, kv_memory=1 << 30)
    with tempfile.TemporaryDirectory() as folder:
        lora = read_lora(write_peft(Path(folder), seeded_factors(linear_shapes(path), rank=16)))
        started = time.perf_counter()
        adapters = [runtime.load_adapter(lora) for _ in range(8)]  # Each has memory of its own.
        print(f"Loading an adapter takes {(time.perf_counter() - started) / 8 * 1000:.0f} ms")
    for name, (streams, count, tokens, steps) in CASES.items():
        plain, adapted = step_seconds(runtime, adapters[:count], streams, tokens, steps)
        print(f"{name:24} {plain * 1000:7.2f} ms a step, {adapted * 1000:7.2f} ms adapted: {adapted / plain - 1:+.1%}")
    compare_replies(path, {"weights": arguments.weights, "threads": arguments.threads})


if __name__ == "__main__":
    main()
