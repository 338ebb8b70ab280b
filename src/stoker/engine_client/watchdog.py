"""Telling an engine that hangs from one that is in a long step."""

import psutil

CHECK_SECONDS = 1
_STILL_CHECKS = 5  # silent, and using no processor time
_BUSY_CHECKS = 300  # silent, whatever it uses. A large model on a small machine has steps of a minute.
_IDLE_CPU_SECONDS = 0.015


class Watchdog:
    """It counts checks rather than time, so that waking from a suspend is no hang."""

    def __init__(self) -> None:
        self.silent_checks = 0  # set to 0 by whoever hears from the engine
        self._still_checks = 0
        self._cpu_seconds = 0.0

    def finds_hang(self, pid: int | None) -> bool:
        """Only a child's process is known."""
        still = pid is not None and self._stood_still(pid) and self.silent_checks
        self._still_checks = self._still_checks + 1 if still else 0
        self.silent_checks += 1
        return self._still_checks >= _STILL_CHECKS or self.silent_checks >= _BUSY_CHECKS

    def _stood_still(self, pid: int) -> bool:
        try:
            before, self._cpu_seconds = self._cpu_seconds, sum(psutil.Process(pid).cpu_times()[:2])
        except psutil.Error:
            return False
        return self._cpu_seconds - before < _IDLE_CPU_SECONDS
