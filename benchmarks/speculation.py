"""Compares speculation modes with `off`, over HTTP. No prompt repeats, so no drafter can copy an earlier reply."""

import argparse
import inspect
import json
import shlex
import statistics
import textwrap
import time
from collections import Counter
from contextlib import ExitStack

from benchmarks.served import Served
from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint
from stoker.workloads import WORKLOADS


def about_code(instruction, function):
    return f"```python\n{textwrap.dedent(inspect.getsource(function))}```\n{instruction}"


COPY = "Repeat this code exactly."
RENAME = "Rewrite this code with the variable `{}` renamed to `{}`. Change nothing else."
TASKS = {
    "copy code": [about_code(COPY, function) for function in (json.detect_encoding, shlex.quote, statistics.median)],
    "edit code": [
        about_code(RENAME.format("margin", "common"), textwrap.dedent),
        about_code(RENAME.format("total", "amount"), statistics.fmean),
        about_code(RENAME.format("lines", "rows"), inspect.cleandoc),
    ],
    "prose": [
        "Write a short story about a lighthouse keeper.",
        "Explain why the sky is blue, and why sunsets are red.",
        "Describe a walk through a market in autumn.",
    ],
}
MAX_TOKENS = {"copy code": 200, "edit code": 200, "prose": 128}


def chat(server, text, max_tokens, **sampling):
    """Returns the reply and its duration. A first request without output caches the prompt."""
    body = {"messages": [{"role": "user", "content": text}], "seed": 1} | sampling
    server.post("/v1/chat/completions", max_tokens=0, **body)
    started = time.perf_counter()
    reply = server.post("/v1/chat/completions", max_tokens=max_tokens, **body)
    return reply, time.perf_counter() - started


def compare_task(name, servers, temperature):
    seconds, accepted, drafted = Counter(), Counter(), Counter()
    tokens = 0
    for text in TASKS[name]:
        choices = []
        for mode, server in servers.items():
            reply, elapsed = chat(server, text, MAX_TOKENS[name], temperature=temperature)
            seconds[mode] += elapsed
            choices.append(reply["choices"])
            if drafts := reply["stoker"].get("speculation"):
                accepted[mode] += drafts["accepted"]
                drafted[mode] += drafts["drafted"]
        if any(choice != choices[0] for choice in choices):
            raise SystemExit("speculation changed a reply")
        tokens += reply["usage"]["completion_tokens"]
    cells = [f"{seconds['off'] / seconds[m]:.2f} ({accepted[m]} of {drafted[m]})" for m in list(servers)[1:]]
    print(f"| {name}, temperature {temperature} | {tokens / seconds['off']:.1f} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("modes", nargs="*", default=["auto"], help="values of --speculate")
    arguments = parser.parse_args()
    vocab_size = open_checkpoint(locate(arguments.model).path).vocab_size

    with ExitStack() as stack:
        modes = ["off", *arguments.modes]
        servers = {mode: stack.enter_context(Served(arguments.model, "--speculate", mode)) for mode in modes}
        print(f"| Task | off, tokens/s | {' | '.join(arguments.modes)}, as speed-up (accepted of drafted) |")
        for name, temperature in [("copy code", 0), ("edit code", 0), ("prose", 0), ("prose", 0.8)]:
            compare_task(name, servers, temperature)
        rounds = [
            [WORKLOADS["batch16"].measure(server.generate, vocab_size, repeat) for server in servers.values()]
            for repeat in range(3)
        ]
        ratios = [f"{statistics.median(rates[i] / rates[0] for rates in rounds):.2f}" for i in range(1, len(modes))]
        print(f"| batch16 | {statistics.median(rates[0] for rates in rounds):.1f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
