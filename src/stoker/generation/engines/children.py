"""The engines that a supervisor starts itself, and starts again when they end."""

import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from stoker.generation.engines.peer import THREAD_PREFIX
from stoker.generation.engines.process import EngineProcess
from stoker.hardware import available_memory, default_threads
from stoker.models.locate import Located
from stoker.options import EngineOptions
from stoker.wire.handshake import Offer

log = logging.getLogger(__name__)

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

    def note_joined(self, offer: Offer | None) -> None:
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
    share = None if footprint.commits_kv else max(free - footprint.weights, free // 4, 1 << 20) // 2 // count
    threads = options.threads or max(1, default_threads() // count)
    return replace(options, engines=1, threads=threads, kv_memory=options.kv_memory or share)
