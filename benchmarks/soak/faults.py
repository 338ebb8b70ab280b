"""The faults. Each raises SoakError if the server mishandles it."""

import asyncio
import math
import shutil
import socket
import sqlite3
import time
import uuid
from contextlib import ExitStack, closing, suppress

import httpx
import psutil

from benchmarks.soak.server import MAX_DESCRIPTORS, SoakError

NAMES = [
    "kill",
    "kill-after-join",
    "stop",
    "socket-folder",
    "silent-connections",
    "stalled-uploads",
    "stalled-images",
    "database-reader",
    "damaged-turn",
    "damaged-weights",
    "damaged-disk-cache",
    "replaced-model",
    "heavy-requests",
    "server-restart",
]


class Faults:
    """Each name in `NAMES` is a method. Those that only hold something open go on while the next faults run."""

    def __init__(self, server, rng, image_port):
        """`image_port` is that of a socket on loopback which never answers."""
        self._server, self._rng, self._image_port = server, rng, image_port
        self._lasting = set()
        self._database = server.home / "data" / "sessions" / "sessions.sqlite3"

    async def inject(self, name):
        await getattr(self, name.replace("-", "_"))()
        await self._server.wait_until_serving()

    async def aclose(self):
        for task in self._lasting:
            task.cancel()
        await asyncio.gather(*self._lasting, return_exceptions=True)

    async def kill(self):
        await self._end_engine(psutil.Process.kill)

    async def kill_after_join(self):
        with self._server.disruption():  # A request that meets two crashes may be taken for their cause.
            await self.kill()
            await self._server.wait_until(self._server.is_healthy, "the restart")
            await self.kill()
            await self._server.wait_until_serving()

    async def stop(self):
        await self._end_engine(psutil.Process.suspend)

    async def socket_folder(self):
        for folder in self._server.temporary.iterdir():
            shutil.rmtree(folder)
        await self.kill()

    async def silent_connections(self):
        with self._server.disruption():
            with ExitStack() as connections:
                for _ in range(MAX_DESCRIPTORS + 6):
                    connection = connections.enter_context(socket.socket())
                    connection.setblocking(False)
                    connection.connect_ex(("127.0.0.1", self._server.port))
                await asyncio.sleep(1)
                if self._rng.random() < 0.5:
                    self._server.engine.kill()
                await asyncio.sleep(2)
            await self._server.wait_until_serving()

    async def stalled_uploads(self):
        head = b"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: 1000000\r\n\r\n"

        async def upload():
            reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
            with closing(writer):
                writer.write(head + b" " * 50_000)
                await reader.read()

        self._keep_for(90, *(upload() for _ in range(50)))

    async def stalled_images(self):
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{self._image_port}/image.png"}}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        self._keep_for(40, *(self._server.post("/v1/chat/completions", body) for _ in range(12)))

    async def database_reader(self):
        async def read():
            with closing(sqlite3.connect(f"file:{self._database}?mode=ro", uri=True)) as database:
                database.execute("BEGIN")
                database.execute("SELECT count(*) FROM turns").fetchall()
                await asyncio.Event().wait()

        self._keep_for(40, read())

    async def damaged_turn(self):
        server, text = self._server, f"1000 {uuid.uuid4().hex[:8]}"
        damaged = "9" + text[1:]  # These digits differ in one bit.
        session = (await server.post("/v1/sessions", {})).raise_for_status().json()["id"]
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1, "session": {"id": session}}
        rid = (await server.post("/v1/chat/completions", body)).raise_for_status().json()["stoker"]["session"]["rid"]

        def damage():
            with closing(sqlite3.connect(self._database, timeout=60)) as database, database:
                (content,) = database.execute("SELECT content FROM contents WHERE rid = ?", [rid]).fetchone()
                content = content.replace(text.encode(), damaged.encode(), 1)
                database.execute("UPDATE contents SET content = ? WHERE rid = ?", [content, rid])

        await asyncio.to_thread(damage)
        url = f"{server.url}/v1/sessions/{session}"
        shown = await server.http.get(url)
        (await server.http.delete(url)).raise_for_status()
        if damaged in shown.text:
            raise SoakError("a damaged turn was served")

    async def damaged_weights(self):
        await self._damage_and_kill("cache/weights/*.pack")

    async def damaged_disk_cache(self):
        await self._damage_and_kill("cache/kv/*/*")

    async def replaced_model(self):
        server = self._server
        server.replaced_until = math.inf
        try:
            with server.disruption():
                await asyncio.to_thread(server.model.replace)
                await self.kill()
                await server.wait_until_serving()
        finally:
            server.replaced_until = time.monotonic()

    async def heavy_requests(self):
        vocab_size = self._server.model.vocab_size
        bias = {"logit_bias": dict.fromkeys(map(str, range(vocab_size)), 0.5), "n": 32}
        enum = {"json_schema": {"enum": [f"{uuid.uuid4().hex[:4]} {number}" for number in range(50_000)]}, "n": 48}
        top = {"logprobs": 20, "echo": True, "n": 64}
        body = {"prompt": "Owls hunt", "max_tokens": 2} | self._rng.choice([bias, enum, top])
        response = await self._server.post("/v1/completions", body)
        if response.is_server_error:
            raise SoakError(response.text)

    async def server_restart(self):
        with self._server.disruption():
            await self._server.stop(kill=self._rng.random() < 0.5)
            await self._server.start()

    async def _end_engine(self, end):
        engine = self._server.engine
        end(engine)

        async def gone():
            return not engine.is_running()

        await self._server.wait_until(gone, "replacing the engine")

    async def _damage_and_kill(self, pattern):
        self._server.engine.suspend()  # The damage is to the files at rest, and not to the engine's memory.
        for file in self._server.home.glob(pattern):
            with suppress(FileNotFoundError, ValueError), file.open("r+b") as stream:  # A partial file may be empty.
                stream.seek(position := self._rng.randrange(file.stat().st_size))
                (byte,) = stream.read(1)
                stream.seek(position)
                stream.write(bytes([byte ^ 0x40]))
        await self.kill()

    def _keep_for(self, seconds, *coroutines):
        async def keep(coroutine):
            with suppress(OSError, httpx.TransportError):  # The server may close the connection, and time may run out.
                await asyncio.wait_for(coroutine, seconds)

        for task in map(asyncio.create_task, map(keep, coroutines)):
            self._lasting.add(task)
            task.add_done_callback(self._lasting.discard)
