"""Pulls and deletes models for the clients of a server. Each pull runs in a child process."""

import asyncio
import logging
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker import system
from stoker.api.downloads import PullEvent
from stoker.errors import EngineError, ModelError, RequestError
from stoker.models.hub import pull_process
from stoker.models.hub.locate import Located, find_on_disk
from stoker.models.hub.names import match_name, parse_hub_name
from stoker.models.hub.pull_process import Failure, Message, Pulled
from stoker.models.hub.removal import NotOnDiskError, plan_removal
from stoker.models.hub.repository import repository_folder
from stoker.options import format_size
from stoker.server.models.catalog import Catalog
from stoker.server.models.preset_store import read_preset

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_PULLS = 4
_KEEP_ALIVE_SECONDS = 10
_CANCEL_SECONDS = 2  # A client may delete a download as soon as it has closed that download's connection.
_SHUTTING_DOWN = "The server is shutting down; a later pull resumes the download"


class _Pull:
    """A child process, and the thread that waits for it."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.folder = folder  # The repository's folder in the cache.
        self._thread = ThreadPoolExecutor(1, "stoker-pull")
        self._temporary = tempfile.mkdtemp(prefix="stoker-pull-")  # A killed child cannot delete its own files.
        environment = os.environ | {"TMPDIR": self._temporary, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        command = system.module_command(pull_process.__name__, name)
        try:
            self.process = system.start_child(command, environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        except OSError:
            shutil.rmtree(self._temporary, ignore_errors=True)
            raise

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def read(self) -> Message | None:
        """Returns None for a keep-alive, and raises EOFError if the process has ended."""
        assert self.process.stdout
        if not (line := self.process.stdout.readline()).endswith(b"\n"):
            raise EOFError
        return msgspec.json.decode(line, type=Message) if line.strip() else None

    def close(self, then: Callable[[], None]) -> None:
        """Does not block. `then` is called once the process is gone."""
        self.process.kill()
        self._thread.submit(self._clean_up).add_done_callback(lambda _: then())
        self._thread.shutdown(wait=False)

    def _clean_up(self) -> None:
        self.process.communicate()
        shutil.rmtree(self._temporary, ignore_errors=True)


class DownloadService:
    """Implements `Downloads`."""

    def __init__(self, catalog: Catalog, allowed: bool) -> None:
        self.allowed = allowed
        self._catalog = catalog
        self._changed = threading.Condition()  # It guards `_pulls` and `_deleting`.
        self._pulls: set[_Pull] = set()
        self._deleting: set[Path] = set()  # The folders of repositories in the cache.
        self._stopped = False

    def stop(self) -> None:
        """Ends every pull with an error, since a shutdown cannot wait for one. The event loop calls it."""
        self._stopped = True
        with self._changed:
            for pull in self._pulls:
                pull.process.kill()

    def pull(self, name: str) -> AsyncGenerator[PullEvent]:
        if not self._catalog.ready:
            raise EngineError("The server is still starting", code="engine_unavailable")
        # `ollama run` pulls a preset whose base has gone. A repository of its name would hide the preset.
        if (preset := read_preset(name)) and not find_on_disk(name):
            message = f"{preset.name} is a preset, which has no files of its own; pull its base, {preset.base}"
            raise RequestError(message)
        if not name.isprintable() or not (parse_hub_name(name) or find_on_disk(name)):
            problem = "model is not a Hugging Face id, such as org/name or org/name:Q4_K_M"
            reason = "this server pulls only from its own hub, never from Ollama's registry, another host or a path"
            raise RequestError(f"{problem}; {reason}", param="model")
        return self._pull(self._as_offered(name))

    async def _pull(self, name: str) -> AsyncGenerator[PullEvent]:
        hub_name = parse_hub_name(name)
        pull = self._start(name, repository_folder(hub_name.repository) if hub_name else None)
        try:
            yield None
            due = time.monotonic() + _KEEP_ALIVE_SECONDS
            while not isinstance(message := await pull.run(pull.read), Pulled):
                if isinstance(message, Failure):
                    raise RequestError(message.text, code=message.code)
                if message or time.monotonic() >= due:
                    due = time.monotonic() + _KEEP_ALIVE_SECONDS
                    yield message
            adapter = Path(message.adapter) if message.adapter else None
            await pull.run(partial(self._offer, Located(str(hub_name or name), Path(message.path), adapter)))
        except EOFError:
            if self._stopped:
                raise EngineError(_SHUTTING_DOWN, code="engine_unavailable") from None
            raise EngineError("The download's process has died; pull again to resume", code="download_failed") from None
        finally:
            pull.close(partial(self._forget, pull))

    def _start(self, name: str, folder: Path | None) -> _Pull:
        if self._stopped:
            raise EngineError(_SHUTTING_DOWN, code="engine_unavailable")
        with self._changed:
            if len(self._pulls) >= MAX_PULLS:
                message = f"{MAX_PULLS} pulls are running, which is the limit; try again when one has ended"
                raise RequestError(message, code="overloaded")
            if folder in self._deleting:
                raise RequestError("A model of this repository is being deleted; try again", code="conflict")
            self._pulls.add(pull := _Pull(name, folder))
        return pull

    def _forget(self, pull: _Pull) -> None:
        with self._changed:
            self._pulls.remove(pull)
            self._changed.notify_all()

    def _offer(self, located: Located) -> None:
        try:
            log.info("Pulled %s", self._catalog.offer(located).name)
        except ModelError as error:
            raise RequestError(f"The files are on disk, but {error}") from None

    def delete(self, name: str) -> None:
        for model in self._catalog.models:  # The name may be an alias, which means something else in the cache.
            if model.spec.origin == "named" and match_name(name, [model.name, *model.aliases]):
                message = f"{model.name} cannot be deleted: the server's arguments or config file name it"
                raise RequestError(message, code="conflict")
        self._catalog.rescan()
        hub_name = parse_hub_name(name := self._as_offered(name))
        with self._without_pulls(repository_folder(hub_name.repository)) if hub_name else nullcontext():
            try:
                removal = plan_removal(name)
                with self._catalog.withdrawn(removal.deletes):
                    log.info("Deleted %s (%s)", hub_name, format_size(removal.execute()))
            except ModelError as error:
                code = "model_not_found" if isinstance(error, NotOnDiskError) else "invalid_value"
                raise RequestError(str(error), code=code) from None

    def _as_offered(self, name: str) -> str:
        """The cache has a folder for each way to capitalize a repository, so another would get a second copy."""
        sources = [model.spec.source for model in self._catalog.models]
        return name if find_on_disk(name) else match_name(name, sources) or name

    @contextmanager
    def _without_pulls(self, folder: Path) -> Iterator[None]:
        """A repository's models share files, so nothing else may change any of them meanwhile."""

        def is_free() -> bool:
            return folder not in self._deleting and all(pull.folder != folder for pull in self._pulls)

        with self._changed:
            if not self._changed.wait_for(is_free, _CANCEL_SECONDS):
                message = "A model of this repository is being pulled or deleted; cancel that, or wait for it"
                raise RequestError(message, code="conflict")
            self._deleting.add(folder)
        try:
            yield
        finally:
            with self._changed:
                self._deleting.remove(folder)
                self._changed.notify_all()
