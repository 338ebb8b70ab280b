"""The standard benchmark workloads, for any engine that takes token ids."""

import random
from collections.abc import Callable
from typing import Literal, NamedTuple


class Timing(NamedTuple):
    """Seconds from sending the requests."""

    first_token: float
    last_token: float


# Greedily generates the given number of tokens for all prompts at once.
Generate = Callable[[list[list[int]], int], Timing]


class Workload(NamedTuple):
    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    timed: Literal["prompt", "output", "all"]

    def prompts(self, vocab_size: int, repeat: int) -> list[list[int]]:
        """Returns random ids. Repeats share a prompt only if it is not timed, so caching inflates no result."""
        rng = random.Random(f"{self.name} {0 if self.timed == 'output' else repeat}")
        ordinary = range(vocab_size // 10, vocab_size * 9 // 10)  # control tokens lie at either end
        return [rng.choices(ordinary, k=self.prompt_tokens) for _ in range(self.requests)]

    def measure(self, generate: Generate, vocab_size: int, repeat: int) -> float:
        return self.rate(*generate(self.prompts(vocab_size, repeat), self.output_tokens))

    def rate(self, first_token: float, last_token: float) -> float:
        """Tokens per second."""
        if self.timed == "prompt":
            return self.requests * self.prompt_tokens / first_token
        if self.timed == "output":
            return self.requests * (self.output_tokens - 1) / (last_token - first_token)
        return self.requests * self.output_tokens / last_token


_STANDARD = [
    Workload("long", 1, 8000, 1, "prompt"),
    Workload("prefill", 1, 512, 1, "prompt"),
    Workload("decode", 1, 4, 64, "output"),
    Workload("batch16", 16, 8, 48, "all"),
    Workload("deep", 1, 4096, 33, "output"),
]
WORKLOADS = {workload.name: workload for workload in _STANDARD}
