"""Measures the disk cache: time to first token, cold and after a restart, and how much its writes slow streams."""

import argparse
import random
import time
from statistics import median, quantiles

from benchmarks.served import Served, private_disk_cache
from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint

DISK = ("--disk-cache", "4G")
STREAMS, PROMPT_TOKENS, REPLY_TOKENS = 4, 64, 64


def first_token(model, prompt):
    with Served(model, *DISK) as server:
        server.generate([prompt[:1]], 1)  # brings the weights into memory
        started = time.perf_counter()
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=1, temperature=0, logprobs=5)
        return time.perf_counter() - started, reply


def restart(model, prompt):
    cold, expected = first_token(model, prompt)
    warm, replies = zip(*(first_token(model, prompt) for _ in range(3)), strict=True)
    if any(reply["choices"] != expected["choices"] for reply in replies):
        raise SystemExit("the disk cache changed a reply")
    print(
        f"first token of {len(prompt):,}: {cold:.2f} s cold, {median(warm):.3f} s after a restart, with "
        f"{replies[0]['stoker']['warm']:,} cached: {cold / median(warm):.0f} times sooner",
        flush=True,
    )


def cost_of_writing(model, tokens, rounds):
    """Prompts and replies are all new, so every block is written."""
    ratios = []
    with Served(model, "--speculate", "off") as plain, Served(model, "--speculate", "off", *DISK) as writing:
        for number in range(rounds + 1):
            prompts = [tokens(PROMPT_TOKENS) for _ in range(STREAMS)]
            order = (plain, writing) if number % 2 else (writing, plain)
            seconds = {server: server.generate(prompts, REPLY_TOKENS)[1] for server in order}
            ratios.append(seconds[writing] / seconds[plain] - 1)
    low, middle, high = quantiles(ratios[1:])
    print(f"writing costs {STREAMS} streams {middle:+.1%} (quartiles {low:+.1%} and {high:+.1%}, {rounds} rounds)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=14)
    arguments = parser.parse_args()
    vocabulary, rng = range(open_checkpoint(locate(arguments.model).path).vocab_size), random.Random(0)

    def tokens(count):
        return rng.choices(vocabulary, k=count)

    with private_disk_cache():
        restart(arguments.model, tokens(arguments.tokens))
        cost_of_writing(arguments.model, tokens, arguments.rounds)


if __name__ == "__main__":
    main()
