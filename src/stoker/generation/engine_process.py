"""One life of the engine as a child process, with its sockets."""

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from stoker.errors import ModelError
from stoker.models.locate import Located
from stoker.options import EngineLaunch, EngineOptions
from stoker.wire.control import ControlReply
from stoker.wire.frontend_link import FrontendLink
from stoker.wire.messages import OutputBatch, Registration

log = logging.getLogger(__name__)

EXIT_SECONDS = 5
_LONGEST_TEMP_PATH = 70  # a Unix socket's whole path must fit in about 100 bytes


class EngineProcess:
    """Making one starts the engine and returns at once; `connect` waits until it has loaded."""

    def __init__(self, model: Located, options: EngineOptions) -> None:
        self._model = model
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_PATH
        self._folder = Path(tempfile.mkdtemp(prefix="stoker-", dir="/tmp" if too_long else None))
        self.link = FrontendLink(self._folder)
        launch = EngineLaunch(
            path=str(model.path),
            name=model.name,
            connect=self.link.address,
            options=options,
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

    def connect(self) -> Registration:
        return self.link.accept(self._check_loading)

    def messages(self) -> Iterator[OutputBatch | ControlReply]:
        """Until the engine dies. Its standard output ends then, whatever the cause."""
        while (message := self.link.receive(self._stdout.fileno())) is not None:
            yield message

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

    def release(self) -> None:
        """No thread may be using the link."""
        self.link.close()
        self._stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _check_loading(self) -> None:
        if self._process.poll() is not None:
            reason = self._stdout.read().decode(errors="replace").strip()
            raise ModelError(reason or f"{self._model.path}: the engine {self.reap()} while loading it")


def engine_environment() -> dict[str, str]:
    """The kernels have their own threads; numpy's would only compete with them."""
    return {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
