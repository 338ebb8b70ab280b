"""The clients, which compare each finished reply with its solo run."""

import asyncio
import time
import uuid
from collections import Counter

import httpx

from benchmarks.soak.server import SoakError
from benchmarks.streams import Stream, choice_text, prose
from stoker.protocol.request import PRIORITIES

DISCONNECT_RATE = 0.15
TURNS = 3
_HANG_SECONDS = 300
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


def make_conversations(rng, count):
    def turn():
        messages = [{"role": "user", "content": prose(rng, rng.randint(2, 10))}]
        return {"messages": messages, "logprobs": True, "seed": rng.randrange(1000), "max_tokens": rng.randint(2, 8)}

    return [[turn() for _ in range(TURNS)] for _ in range(count)]


class Clients:
    """A key of `counts` in capitals is a failure."""

    def __init__(self, server, rng, pool_size):
        self.counts = Counter()
        self.running = True
        self._server, self._rng = server, rng
        self._requests = [(body, []) for body in make_pool(rng, pool_size)]  # with a solo run for each model version
        self._conversations = [(turns, []) for turns in make_conversations(rng, 1 + pool_size // 20)]
        self._acknowledged = {}  # the turns' ids, by session

    def fail(self, kind, detail):
        print(f"{kind}: {detail}", flush=True)
        self.counts[kind] += 1

    async def run_solo(self):
        """Runs everything on the model's present version. A distinct salt makes each run cold."""
        for body, solo in self._requests:
            solo.append(outcome(await Stream(f"{self._server.url}/v1", body | {"cache_salt": uuid.uuid4().hex}).run()))
        for turns, solo in self._conversations:
            session = await self._new_session()
            solo.append([await self._add_turn(session, turn | {"cache_salt": uuid.uuid4().hex}) for turn in turns])

    async def stream(self):
        while self.running:
            body, solo = self._rng.choice(self._requests)
            stream = Stream(f"{self._server.url}/v1", body, self._rng.choice(PRIORITIES))
            disconnects = self._rng.random() < DISCONNECT_RATE
            started = time.monotonic()
            try:
                await asyncio.wait_for(stream.run(), self._rng.expovariate(2) if disconnects else _HANG_SECONDS)
            except TimeoutError:
                self.counts["disconnected" if disconnects else "HUNG"] += 1
            except (RuntimeError, OSError, EOFError) as error:
                await self._on_error(started, repr(error))
            else:
                self.counts["equal" if outcome(stream) in solo else "DIFFERENT"] += 1

    async def converse(self):
        while self.running:
            turns, solo = self._rng.choice(self._conversations)
            replies, started = [], time.monotonic()
            try:
                session = await self._new_session()
                for turn in turns:
                    replies.append(await self._add_turn(session, turn, impatient=True))
                    if any(replies == whole[: len(replies)] for whole in solo):
                        self.counts["equal turns"] += 1
                    elif len(replies) > 1 and started < self._server.replaced_until:
                        self.counts["turns on another version's history"] += 1  # No solo run has that history.
                    else:
                        self.counts["DIFFERENT TURNS"] += 1
            except SoakError as error:
                self.fail("FAILED", error)

    async def check_sessions(self):
        for session, acknowledged in self._acknowledged.items():
            response = await self._server.http.get(f"{self._server.url}/v1/sessions/{session}")
            stored = {turn["rid"]: turn["reply"] for turn in response.json().get("turns", ())}
            for rid, text in acknowledged.items():
                self.counts["kept turns" if rid in stored and stored[rid]["content"] == text else "LOST TURNS"] += 1
            self.counts += Counter({"DOUBLED TURNS": len(stored.keys() - acknowledged.keys())})

    async def _on_error(self, started, detail):
        if "overloaded" in detail or started < self._server.disrupted_until:
            self.counts["errors under a fault that allows them"] += 1
        else:
            self.fail("FAILED", detail)
        await asyncio.sleep(0.5)

    async def _new_session(self):
        session = (await self._post_until_answered("/v1/sessions", {}))["id"]
        self._acknowledged[session] = {}
        return session

    async def _add_turn(self, session, turn, *, impatient=False):
        reply = await self._post_until_answered("/v1/chat/completions", turn | {"session": {"id": session}}, impatient)
        self._acknowledged[session][reply["stoker"]["session"]["rid"]] = reply["choices"][0]["message"]["content"]
        return reply["choices"]

    async def _post_until_answered(self, path, body, impatient=False):
        """An impatient client sometimes disconnects, and then retries."""
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        deadline = time.monotonic() + _HANG_SECONDS
        while (started := time.monotonic()) < deadline:
            disconnects = impatient and self._rng.random() < DISCONNECT_RATE
            try:
                async with asyncio.timeout(self._rng.expovariate(2) if disconnects else deadline - started):
                    response = await self._server.post(path, body, headers=headers)
            except TimeoutError:
                self.counts["retries after a disconnect"] += 1
            except httpx.TransportError as error:
                await self._on_error(started, repr(error))
            else:
                if response.is_success:
                    return response.json()
                if response.is_client_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    raise SoakError(response.text)
                await self._on_error(started, response.text)
        raise SoakError(f"{path} was not answered in {_HANG_SECONDS} s")
