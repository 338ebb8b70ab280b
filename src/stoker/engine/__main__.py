"""The engine process. `stoker.options.EngineLaunch` builds its command line."""

import logging
import os
import signal
import sys
import threading
import time

import msgspec

from stoker.engine.serving.loop import serve
from stoker.errors import StokerError
from stoker.logs import start_logging
from stoker.options import EngineLaunch

_EXIT_SECONDS = 2


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it can come twice: from the parent, and from its absence
    sys.exit(0)


def _exit_with_parent() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _exit_soon_after_signal(wakeups: int) -> None:
    """The handler runs only once the main thread is back in Python, and a finalizer can swallow its exit."""
    os.read(wakeups, 1)
    time.sleep(_EXIT_SECONDS)  # lets the disk cache finish its writes
    os._exit(0)


def main() -> None:
    launch = msgspec.json.decode(sys.argv[1], type=EngineLaunch)
    start_logging(launch.log_level)
    wakeups, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=_exit_soon_after_signal, args=(wakeups,), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _leave)
    if launch.supervised:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        serve(launch)
    except StokerError as error:
        if launch.supervised:
            print(error, flush=True)
        sys.exit(1 if launch.supervised else f"stoker: {error}")
    except Exception:
        logging.getLogger("stoker.engine").exception("The engine failed")
        os._exit(1)  # a thread that compiles or writes must not hold up the restart


if __name__ == "__main__":
    main()
