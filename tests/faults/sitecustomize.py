"""On PYTHONPATH, this makes an engine fail inside its forward step."""

import os
import signal
import sys
from pathlib import Path

POISON = 4242

if "stoker.engine" in sys.orig_argv:
    from stoker.runtimes.native.runtime import NativeRuntime

    folder = Path(os.environ["FAULTS"])  # The names of its files select the faults.
    healthy = NativeRuntime.step
    steps = 0
    if (folder / "no start").exists():
        os._exit(3)

    def step(self, spans):
        global steps
        steps += 1
        if any(POISON in span.tokens for span in spans):
            os.abort()
        if steps == 3 and (folder / "third step").exists():
            raise RuntimeError("an injected fault")
        if steps % 25 == 0 and (folder / "signal").exists():
            signal.raise_signal(int((folder / "signal").read_text()))
        return healthy(self, spans)

    NativeRuntime.step = step
