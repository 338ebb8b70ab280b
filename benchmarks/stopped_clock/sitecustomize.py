"""On PYTHONPATH, this makes `time.perf_counter` leave out the time for which `benchmarks.turns` stopped the process.

The peers time themselves with it. Stoker sizes its steps by it, and would otherwise shrink them after each stop.
"""

import mmap
import os
import time
from pathlib import Path

with Path(os.environ["STOPPED_SECONDS_FILE"]).open("rb") as file:
    _stopped_seconds = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")
_wall = time.perf_counter
time.perf_counter = lambda: _wall() - _stopped_seconds[0]
