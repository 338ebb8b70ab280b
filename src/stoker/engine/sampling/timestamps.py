"""Whisper's rules for the tokens that may follow a speech model's output.

Text stands between two timestamps, and time never goes backwards. The sampler applies one more rule, which needs the
logits: see `Draw.first_timestamp`.
"""

from functools import lru_cache

import numpy as np

from stoker.models.speech import Speech
from stoker.runtimes.sampling import Bitmask


def allowed_tokens(speech: Speech, vocab_size: int, last_prompt_token: int, output: list[int]) -> Bitmask:
    timestamps = speech.timestamps
    text_or_end, end = range(speech.end + 1), range(speech.end, speech.end + 1)
    if last_prompt_token == speech.no_timestamps:
        return _bitmask(vocab_size, text_or_end if output else range(speech.end))
    if not output:
        return _bitmask(vocab_size, timestamps[: speech.max_initial_timestamp + 1])
    latest = next((token for token in reversed(output) if token in timestamps), timestamps.start)
    if output[-1] not in timestamps:
        return _bitmask(vocab_size, text_or_end, range(latest + 1, timestamps.stop))
    closes_segment = len(output) > 1 and output[-2] not in timestamps
    if closes_segment:
        return _bitmask(vocab_size, end, range(latest, timestamps.stop))
    return _bitmask(vocab_size, text_or_end)


@lru_cache(maxsize=128)
def _bitmask(vocab_size: int, *parts: range) -> Bitmask:
    allowed = np.zeros(vocab_size, bool)
    for part in parts:
        allowed[part.start : part.stop] = True
    return np.packbits(allowed, bitorder="little")
