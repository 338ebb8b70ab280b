"""On PYTHONPATH, this makes an engine fail as it starts, as it joins or inside its forward step."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

POISON = 4242

if "stoker.engine" in sys.orig_argv:
    from stoker.runtimes.native.runtime import NativeRuntime
    from stoker.wire.engine_link import EngineLink

    folder = Path(os.environ["FAULTS"])  # The names of its files select the faults.
    healthy = NativeRuntime.step
    join = EngineLink.__init__
    steps = 0

    def once(name):
        if found := (folder / name).exists():
            (folder / name).unlink()
        return found

    def hang():
        threading.Event().wait()

    def join_with_faults(self, *arguments):
        if once("hang while joining"):
            hang()
        join(self, *arguments)
        if once("die after joining"):
            self._context.destroy()  # This waits until the registration has been sent.
            os._exit(3)

    if (folder / "no start").exists():
        os._exit(3)
    while (folder / "hang while loading").exists():
        time.sleep(1)

    def step(self, spans):
        global steps
        steps += 1
        if any(POISON in span.tokens for span in spans):
            os.abort()
        if steps == 3 and (folder / "third step").exists():
            raise RuntimeError("an injected fault")
        if steps % 25 == 0 and (folder / "signal").exists():
            signal.raise_signal(int((folder / "signal").read_text()))
        if once("thread dies"):
            threading.Thread(target=lambda: 1 / 0).start()
            hang()
        if once("deadlock"):
            hang()
        return healthy(self, spans)

    NativeRuntime.step = step
    EngineLink.__init__ = join_with_faults
