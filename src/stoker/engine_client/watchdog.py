"""Tells an engine that hangs from one that computes, or waits for a disk or a lock."""

import psutil

CHECK_SECONDS = 1
_MAX_STOPPED_CHECKS = 5  # This limit is for a process that a signal has stopped.
_MAX_IDLE_CHECKS = 60  # This one is for a process that sleeps. Only time tells a deadlock from a wait for a lock.
_MAX_SILENT_CHECKS = 300  # This one is for any engine. A large model on a small machine has steps of a minute.
_IDLE_CPU_SECONDS = 0.015


class Watchdog:
    """It counts checks rather than time, so that waking from a suspend does not look like a hang."""

    def __init__(self, max_silent_checks: int = _MAX_SILENT_CHECKS) -> None:
        self.silent_checks = 0  # The receiving thread resets this at each message.
        self._max_silent_checks = max_silent_checks
        self._stopped_checks = self._idle_checks = 0
        self._cpu_seconds = 0.0  # as of the last check that found the process busy

    def finds_hang(self, pid: int | None) -> bool:
        """`pid` is None for an external engine, whose process cannot be seen."""
        status, cpu_seconds = _observe(pid)
        busy = status in (None, psutil.STATUS_DISK_SLEEP) or cpu_seconds - self._cpu_seconds >= _IDLE_CPU_SECONDS
        if busy or not self.silent_checks:
            self._idle_checks, self._cpu_seconds = 0, cpu_seconds
        else:
            self._idle_checks += 1
        self._stopped_checks = self._stopped_checks + 1 if status == psutil.STATUS_STOPPED and self.silent_checks else 0
        self.silent_checks += 1
        return (
            self._stopped_checks >= _MAX_STOPPED_CHECKS
            or self._idle_checks >= _MAX_IDLE_CHECKS
            or self.silent_checks >= self._max_silent_checks
        )


def is_stopped(pid: int) -> bool:
    return _observe(pid)[0] == psutil.STATUS_STOPPED


def _observe(pid: int | None) -> tuple[str | None, float]:
    """Returns the process's status and CPU time. The status is None if it cannot be read."""
    if pid is None:
        return None, 0
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            return process.status(), sum(process.cpu_times()[:2])
    except (psutil.Error, OSError):  # Reading it takes a file descriptor.
        return None, 0
