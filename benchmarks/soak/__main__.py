"""Injects faults at random into a server under load.

It passes if every finished reply equals its solo run, no acknowledged turn is lost or doubled, and the server serves
after every fault. A request may fail only in a flood, two kills in a row, or when the model or the server is replaced.
"""

import argparse
import asyncio
import random
import resource
import socket
import tempfile
import time
from collections import defaultdict
from contextlib import aclosing
from pathlib import Path

import httpx

from benchmarks.soak.clients import Clients
from benchmarks.soak.faults import NAMES, Faults
from benchmarks.soak.server import MAX_DESCRIPTORS, Server, SoakError

STREAMING_CLIENTS, SESSION_CLIENTS = 20, 4
MEAN_PAUSE_SECONDS = 5


async def inject_faults(faults, names, clients, server, rng, minutes):
    """Returns the seconds from each injection until the server had answered a request, by fault."""
    seconds, due = defaultdict(list), []
    started = time.monotonic()
    print("| Second | Fault | Seconds until served | Requests | Frontend, MB | Engine, MB | Frontend's open files |")
    while time.monotonic() < started + 60 * minutes:
        await asyncio.sleep(rng.uniform(1, 2 * MEAN_PAUSE_SECONDS - 1))
        due = due or rng.sample(names, len(names))  # Each fault comes once before any comes again.
        name, injected = due.pop(), time.monotonic()
        try:
            await faults.inject(name)
        except (SoakError, httpx.HTTPError) as error:
            clients.fail("MISHANDLED FAULTS", f"{name}: {error!r}")
            await faults.server_restart()
        seconds[name].append(time.monotonic() - injected)
        frontend = server.frontend
        sizes = [process.memory_info().rss >> 20 for process in (frontend, server.engine)]
        cells = (round(injected - started), name, f"{seconds[name][-1]:.1f}", clients.counts.total(), *sizes)
        print(f"| {' | '.join(map(str, cells))} | {frontend.num_fds()} |", flush=True)
    return seconds


async def check_at_rest(server):
    async def idle():
        names = ("requests_running", "requests_waiting", "kv_active_pages")
        return not any([await server.metric(name) for name in names])

    await server.wait_until_serving()
    await server.wait_until(idle, "freeing the last requests")


async def soak(server, arguments, image_port):
    rng = random.Random(arguments.seed)
    clients = Clients(server, random.Random(arguments.seed), arguments.pool)
    names = arguments.faults
    await server.start()
    if not (await server.http.get(f"{server.url}/props")).json()["modalities"]["vision"]:
        print("The model takes no images, so no image URL will stall")
        names = [name for name in names if name != "stalled-images"]
    await clients.run_solo()
    if "replaced-model" in names:
        await server.stop()
        server.model.replace()
        await server.start()
        await clients.run_solo()

    loops = [clients.stream] * STREAMING_CLIENTS + [clients.converse] * SESSION_CLIENTS
    async with asyncio.TaskGroup() as tasks, aclosing(Faults(server, rng, image_port)) as faults:
        for loop in loops:
            tasks.create_task(loop())
        seconds = await inject_faults(faults, names, clients, server, rng, arguments.minutes)
        clients.running = False
    await check_at_rest(server)
    await clients.check_sessions()

    print("\n| Fault | Times | Longest time until served, s |")
    for name, times in sorted(seconds.items()):
        print(f"| {name} | {len(times)} | {max(times):.1f} |")
    print(dict(clients.counts))
    return clients.counts["equal"] and clients.counts["equal turns"] and not any(map(str.isupper, clients.counts))


async def run(arguments):
    flags = ["--context", 512, "--kv-memory", arguments.kv_memory, "--max-running", 16, "--disk-cache", "64M"]
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as image_host:
        image_port = image_host.getsockname()[1]
        server = Server(arguments.model, Path(folder), [*flags, "--allow-image-host", f"127.0.0.1:{image_port}"])
        try:
            return await soak(server, arguments, image_port)
        finally:
            await server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--faults", nargs="+", choices=NAMES, default=NAMES, metavar="FAULT", help=", ".join(NAMES))
    parser.add_argument("--pool", type=int, default=100, help="distinct requests")
    parser.add_argument("--kv-memory", default="24M", help="the default holds about 1,000 tokens of SmolLM2-135M")
    parser.add_argument("--seed", type=int, default=0)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * MAX_DESCRIPTORS), hard))
    if not asyncio.run(run(parser.parse_args())):
        raise SystemExit("the soak failed")


if __name__ == "__main__":
    main()
