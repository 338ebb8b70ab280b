"""The threads that accept engines, receive from them and wait for their processes."""

import threading
from collections.abc import Callable
from typing import NoReturn, ParamSpec

P = ParamSpec("P")

THREAD_PREFIX = "stoker-engines"


class ThreadGroup:
    """Threads that report to the supervisor's sending thread, and are replaced together.

    An exception in any of them is raised again on the sending thread, which is the one place that recovers.
    """

    def __init__(self, on_sending_thread: Callable[[Callable[[], None]], None]) -> None:
        self._on_sending_thread = on_sending_thread
        self._closed = False

    def start(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.post(_raise, error)

        thread = threading.Thread(target=run, name=f"{THREAD_PREFIX}-{name}", daemon=True)
        thread.start()
        return thread

    def post(self, function: Callable[P, None], *arguments: P.args, **keywords: P.kwargs) -> None:
        """Has the sending thread call the function, unless the group is closed by then."""
        self._on_sending_thread(lambda: None if self._closed else function(*arguments, **keywords))

    def close(self) -> None:
        self._closed = True


def _raise(error: BaseException) -> NoReturn:
    raise error
