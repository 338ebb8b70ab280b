"""Measures the sampler's time for one row of logits on one thread, as the mean of 50 draws in the best of 10 runs."""

import argparse
import time
import timeit

import numpy as np

from stoker.protocol.sampling import SAMPLER_DEFAULTS
from stoker.runtimes.cpu_sampler import CpuSampler
from stoker.runtimes.sampling import Draw, SampleRequest, Scoring

HISTORY = 100_000
CASES = {
    "Greedy": {"temperature": 0},
    "Temperature alone": {},
    "`top_p` 0.95": {"top_p": 0.95},
    "`top_p` 0.5": {"top_p": 0.5},
    "`top_p` 0.1": {"top_p": 0.1},
    "`min_p` 0.05": {"min_p": 0.05},
    "`top_k` 40, `top_p` 0.95": {"top_k": 40, "top_p": 0.95},
    "`top_n_sigma` 1": {"top_n_sigma": 1},
    "`typical_p` 0.9": {"typical_p": 0.9},
    "XTC, `top_p` 0.95": {"xtc_probability": 1, "top_p": 0.95},
    f"Greedy, `repetition_penalty` over {HISTORY:,} tokens": {"temperature": 0, "repetition_penalty": 1.1},
    f"Greedy, DRY over {HISTORY:,} tokens": {"temperature": 0, "dry_multiplier": 0.8},
    "Greedy, 20 top logprobs": {"temperature": 0, "top": 20},
}


def milliseconds(sample, logits, history, fields):
    scoring = Scoring(logits, top=fields["top"]) if "top" in fields else None
    history = history if fields.keys() & {"repetition_penalty", "dry_multiplier"} else None
    draws = [Draw(logits, SAMPLER_DEFAULTS | fields, 1, at, history, since_breaker=HISTORY) for at in range(50)]
    requests = [SampleRequest(draw, scoring) for draw in draws]
    return 1e3 * min(timeit.repeat(lambda: sample(requests), timer=time.thread_time, repeat=10, number=1)) / len(draws)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=250_000)
    size = parser.parse_args().vocabulary
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(size, np.float32)
    history = np.int32(rng.zipf(1.2, HISTORY) % size)
    sample = CpuSampler.with_threads(1)
    print("| Sampler | Flat logits, ms | Peaked logits, ms |\n|---|---|---|")
    for name, fields in CASES.items():
        cells = (f"{milliseconds(sample, noise * spread, history, fields):.2f}" for spread in (0.1, 4))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
