"""The child process in which a server pulls a model. Killing it stops a download at once, even a stalled one.

Its argument is the model's name. It writes a `Message` on each line, or an empty line as a keep-alive.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from stoker.errors import ModelError
from stoker.logs import exit_after_failure, exit_if_a_thread_fails, start_logging

if TYPE_CHECKING:
    from stoker.models.hub.file_download import HubFile

_POLL_SECONDS = 0.2
_CHUNK_BYTES = 64 << 10  # Progress moves by this much, and a cancelled download loses no more.


class FileProgress(Struct, frozen=True, tag=True):
    name: str
    digest: str
    total: int
    completed: int


class Note(Struct, frozen=True, tag=True):
    text: str


class Failure(Struct, frozen=True, tag=True):
    text: str
    code: str


class Pulled(Struct, frozen=True, tag=True):
    path: str
    adapter: str | None


Message = FileProgress | Note | Failure | Pulled


class _Reporter:
    """Reads progress from the disk, so it also moves while another process holds a file's lock and downloads it."""

    def __init__(self) -> None:
        self._reported: dict[HubFile, int | None] = {}
        self._lock = threading.Lock()

    def watch(self, files: Sequence["HubFile"]) -> None:
        with self._lock:
            self._reported = dict.fromkeys(files) | self._reported
        self.send()

    def send(self, *messages: Message) -> None:
        """Writes the progress that is new, and then the messages."""
        with self._lock:
            progress = []
            for file, before in self._reported.items():
                if before != file.size and (completed := file.bytes_on_disk()) != before:
                    self._reported[file] = completed
                    digest = f"{'sha256' if file.is_lfs else 'git'}:{file.etag}"
                    progress.append(FileProgress(file.name, digest, file.size, completed))
            try:
                sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines([*progress, *messages]) or b"\n")
                sys.stdout.buffer.flush()
            except OSError:  # The server has died.
                os._exit(1)

    def poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.send()


def _pull(name: str, reporter: _Reporter) -> Pulled | Failure:
    from huggingface_hub import constants

    from stoker.models.hub.file_download import DiskFullError, download_watcher
    from stoker.models.hub.model_download import UnknownModelError, UnreachableError
    from stoker.models.hub.pull import pull_model, update_model

    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    logging.getLogger("huggingface_hub").handlers.clear()  # Its lines would not be in the server's format.
    download_watcher.set(reporter.watch)
    try:
        if outcome := update_model(name):
            reporter.send(Note(outcome))
        model = pull_model(name, lambda text: reporter.send(Note(text)), takes_paths=False)
    except ModelError as error:
        codes = {
            UnknownModelError: "model_not_found",
            UnreachableError: "download_failed",
            DiskFullError: "insufficient_storage",
        }
        return Failure(str(error), codes.get(type(error), "invalid_value"))
    return Pulled(str(model.path), str(model.adapter) if model.adapter else None)


def main() -> None:
    start_logging(logging.WARNING)
    exit_if_a_thread_fails()
    reporter = _Reporter()
    threading.Thread(target=reporter.poll, daemon=True).start()
    try:
        reporter.send(_pull(sys.argv[1], reporter))
    except Exception as error:
        exit_after_failure(error)
    os._exit(0)  # The other thread must not write while the interpreter ends.


if __name__ == "__main__":
    main()
