"""Sends requests with disconnects, little KV memory and engine kills. Every finished reply must equal its solo run."""

import argparse
import asyncio
import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.served import Served, private_disk_cache
from benchmarks.streams import Stream, choice_text, prose
from stoker.protocol.request import PRIORITIES

CLIENTS, DISCONNECT_RATE = 24, 0.15
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["age"]}
KINDS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 1, "regex": "([a-m]{2,5} ){20}"},
    {"temperature": 0.7, "json_schema": SCHEMA},
    {"temperature": 1, "n": 2, "stop": " the", "min_tokens": 2},
]


def make_pool(rng, size):
    openings, pool = [prose(rng, length) for length in (4, 34, 40, 70)], []
    for number in range(size):
        text = f"{rng.choice(openings)} {prose(rng, rng.randint(1, 8))}"
        asked = {"messages": [{"role": "user", "content": text}], "logprobs": True}
        asked = asked if rng.random() < 0.4 else {"prompt": text, "logprobs": 0}
        pool.append(asked | KINDS[number % len(KINDS)] | {"seed": number, "max_tokens": rng.randint(2, 16)})
    return pool


def outcome(stream):
    """Joins each choice's text, logprobs and finish reason across chunks."""
    found = {}
    for choice in stream.choices:
        text, scores, finish = found.get(choice["index"], ("", [], None))
        logprobs = choice.get("logprobs") or {}
        scores += logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content") or ()]
        text += choice_text(choice)
        found[choice["index"]] = text, scores, choice.get("finish_reason") or finish
    return found, stream.usage["completion_tokens"]


class Soak:
    def __init__(self, server, rng, requests, kills):
        self.server, self.rng, self.requests, self.kills = server, rng, requests, kills
        self.counts = Counter()

    async def run(self, pool):
        # A distinct salt makes each solo run cold.
        solo = [Stream(self.server.url, body | {"cache_salt": f"solo {n}"}) for n, body in enumerate(pool)]
        expected = [outcome(await stream.run()) for stream in solo]
        work = iter(self.rng.choices(list(zip(pool, expected, strict=True)), k=self.requests))
        print("| Requests | Seconds | Frontend, MB | Engine, MB | Frontend's open files |")
        await asyncio.gather(self._kill_engines(), self._report(), *(self._client(work) for _ in range(CLIENTS)))

    async def _client(self, work):
        for body, expected in work:
            stream = Stream(self.server.url, body, self.rng.choice(PRIORITIES))
            disconnects = self.rng.random() < DISCONNECT_RATE
            try:
                await asyncio.wait_for(stream.run(), self.rng.expovariate(2) if disconnects else 300)
                self.counts["equal" if outcome(stream) == expected else "DIFFERENT"] += 1
            except TimeoutError:
                self.counts["disconnected" if disconnects else "HUNG"] += 1
            except RuntimeError as error:
                print(error)
                self.counts["FAILED"] += 1

    async def _wait_for(self, share):
        while self.counts.total() < share * self.requests:
            await asyncio.sleep(0.05)

    async def _kill_engines(self):
        for number in range(self.kills):
            await self._wait_for((number + 0.5) / self.kills)
            while self.server.metric("stoker_engine_restarts_total") < number:
                await asyncio.sleep(0.2)
            self.server.processes[1].kill()

    async def _report(self):
        started = time.perf_counter()
        for tenth in range(1, 11):
            await self._wait_for(tenth / 10)
            frontend, *engines = self.server.processes
            engine = 0
            with suppress(psutil.NoSuchProcess):
                engine = sum(one.memory_info().rss for one in engines)
            cells = (time.perf_counter() - started, frontend.memory_info().rss / 1e6, engine / 1e6, frontend.num_fds())
            print(f"| {self.counts.total()} | {' | '.join(f'{cell:.0f}' for cell in cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--pool", type=int, default=100, help="distinct requests")
    parser.add_argument("--kv-memory", default="24M", help="the default holds about 1,000 tokens of SmolLM2-135M")
    arguments = parser.parse_args()
    rng = random.Random(0)
    flags = ("--context", 256, "--kv-memory", arguments.kv_memory, "--max-running", 16, "--disk-cache", "64M")
    with private_disk_cache(), Served(arguments.model, *flags) as server:
        soak = Soak(server, rng, arguments.requests, arguments.kills)
        asyncio.run(soak.run(make_pool(rng, arguments.pool)))
        server.post("/v1/completions", prompt="Last", max_tokens=1)
        names = ("engine_restarts_total", "requests_running", "requests_waiting", "kv_active_pages")
        restarts, *left_over = (server.metric(f"stoker_{name}") for name in names)
    print(
        f"{dict(soak.counts)}; {restarts:.0f} restarts; running, waiting and active KV blocks at the end: {left_over}"
    )
    if soak.counts.keys() - {"equal", "disconnected"} or any(left_over) or restarts != arguments.kills:
        raise SystemExit("the soak failed")


if __name__ == "__main__":
    main()
