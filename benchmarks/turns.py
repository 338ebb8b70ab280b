"""Lets engines run one at a time in short turns, so that a change in the machine's speed affects them all alike."""

import os
import struct
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

_SPIN_SECONDS = 0.2  # An engine's threads may spin for this long after its run has ended.


class Clock:
    """Stops and resumes one engine's processes, and counts only the time for which they are not stopped."""

    def __init__(self):
        self._stops = []  # The start and the end of each stop. The end is infinite while the stop lasts.
        self._stopped = []
        self._file = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
        self._publish()
        paths = [str(Path(__file__).with_name("stopped_clock")), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "STOPPED_SECONDS_FILE": self._file.name}

    def at(self, wall):
        """Returns this clock's time at a value of `time.perf_counter`."""
        return wall - sum(min(end, wall) - start for start, end in self._stops if start < wall)

    def now(self):
        return self.at(time.perf_counter())

    def stop(self, processes):
        """Parents come first in `processes`. So no supervisor ever sees its child stopped."""
        self._stopped = processes
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self._stops.append((time.perf_counter(), float("inf")))

    def resume(self):
        if self._stops and self._stops[-1][1] == float("inf"):
            self._stops[-1] = (self._stops[-1][0], time.perf_counter())
            self._publish()
        for process in reversed(self._stopped):
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self._stopped = []

    def _publish(self):
        os.pwrite(self._file.fileno(), struct.pack("d", sum(end - start for start, end in self._stops)), 0)


def take_turns(engines, run, seconds, *, until_all=False):
    """Calls `run(engine)` for each engine, and returns each one's results. An engine has `clock` and `processes`.

    A turn ends after `seconds`, or when the run does. The first engine starts further runs until another one has a
    result other than None. So its runs span the same time as the run of the fastest other engine. With
    `until_all`, it goes on until all have finished.
    """
    first, *others = engines
    results, running, queue = {engine: [] for engine in engines}, {}, deque(engines)
    threads = ThreadPoolExecutor(len(engines))
    try:
        while queue:
            engine = queue.popleft()
            if engine not in running:
                outlasted = not until_all and any(any(results[other]) for other in others)
                if results[engine] and (not queue or outlasted):
                    continue
                running[engine] = threads.submit(run, engine)
            engine.clock.resume()
            if wait([running[engine]], seconds if queue else None).done:
                results[engine].append(running.pop(engine).result())
                time.sleep(_SPIN_SECONDS)
            else:
                engine.clock.stop(engine.processes)
            if engine in running or engine is first:
                queue.append(engine)
    finally:
        for engine in engines:
            engine.clock.resume()
        threads.shutdown(wait=False)  # After an interruption, the runs end when the caller closes the engines.
    return list(results.values())
