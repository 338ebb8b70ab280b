"""Checks that no request takes more than 300 MB, or stalls another stream for more than 0.5 s. Linux only.

Each heavy request is sent at its usual size, at ten times that, and at the largest size that the limits accept. The
models have real tokenizers and tile sizes but tiny random layers, so their KV and arithmetic hardly count.
"""

import argparse
import asyncio
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from benchmarks.heavy_requests import CASES, CHAT, CONTEXT, VOCAB, user
from benchmarks.served import Served
from benchmarks.streams import Stream
from stoker.models.hub.locate import locate
from tests.checkpoints import write_tiny
from tests.runtimes.native.families.pooling import write_pooler
from tests.runtimes.native.families.vision import write_smolvlm

MAX_MEGABYTES, MAX_GAP_SECONDS = 300, 0.5
_TIMEOUT_SECONDS = 120
_RESTART_MEGABYTES = 30  # Memory that an earlier request left to the allocator would hide as much of the next peak.


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_text_model(folder):
    """SmolLM2's tokenizer and template, with three unused control tokens renamed so that it can infill."""
    write_tiny(folder, vocab_size=VOCAB, max_position_embeddings=CONTEXT)
    source = locate("HuggingFaceTB/SmolLM2-135M-Instruct").path
    shutil.copy(source / "tokenizer_config.json", folder)
    spec = (source / "tokenizer.json").read_text()
    for old, new in {"start": "prefix", "comment": "suffix", "closed": "middle"}.items():
        spec = spec.replace(f"<issue_{old}>", f"<fim_{new}>")
    (folder / "tokenizer.json").write_text(spec)


def write_vision_model(folder):
    """Cuts an image as SmolVLM-256M does, into as many as 17 tiles of 512 by 512 pixels."""
    patches = {"model.vision_model.embeddings.patch_embedding.weight": np.full((64, 3, 64, 64), 1e-3, np.float32)}
    write_smolvlm(folder, edit=lambda tensors: tensors.update(patches))
    config = json.loads((folder / "config.json").read_text())
    edit_json(
        folder / "config.json",
        vision_config=config["vision_config"] | {"image_size": 512, "patch_size": 64},
        text_config=config["text_config"] | {"max_position_embeddings": CONTEXT},
    )
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    edit_json(folder / "preprocessor_config.json", **sizes)


def write_pooling_model(folder, variant):
    """MiniLM's tokenizer, cut down to the tiny model's vocabulary."""
    write_pooler(variant, folder)
    spec = json.loads((locate("sentence-transformers/all-MiniLM-L6-v2").path / "tokenizer.json").read_text())
    pieces = [piece for piece, token in spec["model"]["vocab"].items() if token <= 103]
    pieces += [start + letter for start in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz,."]
    spec["model"]["vocab"] = {piece: token for token, piece in enumerate(pieces)}
    (folder / "tokenizer.json").write_text(json.dumps(spec))


def memory(processes, field):
    """Returns each process's megabytes: now for VmRSS, and at its peak for VmHWM."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return np.array([int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6 for status in statuses])


def send(server, case, body):
    """Returns the outcome, and whether it is an answer that the server meant to give."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=_TIMEOUT_SECONDS)) as connection:
        with suppress(ConnectionError):  # The server may answer before the body has arrived.
            connection.request(
                "POST", case.path, body, {"Idempotency-Key": uuid.uuid4().hex} if case.idempotent else {}
            )
        try:
            response = connection.getresponse()
        except OSError as failure:
            return type(failure).__name__, False
        data = response.read()
    if response.status == 200:
        return "served", True
    error = json.loads(data)["error"]
    field = error.get("param") or ("the body" if "body" in error["message"] else error["message"].split()[0])
    return f"{response.status}, {field}", response.status < 500


async def measure(server, model, case, body):
    """Returns the outcomes, the seconds, the peak megabytes above the start, and the stream's longest gap."""
    streams = []

    async def keep_streaming():
        fields = {"model": model, "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "logit_bias": {"97": 100}}
        while True:
            streams.append(Stream(server.url, fields))
            await streams[-1].run()

    async def next_token():
        now = time.perf_counter()
        while not (streams and streams[-1].times and streams[-1].times[-1] > now):
            if streaming.done():
                streaming.result()
            await asyncio.sleep(0.005)

    streaming = asyncio.create_task(keep_streaming())
    await next_token()
    processes = server.processes
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM
    before, peak, started = memory(processes, "VmRSS"), 0, time.perf_counter()
    with ThreadPoolExecutor(case.copies) as threads:
        sending = [threads.submit(send, server, case, body) for _ in range(case.copies)]
        while not all(one.done() for one in sending):
            with suppress(psutil.Error, OSError, TypeError):  # A grammar's compiler is a short-lived process.
                tree = [processes[0], *processes[0].children(recursive=True)]
                peak = max(peak, memory(tree, "VmRSS").sum() - before.sum())
            await asyncio.sleep(0.02)
    seconds = time.perf_counter() - started
    await next_token()
    streaming.cancel()
    peak = max(peak, *(memory(processes, "VmHWM") - before))  # Sampling can miss a short peak.
    times = [moment for stream in streams for moment in stream.times]
    gap = max(later - earlier for earlier, later in pairwise(times) if later > started)
    return {one.result() for one in sending}, seconds, peak, gap


def run_case(name, folder):
    """Prints a row for each size, and returns whether all were within the budgets."""
    case, passed = CASES[name], True
    streamer = "vision" if case.model == "vision" else "text"
    with ExitStack() as stack:
        server = None
        for size in case.sizes:
            body = case.build(size)
            body = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
            if not server:
                others = [folder / case.model] if case.model != streamer else []
                server = stack.enter_context(Served(folder / streamer, *others, "--threads", 1))
                warm_up(server, case)
                fresh = memory(server.processes, "VmRSS").sum()
            if b'"SESSION"' in body:
                body = body.replace(b"SESSION", server.post("/v1/sessions")["id"].encode())
            outcomes, seconds, peak, gap = asyncio.run(measure(server, streamer, case, body))
            within = peak <= MAX_MEGABYTES and gap <= MAX_GAP_SECONDS and all(meant for _, meant in outcomes)
            passed &= within
            outcome = "; ".join(sorted(text for text, _ in outcomes)) + ("" if within else " **over budget**")
            print(f"| {name} | {size:,} {case.unit} | {outcome} | {seconds:.1f} | {peak:.0f} | {gap:.2f} |", flush=True)
            if memory(server.processes, "VmRSS").sum() - fresh > _RESTART_MEGABYTES:
                stack.close()
                server = None
    return passed


def warm_up(server, case):
    """Loads the model, and the code that any request to it needs."""
    if case.model == "embed":
        server.post(case.path, input="Hi")
    elif case.model == "rerank":
        server.post(case.path, query="Hi", documents=["Hi"])
    else:
        server.post(CHAT, **user("Hi", regex="a"))  # An engine prepares for grammars as soon as it is idle for 3 s.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["STOKER_HOME"] = str(folder / "home")
        write_text_model(folder / "text")
        write_vision_model(folder / "vision")
        write_pooling_model(folder / "embed", "bert_mean")
        write_pooling_model(folder / "rerank", "bert_rerank")
        print("| Case | Size | Outcome | Seconds | Peak MB | Longest gap, s |\n|---|---|---|---|---|---|")
        failed = [name for name in names if not run_case(name, folder)]
    if failed:
        raise SystemExit(f"Over {MAX_MEGABYTES} MB or {MAX_GAP_SECONDS} s, or failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
