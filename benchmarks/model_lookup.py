"""Times listing the models and naming one, on a server that follows a Hugging Face cache with many repositories.

One repository is MODEL, a folder or an id. The others hold no model, as in a cache that other programs share.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.served import Served, private_disk_cache
from stoker.models.hub.locate import locate

NAME = "org/model"
FLOOD_THREADS = 16


def write_cache(root, model, others):
    for index, name in enumerate([NAME, *(f"org/other-{one}" for one in range(others))]):
        folder = root / f"models--{name.replace('/', '--')}"
        (snapshot := folder / "snapshots" / ("a" * 40)).mkdir(parents=True)
        (folder / "blobs").mkdir()
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text(snapshot.name)
        for file in model.iterdir():
            (snapshot / (f"{file.name}.other" if index else file.name)).symlink_to(file.resolve())


def median_ms(call, repeat=100):
    seconds = []
    for _ in range(repeat):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)


def measure(server):
    def chat(name):
        server.post("/v1/chat/completions", model=name, messages=[{"role": "user", "content": "Hi"}], max_tokens=0)

    def flood():
        nonlocal flooded
        while not done.is_set():
            server.get(f"/v1/models/org/{os.urandom(4).hex()}")
            flooded += 1

    chat(NAME)
    print(f"GET /v1/models: {median_ms(lambda: server.get('/v1/models')):.2f} ms")
    print(f"A chat by the model's name: {median_ms(lambda: chat(NAME)):.2f} ms")
    print(f"A chat by an unknown name: {median_ms(lambda: chat('unknown')):.2f} ms")
    done, flooded = threading.Event(), 0
    threads = [threading.Thread(target=flood) for _ in range(FLOOD_THREADS)]
    started = time.perf_counter()
    for thread in threads:
        thread.start()
    during = median_ms(lambda: chat(NAME), 40)
    done.set()
    for thread in threads:
        thread.join()
    rate = flooded / (time.perf_counter() - started)
    print(
        f"A chat by its name, while {FLOOD_THREADS} clients ask for {rate:.0f} unknown names a second: {during:.2f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--repositories", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache, private_disk_cache():
        write_cache(Path(cache), locate(args.model).path, args.repositories - 1)
        with patch.dict(os.environ, HF_HUB_CACHE=cache), Served("--threads=1") as server:
            measure(server)


if __name__ == "__main__":
    main()
