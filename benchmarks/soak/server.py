"""The server under test, with its own copy of the model, STOKER_HOME and temporary folder."""

import asyncio
import math
import os
import re
import shutil
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from stoker.models.hub.locate import locate
from stoker.models.reader import open_checkpoint

MAX_DESCRIPTORS = 1024
_RECOVERY_TIMEOUT = 180


class SoakError(Exception):
    """The server has broken a promise."""


def _show_problem(log_line):
    if " INFO " not in log_line and " request method=" not in log_line:
        sys.stderr.write(log_line)


class ModelCopy:
    """It has two versions, whose weights differ, so that a reply that mixes them equals the solo run of neither."""

    def __init__(self, model, folder):
        source = locate(model).path
        self.path = folder / source.name
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, self.path)
        self.version = 0
        checkpoint = open_checkpoint(self.path)
        self.vocab_size, tensors = checkpoint.vocab_size, checkpoint.tensors
        norm = tensors[max(name for name in tensors if name.endswith("norm.weight") and "vision" not in name)]
        self._file, self._offset = norm.file, norm.offset
        self._spare = folder / "next version"
        self._other_bytes = bytes(32)

    def replace(self):
        """Renames the other version over the file, as a download does."""
        shutil.copyfile(self._file, self._spare)
        with self._spare.open("r+b") as stream:
            present = os.pread(stream.fileno(), len(self._other_bytes), self._offset)
            os.pwrite(stream.fileno(), self._other_bytes, self._offset)
        self._spare.replace(self._file)
        self._other_bytes = present
        self.version = 1 - self.version


class Server:
    def __init__(self, model, folder, flags):
        self.model = ModelCopy(model, folder)
        self.home, self.temporary = folder / "home", folder / "tmp"
        self.temporary.mkdir()
        self._flags = flags
        self._process = None
        self.port = 0
        self.http = httpx.AsyncClient(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
        self.disrupted_until = 0.0  # Requests that began before this time may end with an error.
        self.replaced_until = 0.0  # Conversations that began before this time may span two versions of the model.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def frontend(self):
        return psutil.Process(self._process.pid)

    @property
    def engine(self):
        for child in self.frontend.children():
            with suppress(psutil.Error):
                if "stoker.engine" in child.cmdline():
                    return child
        raise SoakError("the server has no engine")

    @property
    def exited(self):
        return self._process.returncode is not None

    async def start(self):
        limited = ["sh", "-c", f'ulimit -n {MAX_DESCRIPTORS} && exec "$@"', "sh"]  # This sets the hard limit too.
        command = [sys.executable, "-m", "stoker", "serve", self.model.path, "--port", self.port, *self._flags]
        environment = os.environ | {"STOKER_HOME": str(self.home), "TMPDIR": str(self.temporary)}
        self._process = await asyncio.create_subprocess_exec(
            *limited, *map(str, command), stderr=asyncio.subprocess.PIPE, env=environment
        )
        while line := (await self._process.stderr.readline()).decode():
            _show_problem(line)
            if found := re.search(r"Serving .*:(\d+)/v1", line):
                self.port = int(found[1])
                self._relay = asyncio.create_task(self._relay_log(self._process.stderr))
                return
        raise SystemExit("the server did not start")

    async def stop(self, *, kill=False):
        if self._process:
            with suppress(ProcessLookupError):
                (self._process.kill if kill else self._process.terminate)()
            await self._process.wait()

    async def _relay_log(self, log):
        async for line in log:
            _show_problem(line.decode())

    @contextmanager
    def disruption(self):
        self.disrupted_until = math.inf
        try:
            yield
        finally:
            self.disrupted_until = time.monotonic()

    async def post(self, path, body, **options):
        return await self.http.post(self.url + path, json=body, **options)

    async def metric(self, name):
        lines = (await self.http.get(f"{self.url}/metrics")).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"stoker_{name}{{"))

    async def wait_until(self, condition, what):
        """Awaits `condition()` until it is true. While it cannot connect, it counts as false."""
        try:
            async with asyncio.timeout(_RECOVERY_TIMEOUT):
                while not self.exited:
                    with suppress(httpx.TransportError):
                        if await condition():
                            return
                    await asyncio.sleep(0.02)
        except TimeoutError:
            raise SoakError(f"{what} took over {_RECOVERY_TIMEOUT} s") from None
        raise SoakError(f"the server exited with status {self._process.returncode}")

    async def is_healthy(self):
        return (await self.http.get(f"{self.url}/health")).is_success

    async def wait_until_serving(self):
        async def serves():
            body, headers = {"prompt": "Hi", "max_tokens": 1}, {"x-stoker-priority": "interactive"}
            return await self.is_healthy() and (await self.post("/v1/completions", body, headers=headers)).is_success

        await self.wait_until(serves, "serving again")
