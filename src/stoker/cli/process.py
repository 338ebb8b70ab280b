"""Setting up the process of a verb that starts engines."""

import signal
import sys

from stoker.logs import start_logging


def prepare_process(log_level: int, status_on_terminate: int = 128 + signal.SIGTERM) -> None:
    start_logging(log_level)
    # Unwinding ends the engines and removes their sockets.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(status_on_terminate))
