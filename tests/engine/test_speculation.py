import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.engine.engine import Engine
from stoker.engine.speculation.draft_model import ModelDrafter
from stoker.engine.speculation.lookup import LookupDrafter, NgramIndex, context_hashes
from stoker.engine.speculation.speculator import Speculator
from stoker.protocol.engine import Forget
from tests.engine.driving import examples, request, run, run_one, workloads
from tests.engine.fake_runtime import VOCAB, FakeRuntime, either_kind

END = frozenset({0})


class Forgetful(FakeRuntime):
    """Its logits depend mostly on the last token, so it repeats itself and can be guessed."""

    def logits(self, tokens):
        return super().logits(tokens[-1:]) * 2 + super().logits(tokens) / 4


class Scripted(FakeRuntime):
    """Says the script whatever came before. Its clock runs by a cost per step and per token."""

    def __init__(self, script, token_cost=0.03):
        super().__init__(can_truncate=True, context=len(script))
        self.script, self.token_cost, self.seconds = script, token_cost, 0.0

    def logits(self, tokens):
        return np.eye(VOCAB)[self.script[len(tokens)]] * 100

    def step(self, spans):
        self.seconds += 1 + self.token_cost * sum(len(span.tokens) for span in spans)
        return super().step(spans)


def scripted_engine(script, *, always_draft=False, **costs):
    runtime = Scripted(script, **costs)
    return Engine(
        runtime, END, Speculator(LookupDrafter(), always_draft=always_draft, clock=lambda: runtime.seconds)
    ), runtime


def text(seed, length):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


@either_kind
@examples(80)
@given(
    workload=workloads(vocab=VOCAB, longest_prompt=30, longest_reply=40),
    drafter=st.sampled_from(["lookup", "model", "short of memory"]),
    blocks=st.sampled_from([18, 1000]),
    step_tokens=st.integers(1, 50),
    aborts=st.lists(st.tuples(st.integers(0, 20), st.just("r0")), max_size=1),
)
def test_drafts_change_no_bit_and_leak_nothing(can_truncate, workload, drafter, blocks, step_tokens, aborts):
    requests, arrivals = workload
    runtime = Forgetful(can_truncate=can_truncate, blocks=blocks)
    smaller = Forgetful(
        can_truncate=can_truncate, **({"blocks": 9, "context": 32} if drafter == "short of memory" else {})
    )
    chosen = LookupDrafter() if drafter == "lookup" else ModelDrafter(smaller, VOCAB)
    speculator = Speculator(chosen, always_draft=True, clock=itertools.count().__next__)
    engine = Engine(runtime, END, speculator, step_tokens=step_tokens)
    outcomes = run(engine, requests, arrivals, aborts)
    later = run(engine, requests)
    for one in requests:
        alone = run_one(Engine(Forgetful(can_truncate=True), END), one)
        assert later[one.rid] == alone
        assert outcomes[one.rid] == alone or (aborts and one.rid == "r0")
        if counts := later[one.rid].speculation:
            by_depth = counts["accepted_by_depth"]
            assert counts["accepted"] == sum(depth * rounds for depth, rounds in enumerate(by_depth, 1))
            assert sum(by_depth) <= counts["rounds"] <= counts["drafted"] >= counts["accepted"]

    assert all(sum(step) <= step_tokens for step in runtime.steps)
    for cache in [engine.scheduler.cache, *([] if drafter == "lookup" else [chosen._cache])]:
        while cache.evict():
            pass
    assert not runtime.states
    assert not smaller.states


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_identical_draft_model_is_always_right_because_it_shares_the_random_numbers(temperature):
    drafter = ModelDrafter(FakeRuntime(can_truncate=True), VOCAB)
    engine = Engine(FakeRuntime(can_truncate=True), END, Speculator(drafter, always_draft=True))
    counts = run_one(engine, request("a", [1, 2], 50, temperature=temperature, ignore_eos=True)).speculation
    assert counts["accepted"] == counts["drafted"] >= 24


def test_a_copy_takes_few_steps_and_is_picked_up_again_after_each_edit():
    source = text(0, 300)
    edited = [*source[:100], 1, 1, 1, *source[102:200], *source[204:]]
    engine, runtime = scripted_engine(source + edited)
    outcome = run_one(engine, request("a", source, None))
    assert outcome.tokens == edited
    assert len(runtime.steps) < 40


def test_an_earlier_reply_is_a_source():
    script = text(1, 200)
    engine, _ = scripted_engine(script)
    first, second = (run_one(engine, request(rid, script[:20], None)) for rid in "ab")
    assert (first.speculation or {"accepted": 0})["accepted"] < 20
    assert second.speculation["accepted"] > 150


@pytest.mark.parametrize("ending", [{"stop_token_ids": [1]}, {"max_tokens": 41}])
def test_a_reply_ends_in_the_middle_of_a_draft(ending):
    source = [*text(2, 40), 1, *text(3, 40)]
    engine, _ = scripted_engine(source * 2)
    outcome = run_one(engine, request("a", source, **{"max_tokens": None} | ending))
    assert (outcome.tokens, outcome.completion_tokens) == (source[:41], 41)
    assert outcome.speculation["accepted"] > 25


@pytest.mark.parametrize("token_cost", [0.02, 0.2, 20])
def test_text_that_cannot_be_guessed_loses_almost_nothing(token_cost):
    script = text(4, 600)
    engine, runtime = scripted_engine(script, token_cost=token_cost)
    run_one(engine, request("a", script[:1], None))
    assert runtime.seconds < 1.03 * 599 * (1 + token_cost)


def test_drafts_shrink_as_verifying_gets_dearer():
    source = text(5, 400)
    copy = [1 if index % 25 == 0 else token for index, token in enumerate(source)]

    def drafted(token_cost):
        engine, _ = scripted_engine(source + copy, token_cost=token_cost)
        return run_one(engine, request("a", source, None)).speculation["drafted"]

    assert drafted(0.005) > drafted(0.1) > drafted(2)


def test_a_reply_without_drafts_has_no_counts():
    engine, _ = scripted_engine(list(range(1, VOCAB)), always_draft=True)
    assert run_one(engine, request("a", [1], None)).speculation is None


def test_indexing_at_once_and_token_by_token_agree():
    tokens, whole, single = random.Random(6).choices(range(50_000), k=100), NgramIndex(2**16), NgramIndex(2**16)
    whole.extend(tokens)
    for token in tokens:
        single.append(token, context_hashes(single.tokens))
    for end in range(8, 100):
        assert (
            whole.candidates(context_hashes(tokens[:end]))
            == single.candidates(context_hashes(tokens[:end]))
            == [end] * 4
        )


def test_replies_are_drafted_from_only_under_their_own_salt_and_until_forgotten():
    script = text(0, 60)

    def steps(engine, runtime, salt):
        runtime.steps.clear()
        run_one(engine, request("a", script[:1], 50, cache_salt=salt))
        return len(runtime.steps)

    rig = scripted_engine(script)
    first, other_tenant, again = (steps(*rig, salt) for salt in "aba")
    rig[0].forget(Forget(script, cache_salt="a"))
    assert min(first, other_tenant, steps(*rig, "a")) > 2 * again
