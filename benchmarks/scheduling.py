"""Measures latency during other requests' prefill, and how often concurrent requests compute a shared prompt."""

import argparse
import asyncio
import random
from contextlib import ExitStack
from statistics import median

from benchmarks.served import Served
from benchmarks.streams import Stream, is_loopback, prose

AGENTS, SHARING = 6, 12
RANDOM = random.Random()  # unseeded, since a server that is already running may have cached an earlier run


def chat(url, model, text, max_tokens, priority=None, system=None):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
    return Stream(url, {"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}, priority)


async def behind_agents(url, model, tokens):
    def question():
        return chat(url, model, f"What is {RANDOM.randrange(100)} plus {RANDOM.randrange(100)}?", 4, "interactive")

    await question().run()
    alone = (await question().run()).first_token_seconds
    # The model counts forever and every token has text, so any gap comes from the server.
    running = Stream(url, {"model": model, "prompt": "1, 2, 3, 4, 5, 6, 7, 8,", "max_tokens": 2000, "temperature": 0})
    streaming = asyncio.create_task(running.run())
    while not running.times and not streaming.done():
        await asyncio.sleep(0.02)
    agents = asyncio.gather(*(chat(url, model, prose(RANDOM, tokens), 8).run() for _ in range(AGENTS)))
    waits = []
    await asyncio.sleep(0.5)
    while not waits or not agents.done():
        waits.append((await question().run()).first_token_seconds)
        await asyncio.wait([agents], timeout=2)
    seconds = max(agent.times[-1] - agent.started for agent in await agents if agent.times)
    if streaming.done():
        await streaming
        print("the running stream ended before the agents did")
    streaming.cancel()
    print(f"{AGENTS} agents with {tokens:,}-token prompts took {seconds:.1f} s")
    print(
        f"first token of an interactive chat: {alone:.2f} s alone; with agents: first {waits[0]:.2f} s, "
        f"median {median(waits):.2f} s, worst {max(waits):.2f} s of {len(waits)}"
    )
    print(f"longest gap of a running stream: {running.longest_gap:.2f} s")


async def shared_prompt(url, model, tokens):
    one = await chat(url, model, "Say 0.", 2, system=prose(RANDOM, tokens)).run()
    system = prose(RANDOM, tokens)
    streams = await asyncio.gather(*(chat(url, model, f"Say {n}.", 2, system=system).run() for n in range(SHARING)))
    slowest = max(stream.first_token_seconds for stream in streams if stream.times)
    print(
        f"{SHARING} requests on one {tokens:,}-token prompt: {slowest:.1f} s; one alone {one.first_token_seconds:.1f} s"
    )
    if all(stream.cached_tokens is not None for stream in streams):
        computed = sum(stream.usage["prompt_tokens"] - stream.cached_tokens for stream in streams)
        shared = sum(max(0, tokens - stream.cached_tokens) for stream in streams)
        print(f"they computed it {shared / tokens:.2f} times, and {computed:,} tokens with their own questions")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `stoker serve`.")
    parser.add_argument("model", help="what to serve; with --url, the name to ask for")
    parser.add_argument("--url", help="a running server, such as http://127.0.0.1:8080/v1")
    parser.add_argument("--agent-tokens", type=int, default=1200)
    parser.add_argument("--shared-tokens", type=int, default=1000)
    arguments, flags = parser.parse_known_args()
    with ExitStack() as stack:
        url = arguments.url or stack.enter_context(Served(arguments.model, *flags)).url
        if not is_loopback(url):
            parser.error("--url must be on loopback")
        asyncio.run(behind_agents(url, arguments.model, arguments.agent_tokens))
        asyncio.run(shared_prompt(url, arguments.model, arguments.shared_tokens))


if __name__ == "__main__":
    main()
