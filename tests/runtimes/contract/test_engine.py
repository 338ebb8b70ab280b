"""The real engine over every runtime. Rounding may tip a choice, so replies are checked by scoring them afresh."""

import itertools
import random

import numpy as np
import pytest

from stoker.engine.engine import Engine
from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.speculation.lookup import LookupDrafter
from stoker.engine.speculation.speculator import Speculator
from tests.engine.driving import request, run, run_one
from tests.oracle import TINY_TOKENS
from tests.runtimes.contract.test_runtime import room, solo

PROMPT = TINY_TOKENS[:100]


def ask(rid, tokens, count=6, **sampling):
    return request(rid, tokens, count, **{"temperature": 0, "ignore_eos": True} | sampling)


def empty(engine):
    while engine.scheduler.cache.evict():
        pass


@pytest.fixture
def check(model, roomy):
    def assert_true_scores(one, outcome):
        assert len(outcome.tokens) == one.sampling_params.max_new_tokens
        logits = solo(roomy, one.input_ids + outcome.tokens)[len(one.input_ids) - 1 : -1].astype(np.float64)
        expected = logits[np.arange(len(logits)), outcome.tokens] - np.log(np.exp(logits).sum(axis=1))
        np.testing.assert_allclose([s[0] for s in outcome.scores], expected, atol=2 * model.subject.drift + 1e-4)

    return assert_true_scores


def test_a_prefix_is_computed_once(tight, check):
    engine = Engine(tight, frozenset())
    run_one(engine, ask("first", PROMPT))
    outcome = run_one(engine, again := ask("again", [*PROMPT[:98], 5, 6, 7]))
    assert outcome.cached == 96
    check(again, outcome)


def test_a_prefix_comes_back_from_the_disk(model, tight, check, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path))
    for runtime, cached in [(tight, 0), (model.load(context=128), 96)]:
        engine = Engine(runtime, frozenset(), disk=(disk := DiskCache(runtime.capabilities.fingerprint, 1 << 30)))
        outcome = run_one(engine, one := ask("one", PROMPT))
        disk.flush()
        assert outcome.cached == engine.scheduler.hits["disk"] == cached
        check(one, outcome)


def test_drafts_are_accepted_and_rejected(tight, check):
    speculator = Speculator(LookupDrafter(), insist=True)
    speculator._clock = itertools.count().__next__  # drafts cost nothing
    engine = Engine(tight, frozenset(), speculator)
    one = ask("one", [5, 6, 6, 5, 5, 5, 6] * 4, 50, temperature=1.0, logit_bias={"5": 30.0, "6": 30.0})
    check(one, run_one(engine, one))
    assert 0 < engine.state().accepted_tokens < engine.state().drafted_tokens


def test_cancelled_requests_give_their_memory_back(tight):
    at_first, engine = room(tight), Engine(tight, frozenset(), step_tokens=24)
    requests = [ask(f"r{index}", [index + 3, *PROMPT[:50]], 60) for index in range(3)]
    outcomes = run(engine, requests, aborts=[(1, "r1"), (9, "r0"), (10, "r2")])
    assert [outcome.finish["type"] for outcome in outcomes.values()] == ["abort"] * 3
    assert engine.state().kv_active_pages == 0
    empty(engine)
    assert room(tight) == at_first


def test_a_crowd_beyond_the_memory_is_served(tight, check):
    at_first, engine, chance = room(tight), Engine(tight, frozenset(), step_tokens=48), random.Random(1)
    prompts = [PROMPT[: chance.choice([0, 32, 70])] + chance.choices(range(3, 200), k=28) for _ in range(12)]
    requests = [ask(f"r{index}", prompt, 12) for index, prompt in enumerate(prompts)]
    outcomes = run(engine, requests, [chance.randrange(10) for _ in requests])
    for one in requests:
        check(one, outcomes[one.rid])
    empty(engine)
    assert room(tight) == at_first
