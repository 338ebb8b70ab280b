"""Compares decoding speed with and without a grammar. Speculation is off."""

import argparse
import time
from statistics import median

from benchmarks.served import Served

BIRD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "habits": {"type": "string"}, "wingspan": {"type": "integer"}},
    "required": ["name", "habits", "wingspan"],
}
BIRDS = {
    "type": "object",
    "properties": {"birds": {"type": "array", "items": BIRD, "minItems": 50}},
    "required": ["birds"],
}
TOOL = {"type": "function", "function": {"name": "save", "parameters": BIRDS, "strict": True}}
KINDS = {
    "free": {"ignore_eos": True},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": BIRDS}}},
    "strict tool": {"tools": [TOOL], "tool_choice": "required"},
}
TOKENS = 96


def rate(server, fields):
    """Returns tokens/s, from the difference between a long and a one-token reply. A first request warms the cache."""
    body = {"messages": [{"role": "user", "content": "List fifty birds as JSON."}], "temperature": 0.8, "seed": 1}
    seconds = []
    for count in (1, 1, TOKENS + 1):
        started = time.perf_counter()
        server.post("/v1/chat/completions", max_tokens=count, **body | fields)
        seconds.append(time.perf_counter() - started)
    return TOKENS / (seconds[2] - seconds[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    with Served(parser.parse_args().model, "--speculate", "off") as server:
        rounds = [{kind: rate(server, fields) for kind, fields in KINDS.items()} for _ in range(7)]
    for kind in KINDS:
        speed, share = median(r[kind] for r in rounds), median(r[kind] / r["free"] for r in rounds)
        print(f"{kind}: {speed:.1f} tokens/s, {share:.0%}")


if __name__ == "__main__":
    main()
