"""Telling engines that give the same bits, on whichever host they run."""

from importlib.metadata import version
from typing import Any

import xxhash

from stoker.runtimes.base import Runtime, Span


def shared_fingerprint(runtime: Runtime, weights: str, config: dict[str, Any]) -> str:
    """A runtime's own names its files as they lie on this disk, so no two hosts would agree on it.

    What it computes for one block stands for its quantization, layout and instruction set. That needs an exact runtime.
    """
    capabilities = runtime.capabilities
    length = capabilities.block_tokens
    if not capabilities.exact or not capabilities.fingerprint or capabilities.context < length:
        return capabilities.fingerprint
    state = runtime.new_state()
    try:
        if not runtime.reserve(state, length):
            return capabilities.fingerprint
        tokens = [position * 7919 % capabilities.vocab_size for position in range(length)]
        logits = runtime.step([Span(state, tokens, 1)]).tobytes()
        facts = version("stoker"), weights, config, capabilities.vision, len(runtime.export_state(state, 0))
        return xxhash.xxh3_128_hexdigest(repr(facts).encode() + logits)
    finally:
        runtime.free(state)
