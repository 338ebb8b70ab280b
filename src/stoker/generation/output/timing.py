"""Times the phases of a request from its engine's outputs."""

import time

from msgspec.structs import replace

from stoker.generation.frames import Timing
from stoker.protocol.output import EngineOutput


class Timer:
    """Only this process's clock is used, because an engine on another host may have another time."""

    def __init__(self, choices: int) -> None:
        self.timing = Timing(submitted=time.time())
        self._unfinished = choices
        self._prefill_ends: dict[str, float] = {}

    def observe(self, output: EngineOutput) -> None:
        if output.rid not in self._prefill_ends and (output.token_ids or output.finish_reason):
            self._prefill_ends[output.rid] = now = time.time()
            if output.token_ids and self.timing.first_token is None:
                self.timing = replace(self.timing, first_token=now)
        if not output.finish_reason:
            return
        if output.prefill_seconds is not None:
            scheduled = max(self.timing.submitted, self._prefill_ends[output.rid] - output.prefill_seconds)
            earliest = min(scheduled, self.timing.scheduled or scheduled, self.timing.first_token or scheduled)
            self.timing = replace(self.timing, scheduled=earliest)
        self._unfinished -= 1
        if not self._unfinished:
            self.timing = replace(self.timing, finished=time.time())
