"""Sums an engine's progress reports over the prompts of one request."""

import time
from collections.abc import Iterable, Mapping

from stoker.generation.frames import PromptProgress
from stoker.protocol.output import EngineOutput


class ProgressCounter:
    """A prompt counts as far as its furthest choice has ever come, so a restarted engine cannot lower the sum."""

    def __init__(self, rids: Iterable[str], prompt_lengths: Mapping[str, int]) -> None:
        """`rids` lists the choices prompt by prompt. `prompt_lengths` is keyed by each prompt's first choice."""
        self._started = time.monotonic()
        self._lengths = prompt_lengths
        self._total = sum(prompt_lengths.values())
        self._first_choices: dict[str, str] = {}
        first = ""
        for rid in rids:
            self._first_choices[rid] = first = rid if rid in prompt_lengths else first
        self._by_prompt = dict.fromkeys(prompt_lengths, 0)
        self._processed = self._taken = 0

    @property
    def advanced(self) -> bool:
        return self._processed > self._taken

    def observe(self, output: EngineOutput) -> None:
        if output.processed_tokens:
            first = self._first_choices[output.rid]
            # After a crash, an engine's count also includes the reply so far.
            gain = max(0, min(output.processed_tokens, self._lengths[first]) - self._by_prompt[first])
            self._by_prompt[first] += gain
            self._processed += gain

    def take(self, cached_tokens: int) -> PromptProgress | None:
        """Returns the progress if it has advanced since the last call."""
        if not self.advanced:
            return None
        self._taken = self._processed
        time_ms = round(1000 * (time.monotonic() - self._started))
        return PromptProgress(total=self._total, cache=cached_tokens, processed=self._processed, time_ms=time_ms)
