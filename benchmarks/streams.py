"""A streaming client for any OpenAI-compatible server on loopback, light enough not to slow the server."""

import asyncio
import ipaddress
import json
import socket
import time
from dataclasses import dataclass, field
from itertools import pairwise
from urllib.parse import urlsplit


def is_loopback(url):
    return ipaddress.ip_address(socket.gethostbyname(urlsplit(url).hostname)).is_loopback


@dataclass
class Stream:
    """One request. Its fields update as chunks arrive, and cancelling `run` disconnects."""

    url: str  # up to and including /v1
    body: dict
    priority: str | None = None
    started: float = 0.0
    times: list[float] = field(default_factory=list)  # of the chunks that had text
    choices: list[dict] = field(default_factory=list)
    usage: dict = field(default_factory=dict)

    @property
    def first_token_seconds(self):
        return self.times[0] - self.started

    @property
    def longest_gap(self):
        return max(later - earlier for earlier, later in pairwise(self.times))

    @property
    def text(self):
        return "".join(map(choice_text, self.choices))

    @property
    def cached_tokens(self):
        """None if the server omits it."""
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens")

    async def run(self):
        address = urlsplit(self.url)
        route = "chat/completions" if "messages" in self.body else "completions"
        payload = json.dumps(self.body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        head = f"POST {address.path.rstrip('/')}/{route} HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
        head += f"x-stoker-priority: {self.priority}\r\n" if self.priority else ""
        head += f"content-type: application/json\r\ncontent-length: {len(payload)}\r\n\r\n"
        self.started = time.perf_counter()
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            writer.write(head.encode() + payload)
            async for line in _body_lines(reader):
                if line.strip() == b"data: [DONE]":
                    return self
                if line.startswith(b"data:"):
                    self._record(json.loads(line[5:]))
            raise RuntimeError("a stream was cut short")
        finally:
            writer.close()

    def _record(self, chunk):
        if "error" in chunk:
            raise RuntimeError(f"a stream failed: {chunk['error']}")
        self.usage = chunk.get("usage") or self.usage
        self.choices += chunk["choices"]
        if any(map(choice_text, chunk["choices"])):
            self.times.append(time.perf_counter())


def choice_text(choice):
    return choice.get("text") or choice.get("delta", {}).get("content") or ""


async def _body_lines(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if head.split()[1] != b"200":
        raise RuntimeError(f"a request was refused: {head + await reader.read(500)!r}")
    if b"transfer-encoding: chunked" not in head:
        async for line in reader:
            yield line
        return
    rest = b""
    while size := int((await reader.readline()).strip() or b"0", 16):
        *lines, rest = (rest + (await reader.readexactly(size + 2))[:-2]).split(b"\n")
        for line in lines:
            yield line


WORDS = """the of and to in is that it for on with as was by at from they we say her she or an will my one all would
there their what so up out if about who get which go me when make can like time no just him know take people into year
your good some could them see other than then now look only come its over think also back after use two how our work
first well way even new want because any these give day most us""".split()  # noqa: SIM905


def prose(random, tokens):
    """Each of these words is one token in common vocabularies."""
    return " ".join(random.choices(WORDS, k=tokens))
