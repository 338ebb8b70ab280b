"""Tells an engine that hangs from one that is in a long step."""

import psutil

CHECK_SECONDS = 1
_MAX_IDLE_CHECKS = 5  # This limit is for a silent engine that uses no CPU time.
_MAX_SILENT_CHECKS = 300  # This one is for any silent engine. A large model on a small machine has steps of a minute.
_IDLE_CPU_SECONDS = 0.015


class Watchdog:
    """It counts checks rather than time, so that waking from a suspend does not look like a hang."""

    def __init__(self) -> None:
        self.silent_checks = 0  # The receiving thread resets this at each message.
        self._idle_checks = 0
        self._cpu_seconds = 0.0

    def finds_hang(self, pid: int | None) -> bool:
        """`pid` is None for an external engine, whose CPU time cannot be read."""
        idle = pid is not None and self._used_no_cpu(pid) and self.silent_checks
        self._idle_checks = self._idle_checks + 1 if idle else 0
        self.silent_checks += 1
        return self._idle_checks >= _MAX_IDLE_CHECKS or self.silent_checks >= _MAX_SILENT_CHECKS

    def _used_no_cpu(self, pid: int) -> bool:
        before = self._cpu_seconds
        try:
            self._cpu_seconds = sum(psutil.Process(pid).cpu_times()[:2])
        except psutil.Error:
            return False
        return self._cpu_seconds - before < _IDLE_CPU_SECONDS
