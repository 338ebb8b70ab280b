"""Splits the tokens of one window at their timestamps."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from stoker.models.speech import TIMESTAMP_SAMPLES, Speech


class TimedTokens(NamedTuple):
    """Text tokens, with their times in samples from the start of the window."""

    start: int
    end: int
    token_ids: list[int]
    closed: bool  # A timestamp follows the text. Without one, `end` is the end of the window.


def split_at_timestamps(tokens: Sequence[int], speech: Speech, length: int) -> list[TimedTokens]:
    """The times never go backwards or beyond `length`, whatever the tokens say. Other special tokens are dropped."""
    parts: list[TimedTokens] = []
    now = 0
    kept: Iterable[int] = (token for token in tokens if token < speech.end or token in speech.timestamps)
    for is_text, run in groupby(kept, lambda token: token < speech.end):
        if is_text:
            parts.append(TimedTokens(now, length, list(run), closed=False))
            continue
        for token in run:
            now = min(max(now, (token - speech.first_timestamp) * TIMESTAMP_SAMPLES), length)
            if parts and not parts[-1].closed:
                parts[-1] = parts[-1]._replace(end=now, closed=True)
    return parts
