"""Starts engines as child processes, and restarts them when they end."""

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import Event, Thread
from typing import IO, cast

from msgspec.structs import replace

from stoker.engine_client.registry import THREAD_PREFIX
from stoker.hardware import available_memory, default_threads
from stoker.models.hub.locate import Located
from stoker.options import EngineLaunch, EngineOptions
from stoker.protocol.engine import EngineInfo

log = logging.getLogger(__name__)

EXIT_TIMEOUT = 5
_QUICK_RESTARTS = 3  # Requests wait through this many failed starts.
_MAX_BACKOFF_SECONDS = 30
_MAX_TEMP_PATH = 60  # A Unix socket's whole path must fit in about 100 bytes.


class EngineProcess:
    """The constructor starts the engine and returns at once. The engine dials `address` when it has loaded."""

    def __init__(self, model: Located, options: EngineOptions, address: str, index: int) -> None:
        self._model = model
        launch = EngineLaunch(
            path=str(model.path),
            name=model.name,
            connect=address,
            options=options,
            index=index,
            supervised=True,
            log_level=log.getEffectiveLevel(),
        )
        self._process = subprocess.Popen(
            launch.command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=engine_environment(),
            start_new_session=True,  # Only the parent handles Ctrl-C.
        )
        self.pid = self._process.pid
        self.kill = self._process.kill

    def wait(self) -> str:
        """Waits for the exit, and returns the error to show if the engine never joined. One thread may call this."""
        with cast(IO[bytes], self._process.stdout) as stdout:
            reason = stdout.read().decode(errors="replace").strip()
        ending = self.reap()
        return reason or f"{self._model.path}: the engine {ending} while loading it"

    def interrupt(self) -> None:
        """Asks the engine to exit. Any thread may call this at any time."""
        cast(IO[bytes], self._process.stdin).close()
        self._process.terminate()

    def reap(self) -> str:
        """Ends the process, and describes how it ended."""
        self.interrupt()
        try:
            self._process.wait(EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
        status = self._process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def engine_environment() -> dict[str, str]:
    # Runtimes other than the native one keep their weights on the heap, which is quicker to read in huge pages.
    # glibc takes the later of two settings, so the user's wins.
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    # The kernels have their own threads; numpy's would only compete with them.
    return {**os.environ, "GLIBC_TUNABLES": tunables, "OPENBLAS_NUM_THREADS": "1"}


class ChildEngine:
    """An engine process that `keep_running` restarts until `closed` is set."""

    def __init__(self, model: Located, options: EngineOptions, address: str, rank: int, closed: Event) -> None:
        self._start = partial(EngineProcess, model, address=address, index=rank)
        self._options = options
        self._closed = closed
        self.process = self._start(options)
        self._failures = 0  # consecutive failed starts
        self._joined: EngineProcess | None = None

    @property
    def failing(self) -> bool:
        return self._failures >= _QUICK_RESTARTS

    def on_join(self, info: EngineInfo | None) -> None:
        self._joined = self.process
        self._failures = 0
        # A restart with the same memory gets the same context. Setting the context could change the layers' layout.
        self._options = replace(self._options, kv_memory=(info and info.kv_memory) or self._options.kv_memory)

    def on_leave(self) -> None:
        if self._joined:  # The process may only have lost its connection, or may hang while it exits.
            Thread(target=self._joined.reap, name=f"{THREAD_PREFIX}-reap", daemon=True).start()

    def keep_running(self, name: str, on_failure: Callable[[str], None]) -> None:
        """Calls `on_failure` if the first start fails, or so many restarts that requests should stop waiting."""
        reason = self.process.wait()
        while not self._closed.is_set():
            if self._joined is None:
                on_failure(reason)
                return
            if self._joined is self.process and not self._failures:
                log.error("The engine of %s %s; restarting it", name, self.process.reap())
            else:
                log.error("The engine of %s does not start: %s", name, reason)
            if self.failing:
                on_failure(reason)
                if self._closed.wait(min(self._failures - _QUICK_RESTARTS + 1, _MAX_BACKOFF_SECONDS)):
                    return
            reason = self._run_once()

    def _run_once(self) -> str:
        try:
            self.process = process = self._start(self._options)
        except OSError as error:
            self._failures += 1
            return str(error)
        if self._closed.is_set():
            process.interrupt()
        reason = process.wait()
        self._failures += self._joined is not process
        return reason


def private_address(cleanup: ExitStack) -> str:
    """Returns an address for child engines to dial, in a new folder that is private to the user."""
    too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="stoker-", dir="/tmp" if too_long else None)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return f"ipc://{folder}/engines"


def options_per_engine(model: Located, options: EngineOptions) -> EngineOptions:
    """Divides the default threads and KV memory among the engines. Explicit options apply to each as they are."""
    count = options.engines
    if count == 1:
        return options
    from stoker.models.footprint import estimate  # These imports are slow, and must not delay a lone engine.
    from stoker.models.reader import open_checkpoint

    # The engines map the same weights. A runtime that allocates all its KV at the start has a small default.
    footprint = estimate(open_checkpoint(model.path), options)
    free = available_memory()
    share = None if footprint.preallocates_kv else max(free - footprint.weights, free // 4, 1 << 20) // 2 // count
    threads = options.threads or max(1, default_threads() // count)
    return replace(options, engines=1, threads=threads, kv_memory=options.kv_memory or share)
