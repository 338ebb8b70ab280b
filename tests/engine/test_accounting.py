"""After any sequence of operations, every KV block is either free or held, and replies are batch-invariant."""

import uuid
from collections import Counter, defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from stoker._kernels import BLOCK_TOKENS
from stoker.engine.engine import Engine
from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.speculation.lookup import LookupDrafter
from stoker.engine.speculation.mtp import MTPDrafter
from stoker.engine.speculation.speculator import Speculator
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.protocol.engine import Forget
from stoker.protocol.request import PRIORITIES
from stoker.runtimes.loading import load_runtime
from tests.checkpoints import write_tiny
from tests.engine.driving import Outcome, request, run_one, wait_for_writes, with_free_drafts
from tests.engine.fake_runtime import BLOCK, FakeRuntime, prompt
from tests.runtimes.native.families.engines import hybrid_engine, write_hybrid

# Each recipe is the seed and the length in blocks of a shared prefix, and then the same for a suffix.
RECIPES = st.tuples(st.integers(0, 1), st.floats(0, 3), st.integers(2, 4), st.floats(0.3, 2))


class Accounting(RuleBasedStateMachine):
    def __init__(self, new_runtime, block):
        super().__init__()
        self.block = block
        self.runtime = new_runtime()
        self.solo = Engine(new_runtime(), frozenset())
        self.disk = DiskCache(uuid.uuid4().hex, 1 << 30)
        drafter = MTPDrafter(self.runtime) if self.runtime.capabilities.has_mtp else LookupDrafter()
        speculator = with_free_drafts(Speculator(drafter, always_draft=True))
        self.engine = Engine(
            self.runtime, frozenset(), speculator, max_running=3, step_tokens=2 * block, disk=self.disk
        )
        self.requests = {}
        self.outcomes = defaultdict(Outcome)

    def tokens(self, recipe):
        prefix_seed, prefix, suffix_seed, suffix = recipe
        return prompt(prefix_seed, int(prefix * self.block)) + prompt(suffix_seed, int(suffix * self.block))

    def record(self, outputs):
        for output in outputs:
            self.outcomes[output.rid].add(output)

    @rule(recipe=RECIPES, reply=st.floats(0, 2), priority=st.sampled_from(PRIORITIES), scores=st.booleans())
    def add(self, recipe, reply, priority, scores):
        rid, tokens = f"r{len(self.requests)}", self.tokens(recipe)
        score_from = len(tokens) - 2 if scores else -1
        self.requests[rid] = request(rid, tokens, int(reply * self.block), priority=priority, score_from=score_from)
        self.record(self.engine.add(self.requests[rid]))

    @rule(count=st.sampled_from([1, 2, 5, 20]))
    def step(self, count):
        for _ in range(count):
            self.record(self.engine.step())
            wait_for_writes(self.disk)

    @rule(back=st.integers(1, 4))
    def abort(self, back):
        self.record(self.engine.abort([f"r{len(self.requests) - back}"]))

    @rule(recipe=RECIPES, keep=st.integers(0, 40))
    def forget(self, recipe, keep):
        self.engine.forget(Forget(self.tokens(recipe), keep))

    @rule()
    def evict(self):
        self.engine.scheduler.cache.evict()

    @invariant()
    def every_block_is_free_or_held(self):
        scheduler, runtime = self.engine.scheduler, self.runtime
        states = [holder.state for holder in (*scheduler.running, *scheduler.cache._nodes.values())]
        if isinstance(runtime, FakeRuntime):
            assert (set(states), True) == (runtime.states, runtime.used <= runtime.capabilities.memory)
            return
        held = set()
        for page in (state.last for state in states):
            while page:
                held.add(page)
                page = page.previous
        slots = Counter(state.slot.memory for state in states if state.slot and state.slot.memory)
        assert all(slot.references == holders for slot, holders in slots.items())
        unused = getattr(runtime.pool, "_unused", [])
        assert not any(slot.references for slot in unused)
        taken = [page.index for page in held] + [index for slot in [*slots, *unused] for index in slot.blocks]
        assert runtime.pool.free_blocks == len(runtime.pool._free) + sum(len(slot.blocks) for slot in unused)
        assert sorted(taken + runtime.pool._free) == list(range(runtime.pool.storage.blocks))

    def teardown(self):
        for _ in range(2000):
            self.record(self.engine.step())
        assert self.engine.idle
        for rid, one in self.requests.items():
            alone = run_one(self.solo, one)
            outcome = self.outcomes[rid]
            assert outcome == alone or outcome.finish["type"] == "abort"
        while self.engine.scheduler.cache.evict():
            pass
        assert (self.engine.state().kv_cached_pages, self.engine.state().kv_active_pages) == (0, 0)
        self.every_block_is_free_or_held()


@pytest.mark.parametrize("kind", ["native", "truncatable", "recurrent"])
@pytest.mark.slow
def test_accounting(kind, tmp_path):
    checkpoint = open_checkpoint(write_tiny(tmp_path))
    kv_memory = load_runtime(checkpoint, EngineOptions(threads=1)).cost(8 * BLOCK_TOKENS)

    def new_runtime():
        if kind == "native":
            return load_runtime(checkpoint, EngineOptions(threads=1, kv_memory=kv_memory, context=8 * BLOCK_TOKENS))
        return FakeRuntime(can_truncate=kind == "truncatable", blocks=9, context=8 * BLOCK)

    run_state_machine_as_test(
        lambda: Accounting(new_runtime, BLOCK_TOKENS if kind == "native" else BLOCK),
        settings=settings(max_examples=25, stateful_step_count=40, derandomize=True, deadline=None, database=None),
    )


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_accounting_of_recurrent_state_slots(family, tmp_path):
    path = write_hybrid(family, tmp_path)

    def new_runtime():
        return hybrid_engine(path, slots=3, tokens=8 * BLOCK_TOKENS, speculate="auto").scheduler.runtime

    run_state_machine_as_test(
        lambda: Accounting(new_runtime, BLOCK_TOKENS),
        settings=settings(max_examples=6, stateful_step_count=40, derandomize=True, deadline=None, database=None),
    )
