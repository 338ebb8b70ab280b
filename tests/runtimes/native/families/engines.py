"""Engines over the families whose states cannot be truncated."""

import functools

from stoker.engine.engine import Engine
from stoker.engine.speculation.loading import load_with_speculator
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from tests.engine.driving import with_free_drafts
from tests.runtimes.forward import load
from tests.runtimes.native.families.mtp_head import write_predictable
from tests.runtimes.native.families.tiny import write_family

HYBRIDS = ["mistral_window", "gemma4", "qwen3_5_moe"]  # windows; windows and KV blocks; recurrent, with MTP


def write_hybrid(family, folder):
    return write_predictable(folder, family) if family.startswith("qwen3_5") else write_family(family, folder)


@functools.cache
def _probe(path, **options):
    return load(path, kv_memory=1 << 24, **options)


def hybrid_engine(path, *, slots=40, tokens=4096, step_tokens=256, max_running=32, disk=None, **options):
    """Returns an engine with memory for `slots` and `tokens`. Its speculator's fake clock makes drafts free."""
    checkpoint, options = open_checkpoint(path), {"threads": 1, "speculate": "off"} | options
    probe = _probe(path, **options)
    memory = probe.cost(tokens) + (slots - 1) * probe.cost(0)
    runtime, speculator = load_with_speculator(checkpoint, EngineOptions(kv_memory=memory, **options))
    if speculator:
        with_free_drafts(speculator)
    disk = disk and disk(runtime.capabilities.fingerprint)
    return Engine(runtime, frozenset({2}), speculator, step_tokens=step_tokens, max_running=max_running, disk=disk)
