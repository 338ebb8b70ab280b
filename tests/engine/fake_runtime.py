"""A runtime without a model, which checks that the scheduler follows the runtime interface."""

import math
import random
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest

from stoker.engine.engine import Engine
from stoker.runtimes.base import Capabilities
from stoker.runtimes.cpu_sampler import CpuSampler

VOCAB = 16
BLOCK = 4


def blocks_for(length):
    return math.ceil(length / BLOCK)


@dataclass(eq=False)
class State:
    tokens: list = field(default_factory=list)
    blocks: list = field(default_factory=list)
    snapshot: object = None  # the state of the layers that cannot be truncated
    committed_len: float = 0  # Without `can_truncate`, this is the shortest length from which it can resume.


class FakeRuntime:
    """Logits are a hash of all the tokens so far. Without `can_truncate`, each state also costs a snapshot."""

    def __init__(self, *, can_truncate, blocks=1000, context=64):
        self._can_truncate = can_truncate
        self.capabilities = Capabilities(
            vocab_size=VOCAB, context=context, memory=blocks, block_tokens=BLOCK, can_truncate=can_truncate
        )
        self.sample = CpuSampler.with_threads(1)
        self.states = set()
        self.steps = []

    @property
    def used(self):
        return len({part for state in self.states for part in (*state.blocks, state.snapshot)} - {None})

    def new_state(self):
        state = State()
        self.states.add(state)
        return state

    def resumable_length(self, state, limit):
        length = min(limit, len(state.tokens))
        return length if self._can_truncate or length >= state.committed_len else 0

    def share(self, state, length, *, snapshot=True):
        assert state in self.states
        assert self.resumable_length(state, length) == length if snapshot else length % BLOCK == 0
        shared = self.new_state()
        shared.tokens = state.tokens[:length]
        shared.blocks = state.blocks[: blocks_for(length)]
        shared.snapshot = state.snapshot if snapshot else None
        shared.committed_len = length if snapshot else math.inf
        return shared

    def truncate(self, state, length):
        assert self.resumable_length(state, length) == length
        state.tokens = state.tokens[:length]
        state.blocks = state.blocks[: blocks_for(length)]
        state.committed_len = min(state.committed_len, length)

    def free(self, state):
        self.states.remove(state)

    def cost(self, tokens):
        return blocks_for(tokens) + (not self._can_truncate)

    def reserve(self, state, length):
        needed = max(0, blocks_for(length) - len(state.blocks))
        copies_snapshot = not self._owns_snapshot(state)
        if self.used + needed + copies_snapshot > self.capabilities.memory:
            return False
        state.blocks = state.blocks + [object() for _ in range(needed)]
        if copies_snapshot:
            state.snapshot = object()
        return True

    def step(self, spans):
        self.steps.append([len(span.tokens) for span in spans])
        rows = []
        for state, tokens, logit_rows, num_draft_tokens, *_ in spans:
            assert self.resumable_length(state, len(state.tokens)) == len(state.tokens)
            assert 0 <= logit_rows <= len(tokens) > 0
            self._grow(state, tokens)
            if num_draft_tokens != len(tokens):
                state.committed_len = len(state.tokens) - num_draft_tokens
            rows += [self.logits(state.tokens[: len(state.tokens) - back]) for back in reversed(range(logit_rows))]
        return np.array(rows, np.float32).reshape(-1, self.capabilities.vocab_size)

    def export_state(self, state, start):
        return bytes([state.committed_len < math.inf, *state.tokens[start:]])

    def import_state(self, state, length, data):
        self._grow(state, list(data[1:]))
        assert len(state.tokens) == length
        state.committed_len = length if data[0] else math.inf

    def _grow(self, state, tokens):
        assert state in self.states
        assert self._owns_snapshot(state)
        state.tokens = state.tokens + tokens
        assert len(state.tokens) <= min(len(state.blocks) * BLOCK, self.capabilities.context)

    def _owns_snapshot(self, state):
        return self._can_truncate or (
            state.snapshot and sum(held.snapshot is state.snapshot for held in self.states) == 1
        )

    def logits(self, tokens):
        return np.random.default_rng(zlib.crc32(bytes(tokens))).standard_normal(VOCAB) * 2


both_cache_kinds = pytest.mark.parametrize("can_truncate", [True, False])


def fake_engine(can_truncate=True, *, blocks=1000, context=64, speculator=None, **options):
    runtime = FakeRuntime(can_truncate=can_truncate, blocks=blocks, context=context)
    return Engine(runtime, frozenset({0}), speculator, **options)


def prompt(seed, length):
    return random.Random(seed).choices(range(1, VOCAB), k=length)
