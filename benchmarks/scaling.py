"""Compares several engines with one: stream gaps under heavy prefill, and the cache hit rate of chats."""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from statistics import median

from benchmarks.served import Served
from benchmarks.streams import Stream, is_loopback, prose
from stoker.hardware import default_threads

PROMPTS, PROMPT_TOKENS = 3, 1000
CHATS, TURNS, SYSTEM_TOKENS, TURN_TOKENS = 8, 4, 128, 48


@contextmanager
def disaggregated(model, threads):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        address = f"ipc://{folder}/engines"
        for index, role in enumerate(["decode", "prefill"]):
            command = [sys.executable, "-m", "stoker", "engine", model, "--connect", address, "--role", role]
            command += f"--index {index} --threads {threads} --bootstrap-port 0 --disk-cache 0 --speculate off".split()
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        yield stack.enter_context(Served(model, "--engines", 2, "--listen", address))


async def gaps(url):
    def complete(prompt, max_tokens):
        return Stream(url, {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0})

    # The model counts forever and every token has text, so any gap comes from the server.
    running, words = complete("1, 2, 3, 4, 5, 6, 7, 8,", 6000), random.Random(0)
    streaming = asyncio.create_task(running.run())
    while len(running.times) < 20 and not streaming.done():
        await asyncio.sleep(0.02)
    alone, started = len(running.times), time.perf_counter()
    await asyncio.gather(*(complete(prose(words, PROMPT_TOKENS), 1).run() for _ in range(PROMPTS)))
    seconds = time.perf_counter() - started
    if streaming.done():
        await streaming
        raise SystemExit("the running stream ended before the prompts did")
    streaming.cancel()
    times = [(later - earlier) * 1e3 for earlier, later in pairwise(running.times)]
    during = times[alone - 1 :]
    return f"{median(times[: alone - 1]):.0f} | {median(during):.0f} | {max(during):.0f} | {seconds:.1f}"


async def hit_rate(url):
    system, usages = prose(random.Random(0), SYSTEM_TOKENS), []

    async def chat(words):
        messages = [{"role": "system", "content": system}]
        for _ in range(TURNS):
            await asyncio.sleep(words.random() / 5)
            messages.append({"role": "user", "content": prose(words, TURN_TOKENS)})
            stream = await Stream(url, {"messages": messages, "max_tokens": 8, "temperature": 0}).run()
            messages.append({"role": "assistant", "content": stream.text})
            usages.append((stream.cached_tokens, stream.usage["prompt_tokens"]))

    await asyncio.gather(*(chat(random.Random(seed + 1)) for seed in range(CHATS)))
    cached, total = map(sum, zip(*usages, strict=True))
    return cached / total


def compare_gaps(model):
    half = max(1, default_threads() // 2)
    print("| Engines | Gap alone, ms | Median gap, ms | Longest gap, ms | The prompts, s |")
    for name, start in {
        "one": lambda: Served(model, "--speculate", "off"),
        "two, data parallel": lambda: Served(model, "--speculate", "off", "--engines", 2),
        "two, disaggregated": lambda: disaggregated(model, half),
    }.items():
        with start() as server:
            print(f"| {name} | {asyncio.run(gaps(server.url))} |", flush=True)


def compare_hits(model, url):
    with Served(model) as server:
        alone = asyncio.run(hit_rate(server.url))
    with ExitStack() as stack:
        shared = asyncio.run(hit_rate(url or stack.enter_context(Served(model, "--engines", 2)).url))
    print(f"cache hit rate: {alone:.1%} on one engine, {shared:.1%} on {url or 'two'}: {shared / alone:.1%} of it")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["gaps", "hits"])
    parser.add_argument("model")
    parser.add_argument("--url", help="for hits: a cold server in place of two engines, like http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    if arguments.url and not is_loopback(arguments.url):
        parser.error("--url must be on loopback")
    if arguments.measure == "gaps":
        compare_gaps(arguments.model)
    else:
        compare_hits(arguments.model, arguments.url)


if __name__ == "__main__":
    main()
