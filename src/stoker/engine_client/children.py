"""Keeps one child engine running: it restarts the process, and gives each stage of its life a deadline."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec.structs import replace

from stoker.engine_client.model_files import ModelFiles
from stoker.engine_client.processes import EXIT_TIMEOUT, EngineProcess
from stoker.engine_client.registry import EngineHandle
from stoker.engine_client.threads import ThreadGroup
from stoker.engine_client.watchdog import Watchdog, is_stopped
from stoker.errors import EngineError
from stoker.models.hub.locate import Located
from stoker.options import EngineOptions
from stoker.wire.sockets import has_spare_descriptors

log = logging.getLogger(__name__)

MAX_FAILURES = 3  # Requests wait through this many failed starts in a row.
MAX_BACKOFF_SECONDS = 30
_SHORTAGE_BACKOFF_SECONDS = 2  # When the system cannot start a process, trying again at once is of no use.
_LOAD_TIMEOUT = 600  # A load gets this, and the time to read its files at the rate below.
_MIN_LOAD_BYTES_PER_SECOND = 5 << 20
_JOIN_TIMEOUT = 30

Stage = Literal["waiting", "loading", "loaded", "joining", "serving", "leaving"]


class FilesChangedError(EngineError):
    """A new engine would not run the model whose replies are in flight, and whose tokenizer the frontend holds."""


class ChildEngine:
    """Only the supervisor's sending thread changes it. Times are counted in calls of `check`."""

    def __init__(
        self, model: Located, files: ModelFiles, options: EngineOptions, rank: int, on_failure: Callable[[str], None]
    ) -> None:
        """`on_failure` gets the reason if the first start fails, or so many that requests should stop waiting."""
        self._model = model
        self._files = files
        self._options = options
        self._rank = rank
        self._name = f"{model.name} with rank {rank}" if rank else model.name  # for the log
        self._on_failure = on_failure
        self.process: EngineProcess | None = None  # the newest one, which may have ended
        self._stage: Stage = "waiting"
        self._engine: EngineHandle | None = None
        self._watchdog = Watchdog()  # for every stage but serving, in which the supervisor watches the engine
        self._has_loaded = False
        self._fingerprint: str | None = None  # that of the first engine
        self._failures = 0  # consecutive failed starts
        self._backoff = 0

    @property
    def failing(self) -> bool:
        return self._failures >= MAX_FAILURES

    @property
    def serving(self) -> bool:
        """Thread-safe. The stage is read last: `on_leave` changes it before its signal wakes a stopped process."""
        return self.process is not None and not is_stopped(self.process.pid) and self._stage == "serving"

    def start(self, address: str, threads: ThreadGroup) -> None:
        """Any earlier process must have ended."""
        self._address, self._threads = address, threads
        self._engine = None
        self._start_process()

    def on_join(self, engine: EngineHandle) -> bool:
        """Returns False for an engine whose process has ended since it registered."""
        if self._stage != "joining":
            return False
        if engine.info:  # A file can change and keep its size and modification time.
            self._fingerprint = self._fingerprint or engine.info.fingerprint
            self._check_files(other_fingerprint=engine.info.fingerprint != self._fingerprint)
        self._stage, self._engine, self._failures = "serving", engine, 0
        # A restart with the same memory gets the same context. Setting the context could change the layers' layout.
        # An engine on a GPU is sized anew, since it may have lost that GPU. One on the CPU stays there.
        if (info := engine.info) and not (info.runtime == "native" and info.device != "cpu"):
            device = "cpu" if info.runtime == "native" else self._options.device
            self._options = replace(self._options, kv_memory=info.kv_memory or self._options.kv_memory, device=device)
        return True

    def on_leave(self, engine: EngineHandle, *, hung: bool = False) -> None:
        if engine is self._engine and self.process:  # The process may only have lost its connection.
            self._engine = None
            self._enter("leaving", EXIT_TIMEOUT)
            if hung:
                self.process.kill()
            self.process.interrupt()

    def check(self) -> None:
        if self._stage == "waiting":
            self._backoff -= 1
            if self._backoff <= 0:
                self._start_process()
        elif self._stage != "serving" and self.process:
            self._allow_join()
            if self._watchdog.finds_hang(self.process.pid):
                self.process.kill()  # Nothing waits for its exit, which a dead disk could hold up for ever.
                stage = "loading the model" if self._stage == "loading" else "connecting"
                self._on_exit(self.process, "hung while exiting", f"{self._model.path}: the engine hung while {stage}")

    def _enter(self, stage: Stage, timeout: int) -> None:
        self._stage, self._watchdog = stage, Watchdog(timeout)

    def _start_process(self) -> None:
        self._stage = "waiting"
        self._check_files()
        try:
            self.process = process = EngineProcess(
                self._model, self._options, self._address, self._rank, wait_to_connect=True
            )
        except OSError as error:
            self._on_failed_start(f"{self._model.path}: the engine cannot be started: {error}")
            self._backoff = max(self._backoff, _SHORTAGE_BACKOFF_SECONDS)
            return
        self._enter("loading", _LOAD_TIMEOUT + self._files.size // _MIN_LOAD_BYTES_PER_SECOND)
        self._threads.start("wait", partial(self._wait_for, process, self._threads))

    def _wait_for(self, process: EngineProcess, threads: ThreadGroup) -> None:
        reason = process.wait(on_loaded=partial(threads.post, self._on_loaded, process))
        threads.post(self._on_exit, process, process.reap(), reason)

    def _on_loaded(self, process: EngineProcess) -> None:
        if process is self.process and self._stage == "loading":
            self._check_files()
            self._has_loaded = True
            self._enter("loaded", _JOIN_TIMEOUT)
            self._allow_join()

    def _allow_join(self) -> None:
        if self._stage == "loaded" and self.process and has_spare_descriptors():
            self._stage = "joining"
            self.process.release()

    def _on_exit(self, process: EngineProcess, ending: str, reason: str) -> None:
        if process is not self.process or self._stage == "waiting":
            return
        if self._engine:
            self._engine.connection.disconnect()
            self._engine = None
        if self._stage in ("serving", "leaving"):
            log.error("The engine of %s %s; restarting it", self._name, ending)
            self._backoff = 0
        else:
            self._on_failed_start(reason)
        self._stage = "waiting"
        if not self._backoff:
            self._start_process()

    def _on_failed_start(self, reason: str) -> None:
        # A model that has never loaded is not tried again, so that its user hears the reason at once.
        self._failures = self._failures + 1 if self._has_loaded else MAX_FAILURES
        if self._has_loaded:
            log.error("The engine of %s does not start: %s", self._name, reason)
        self._backoff = min(max(self._failures - MAX_FAILURES + 1, 0), MAX_BACKOFF_SECONDS)
        if self.failing:
            self._on_failure(reason)

    def _check_files(self, *, other_fingerprint: bool = False) -> None:
        if other_fingerprint or self._files.changed():
            raise FilesChangedError(f"The files of {self._model.name} have changed, so it has to be loaded again")
