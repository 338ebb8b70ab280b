"""Runs the engine on every runtime. Rounding may change a sampled token, so replies are checked by rescoring them."""

import itertools
import random

import numpy as np
import pytest

from stoker.engine.engine import Engine
from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.speculation.lookup import LookupDrafter
from stoker.engine.speculation.speculator import Speculator
from tests.engine.driving import request, run, run_one, wait_for_writes
from tests.oracle import TINY_TOKENS
from tests.runtimes.contract.test_runtime import free_capacity, logits_alone

PROMPT = TINY_TOKENS[:100]


def ask(rid, tokens, count=6, **sampling):
    return request(rid, tokens, count, **{"temperature": 0, "ignore_eos": True} | sampling)


def evict_all(engine):
    while engine.scheduler.cache.evict():
        pass


@pytest.fixture
def check(model, roomy):
    def assert_true_scores(one, outcome):
        assert len(outcome.tokens) == one.max_tokens
        logits = logits_alone(roomy, one.prompt_ids + outcome.tokens)[len(one.prompt_ids) - 1 : -1].astype(np.float64)
        expected = logits[np.arange(len(logits)), outcome.tokens] - np.log(np.exp(logits).sum(axis=1))
        np.testing.assert_allclose([s[0] for s in outcome.scores], expected, atol=2 * model.subject.drift + 1e-4)

    return assert_true_scores


def test_a_prefix_is_computed_once(tight, check):
    engine = Engine(tight, frozenset())
    run_one(engine, ask("first", PROMPT))
    outcome = run_one(engine, again := ask("again", [*PROMPT[:98], 5, 6, 7]))
    assert outcome.cached == 96
    check(again, outcome)


def test_a_prefix_is_restored_from_the_disk_cache(model, tight, check, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path))
    for runtime, cached in [(tight, 0), (model.load(context=128), 96)]:
        engine = Engine(runtime, frozenset(), disk=(disk := DiskCache(runtime.capabilities.fingerprint, 1 << 30)))
        outcome = run_one(engine, one := ask("one", PROMPT))
        wait_for_writes(disk)
        assert outcome.cached == engine.scheduler.hits["disk"] == cached
        check(one, outcome)


def test_drafts_are_accepted_and_rejected(tight, check):
    speculator = Speculator(LookupDrafter(), always_draft=True)
    speculator._clock = itertools.count().__next__  # drafts cost nothing
    engine = Engine(tight, frozenset(), speculator)
    one = ask("one", [5, 6, 6, 5, 5, 5, 6] * 4, 50, temperature=1.0, logit_bias={5: 30.0, 6: 30.0})
    check(one, run_one(engine, one))
    assert 0 < engine.state().accepted_tokens < engine.state().drafted_tokens


def test_cancelled_requests_release_their_memory(tight):
    initially, engine = free_capacity(tight), Engine(tight, frozenset(), step_tokens=24)
    requests = [ask(f"r{index}", [index + 3, *PROMPT[:50]], 60) for index in range(3)]
    outcomes = run(engine, requests, aborts=[(1, "r1"), (9, "r0"), (10, "r2")])
    assert [outcome.finish["type"] for outcome in outcomes.values()] == ["abort"] * 3
    assert engine.state().kv_active_pages == 0
    evict_all(engine)
    assert free_capacity(tight) == initially


def test_more_requests_than_fit_in_memory_are_all_served(tight, check):
    initially, engine, rng = free_capacity(tight), Engine(tight, frozenset(), step_tokens=48), random.Random(1)
    prompts = [PROMPT[: rng.choice([0, 32, 70])] + rng.choices(range(3, 200), k=28) for _ in range(12)]
    requests = [ask(f"r{index}", prompt, 12) for index, prompt in enumerate(prompts)]
    outcomes = run(engine, requests, [rng.randrange(10) for _ in requests])
    for one in requests:
        check(one, outcomes[one.rid])
    evict_all(engine)
    assert free_capacity(tight) == initially
