"""The hash of what decides a runtime's bits. It keys the disk cache, and is an exact runtime's `system_fingerprint`."""

import json
from collections.abc import Iterable
from pathlib import Path

import xxhash

from stoker.models.hub.digest import weights_digest

# Raise this whenever a model that already ran gives other logits, KV or sampled tokens for the same input: after a
# change to a rounding or an order of sums in docs/numerics.md, a quantizer, a `--weights` recipe, a family's graph, the
# sampler or the preprocessing of images. That empties every disk cache and voids every recorded fingerprint, so leave
# it alone for a change that keeps the bits. If only the layout of exported KV changes, raise the version in
# `block_files.py` instead.
ARITHMETIC_VERSION = 1


def fingerprint(runtime: str, *settings: object, files: Iterable[Path]) -> str:
    """Hashes the settings, which must be JSON values, and the files' contents.

    No setting may depend on a path or on Stoker's release. A runtime that wraps a library passes its version.
    """
    facts = [ARITHMETIC_VERSION, runtime, weights_digest(files), *settings]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())
