"""One life of an engine as a child process."""

import logging
import os
import subprocess
from typing import IO, cast

from stoker.models.locate import Located
from stoker.options import EngineLaunch, EngineOptions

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
