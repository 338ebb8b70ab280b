"""Bounds the heavy work that all requests do at once, without making small work wait for large work."""

import math
import threading
from contextlib import AbstractContextManager, nullcontext

_CLASSES = 12


class SizeClassSemaphore:
    """Work of up to `small` never waits. Larger work waits only for work in its own size class.

    Each class holds sizes four times those of the one before, and runs `slots` jobs at a time. The running jobs' total
    size is therefore at most 4/3 of the largest class's. A holder must not wait for the network, or hold two slots.
    """

    def __init__(self, small: int, slots: int = 1) -> None:
        self._small = small
        self._classes = [threading.BoundedSemaphore(slots) for _ in range(_CLASSES)]

    def slot(self, size: int) -> AbstractContextManager[object]:
        if size <= self._small:
            return nullcontext()
        return self._classes[min(math.ceil(math.log(size / self._small, 4)), _CLASSES) - 1]
