"""Measures how many tokens a second the frontend can stream, with a stand-in engine that computes nothing. Linux only.

The server is real, and so are the wire, the tokenizer and the streamed chat completions. Like a real engine, the
stand-in sends one batch for each step, with one token for each request. The wire has no back-pressure, so the stand-in
takes a step whenever the clients have read all but the last `--backlog` steps.
"""

import argparse
import json
import random
import selectors
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.served import Served, cpu_seconds
from benchmarks.streams import prose
from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.loading import open_tokenizer
from stoker.protocol.engine import EngineInfo
from stoker.wire import EngineLink, GenerateRequest, Load, Registration, Row, to_batch

WARM_UP_STEPS = 20
TIMEOUT = 60


class StandInEngine:
    def __init__(self, address, checkpoint, streams, steps):
        info = EngineInfo(features=["generate", "exact"], vocab_size=checkpoint.vocab_size, fingerprint="0" * 32)
        registration = Registration(max_model_len=steps + 1000, max_num_seqs=streams, stoker=info)
        # Each token is a whole word or a punctuation mark, so each makes one event.
        text = ".\n".join(prose(random, 15) for _ in range(streams + steps))
        self._reply = open_tokenizer(checkpoint).encode(text)
        self._rids = []
        self._link = EngineLink(address, 0, registration)
        self.steps = 0

    def accept(self, count):
        while len(self._rids) < count:
            if not (messages := self._link.receive(wait_ms=1000 * TIMEOUT)):
                raise SystemExit("a request did not reach the engine")
            self._rids += [message.rid for message in messages if isinstance(message, GenerateRequest)]
        self._link.send(to_batch([Row(rid=rid) for rid in self._rids], Load()))

    def step(self):
        self.steps += 1
        tokens = zip(self._rids, self._reply[self.steps :], strict=False)
        rows = [Row(rid=rid, token_ids=[token], completion_tokens=self.steps) for rid, token in tokens]
        self._link.send(to_batch(rows, Load()))

    def close(self):
        self._link.close()


class Clients:
    """They only count events, so that the frontend has nearly all of the machine."""

    def __init__(self, port, count, cleanup):
        self.tokens = -count  # A stream's first event has empty content.
        self._selector = cleanup.enter_context(selectors.DefaultSelector())
        for _ in range(count):
            body = json.dumps({"messages": [{"role": "user", "content": prose(random, 20)}], "stream": True}).encode()
            client = cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(
                b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\n"
                b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
            self._selector.register(client, selectors.EVENT_READ)

    def read_until(self, tokens):
        while self.tokens < tokens:
            time.sleep(0.001)  # A client that woke for each event would charge the frontend for waking it.
            if not (ready := self._selector.select(TIMEOUT)):
                raise SystemExit("the streams have stalled")
            for key, _ in ready:
                if not (data := key.fileobj.recv(1 << 16)):
                    raise SystemExit("a stream was cut short")
                self.tokens += data.count(b'"content":')


def measure(model, streams, steps, rounds, backlog=1):
    """Yields each round's tokens per second, and per CPU second of the frontend's process."""
    checkpoint = open_checkpoint(locate(model).path)
    with ExitStack() as cleanup:
        address = f"ipc://{cleanup.enter_context(tempfile.TemporaryDirectory())}/engines"
        pool = cleanup.enter_context(ThreadPoolExecutor())
        joining = pool.submit(StandInEngine, address, checkpoint, streams, WARM_UP_STEPS + rounds * steps)
        cleanup.callback(lambda: joining.result().close())
        server = cleanup.enter_context(Served(model, "--listen", address))
        engine = joining.result()
        clients = Clients(server.port, streams, cleanup)
        engine.accept(streams)

        def run(count):
            for _ in range(count):
                clients.read_until(streams * (engine.steps - backlog))
                engine.step()
            clients.read_until(streams * engine.steps)

        run(WARM_UP_STEPS)
        for _ in range(rounds):
            cpu_before, started = cpu_seconds(server.processes), time.perf_counter()
            run(steps)
            seconds, cpu = time.perf_counter() - started, cpu_seconds(server.processes) - cpu_before
            yield streams * steps / seconds, streams * steps / cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Only its tokenizer and chat template are used.")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backlog", type=int, default=1, help="A larger one shows a frontend that has fallen behind.")
    arguments = parser.parse_args()
    random.seed(0)
    print("| Streams | Tokens/s | Tokens per CPU second |")
    for rate, cpu_rate in measure(**vars(arguments)):
        print(f"| {arguments.streams} | {rate:,.0f} | {cpu_rate:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
