"""The engines that a supervisor starts itself, and starts again when they end."""

import logging
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import IO, NamedTuple, cast

from msgspec.structs import replace

from stoker.engine_client.registry import THREAD_PREFIX
from stoker.hardware import available_memory, default_threads
from stoker.models.hub.locate import Located
from stoker.options import EngineLaunch, EngineOptions
from stoker.wire.handshake import EngineInfo

log = logging.getLogger(__name__)

EXIT_SECONDS = 5


class EngineProcess:
    """Making one starts the engine and returns at once. It dials `address` when it has loaded."""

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
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self.pid = self._process.pid
        self._stdin, self._stdout = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)

    def wait(self) -> str:
        """Until it ends, for one thread. Returns the line to show if it never got as far as to dial."""
        with self._stdout:
            reason = self._stdout.read().decode(errors="replace").strip()
        ending = self.reap()
        return reason or f"{self._model.path}: the engine {ending} while loading it"

    def interrupt(self) -> None:
        """Ask the engine to exit. Any thread may call this at any time."""
        self._stdin.close()
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def reap(self) -> str:
        """End it, and say how it ended."""
        self.interrupt()
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        status = self._process.wait()
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def engine_environment() -> dict[str, str]:
    # A step reads every weight, and other libraries keep theirs on the heap, which is quicker to read in huge pages.
    # Of two settings glibc takes the later, which is the user's.
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    # The kernels have their own threads; numpy's would only compete with them.
    return {**os.environ, "GLIBC_TUNABLES": tunables, "OPENBLAS_NUM_THREADS": "1"}


_QUICK_RESTARTS = 3  # requests wait through so many attempts
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_TEMP_PATH = 60  # a Unix socket's whole path must fit in about 100 bytes


class NoStart(NamedTuple):
    """A child's first start has failed, or so many later ones that nothing should wait for it."""

    reason: str


class Child:
    """A thread keeps it running until `closed` is set."""

    def __init__(
        self, start: Callable[[EngineOptions], EngineProcess], options: EngineOptions, closed: threading.Event
    ) -> None:
        self._start, self._options, self._closed = start, options, closed
        self.process = start(options)
        self.failures = 0  # starts in a row
        self._joined: EngineProcess | None = None

    def note_joined(self, offer: EngineInfo | None) -> None:
        self._joined, self.failures = self.process, 0
        # The same memory gives the same context again. Asking for that context could lay the layers out otherwise.
        self._options = replace(self._options, kv_memory=(offer and offer.kv_memory) or self._options.kv_memory)

    def note_left(self) -> None:
        if self._joined:  # it may only have lost its connection, or hang on its way out
            threading.Thread(target=self._joined.reap, name=f"{THREAD_PREFIX}-reap", daemon=True).start()

    def keep(self, name: str, post: Callable[[NoStart], None]) -> None:
        reason = self.process.wait()
        while not self._closed.is_set():
            if self._joined is None:
                post(NoStart(reason))
                return
            if self._joined is self.process and not self.failures:
                log.error("The engine of %s %s; restarting it", name, self.process.reap())
            else:
                log.error("The engine of %s does not start: %s", name, reason)
            if self.failures >= _QUICK_RESTARTS:
                post(NoStart(reason))
                if self._closed.wait(min(self.failures - _QUICK_RESTARTS + 1, _LONGEST_PAUSE_SECONDS)):
                    return
            reason = self._live()

    def _live(self) -> str:
        try:
            self.process = process = self._start(self._options)
        except OSError as error:
            self.failures += 1
            return str(error)
        if self._closed.is_set():
            process.interrupt()
        reason = process.wait()
        self.failures += self._joined is not process
        return reason


class Children(list[Child]):
    """By rank. They dial `address`, which lies in a folder that is private to the user."""

    def __init__(self) -> None:
        super().__init__()
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_PATH
        self._folder = tempfile.mkdtemp(prefix="stoker-", dir="/tmp" if too_long else None)
        self.address = f"ipc://{self._folder}/engines"

    @property
    def given_up(self) -> bool:
        return all(child.failures >= _QUICK_RESTARTS for child in self)

    def start(
        self, model: Located, options: EngineOptions, closed: threading.Event, post: Callable[[NoStart], None]
    ) -> None:
        share = _share(model, options)
        for rank in range(options.engines):

            def start(options: EngineOptions, rank: int = rank) -> EngineProcess:
                return EngineProcess(model, options, self.address, rank)

            self.append(child := Child(start, share, closed))
            name = model.name if options.engines == 1 else f"{model.name} with rank {rank}"
            threading.Thread(target=child.keep, args=(name, post), name=f"{THREAD_PREFIX}-keep", daemon=True).start()

    def remove_folder(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _share(model: Located, options: EngineOptions) -> EngineOptions:
    """What one engine would take, divided. Options that are given hold for each."""
    if (count := options.engines) == 1:
        return options
    from stoker.models.footprint import estimate  # slow to import, and a lone engine starts before that
    from stoker.models.reader import open_checkpoint

    # The engines map the same weights. A runtime that commits its KV at the start has a modest default of its own.
    footprint = estimate(open_checkpoint(model.path), options)
    free = available_memory()
    share = None if footprint.preallocates_kv else max(free - footprint.weights, free // 4, 1 << 20) // 2 // count
    threads = options.threads or max(1, default_threads() // count)
    return replace(options, engines=1, threads=threads, kv_memory=options.kv_memory or share)
