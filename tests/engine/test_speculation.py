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
from tests.engine.driving import examples, request, run, run_one, with_free_drafts, workloads
from tests.engine.fake_runtime import VOCAB, FakeRuntime, both_cache_kinds

END = frozenset({0})


class Repetitive(FakeRuntime):
    """Its logits depend mostly on the last token, so it repeats itself and drafts are often accepted."""

    def logits(self, tokens):
        return super().logits(tokens[-1:]) * 2 + super().logits(tokens) / 4


class Scripted(FakeRuntime):
    """Generates the script, whatever the input. Its clock advances by a cost per step and per token."""

    def __init__(self, script, token_cost=0.03):
        super().__init__(can_truncate=True, context=len(script))
        self.script = script
        self.token_cost = token_cost
        self.seconds = 0.0

    def logits(self, tokens):
        return np.eye(VOCAB)[self.script[len(tokens)]] * 100

    def step(self, spans):
        self.seconds += 1 + self.token_cost * sum(len(span.tokens) for span in spans)
        return super().step(spans)


def scripted_engine(script, *, always_draft=False, **costs):
    runtime = Scripted(script, **costs)
    speculator = Speculator(LookupDrafter(), always_draft=always_draft, clock=lambda: runtime.seconds)
    return Engine(runtime, END, speculator), runtime


class ScriptedDraftModel(Scripted):
    """Follows the script, but is wrong at the positions in `wrong`. It is unsure at those in `unsure`."""

    def __init__(self, script, wrong=(), unsure=()):
        super().__init__(script, token_cost=0.01)
        self.wrong = wrong
        self.unsure = unsure

    def logits(self, tokens):
        token = 1 if len(tokens) in self.wrong else self.script[len(tokens)]
        return np.eye(VOCAB)[token] * (0.5 if len(tokens) in self.unsure else 100)


def engine_with_draft_model(draft_runtime, *, pass_cost=0.08, token_cost=0.03):
    """Drafts as `draft:MODEL` does."""
    runtime = Scripted(draft_runtime.script, token_cost)

    def clock():
        return runtime.seconds + pass_cost * draft_runtime.seconds

    speculator = Speculator(LookupDrafter(), ModelDrafter(draft_runtime, VOCAB), always_draft="alone", clock=clock)
    return Engine(runtime, END, speculator), clock


def greedy(rid, tokens):
    return request(rid, tokens, None, temperature=0)


def random_tokens(seed, length):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


@both_cache_kinds
@examples(80)
@given(
    workload=workloads(vocab=VOCAB, max_prompt=30, max_reply=40),
    drafter=st.sampled_from(["lookup", "model", "both", "short of memory"]),
    blocks=st.sampled_from([18, 1000]),
    step_tokens=st.integers(1, 50),
    aborts=st.lists(st.tuples(st.integers(0, 20), st.just("r0")), max_size=1),
)
def test_drafts_change_no_bit_and_leak_nothing(can_truncate, workload, drafter, blocks, step_tokens, aborts):
    requests, arrivals = workload
    runtime = Repetitive(can_truncate=can_truncate, blocks=blocks)
    limits = {"blocks": 9, "context": 32} if drafter == "short of memory" else {}
    draft_runtime = Repetitive(can_truncate=can_truncate, **limits)
    model = ModelDrafter(draft_runtime, VOCAB)
    chosen = {"lookup": [LookupDrafter()], "both": [LookupDrafter(), model]}.get(drafter, [model])
    speculator = with_free_drafts(Speculator(*chosen, always_draft=True))
    engine = Engine(runtime, END, speculator, step_tokens=step_tokens)
    outcomes = run(engine, requests, arrivals, aborts)
    later = run(engine, requests)
    for one in requests:
        alone = run_one(Engine(Repetitive(can_truncate=True), END), one)
        assert later[one.rid] == alone
        assert outcomes[one.rid] == alone or (aborts and one.rid == "r0")
        if counts := later[one.rid].speculation:
            by_depth = counts["accepted_by_depth"]
            assert counts["accepted"] == sum(depth * rounds for depth, rounds in enumerate(by_depth, 1))
            assert sum(by_depth) <= counts["rounds"] <= counts["drafted"] >= counts["accepted"]

    assert all(sum(step) <= step_tokens for step in runtime.steps)
    for cache in [engine.scheduler.cache, model._cache]:
        while cache.evict():
            pass
    assert not runtime.states
    assert not draft_runtime.states


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_identical_draft_model_is_always_accepted_because_it_shares_the_random_numbers(temperature):
    drafter = ModelDrafter(FakeRuntime(can_truncate=True), VOCAB)
    engine = Engine(FakeRuntime(can_truncate=True), END, Speculator(drafter, always_draft=True))
    counts = run_one(engine, request("a", [1, 2], 50, temperature=temperature, ignore_eos=True)).speculation
    assert counts["accepted"] == counts["drafted"] >= 24


def test_copying_takes_few_steps_and_lookup_recovers_after_each_edit():
    source = random_tokens(0, 300)
    edited = [*source[:100], 1, 1, 1, *source[102:200], *source[204:]]
    engine, runtime = scripted_engine(source + edited)
    outcome = run_one(engine, request("a", source, None))
    assert outcome.tokens == edited
    assert len(runtime.steps) < 40


def test_lookup_drafts_from_an_earlier_reply():
    script = random_tokens(1, 200)
    engine, _ = scripted_engine(script)
    first, second = (run_one(engine, request(rid, script[:20], None)) for rid in "ab")
    assert (first.speculation or {"accepted": 0})["accepted"] < 20
    assert second.speculation["accepted"] > 150


@pytest.mark.parametrize("ending", [{"stop_token_ids": [1]}, {"max_tokens": 41}])
def test_a_reply_ends_in_the_middle_of_a_draft(ending):
    source = [*random_tokens(2, 40), 1, *random_tokens(3, 40)]
    engine, _ = scripted_engine(source * 2)
    outcome = run_one(engine, request("a", source, **{"max_tokens": None} | ending))
    assert (outcome.tokens, outcome.completion_tokens) == (source[:41], 41)
    assert outcome.speculation["accepted"] > 25


@pytest.mark.parametrize("token_cost", [0.02, 0.2, 20])
def test_unpredictable_text_is_barely_slowed(token_cost):
    script = random_tokens(4, 600)
    engine, runtime = scripted_engine(script, token_cost=token_cost)
    run_one(engine, request("a", script[:1], None))
    assert runtime.seconds < 1.03 * 599 * (1 + token_cost)


def test_drafts_shrink_as_verifying_costs_more():
    source = random_tokens(5, 400)
    copy = [1 if index % 25 == 0 else token for index, token in enumerate(source)]

    def drafted(token_cost):
        engine, _ = scripted_engine(source + copy, token_cost=token_cost)
        return run_one(engine, request("a", source, None)).speculation["drafted"]

    assert drafted(0.005) > drafted(0.1) > drafted(2)


def test_one_request_copies_by_lookup_and_drafts_new_text_with_the_draft_model():
    source, new = random_tokens(7, 300), random_tokens(8, 100)
    draft_runtime = ScriptedDraftModel(source + source + new, wrong=range(0, 700, 5))
    engine, _ = engine_with_draft_model(draft_runtime)
    outcome = run_one(engine, greedy("a", source))
    assert outcome.tokens == source + new
    assert len(outcome.speculation["accepted_by_depth"]) == 32  # The draft model is never right so long.
    assert outcome.speculation["rounds"] < 50  # Either drafter alone would need at least 80.
    assert len(draft_runtime.steps) < 200


def test_a_draft_stops_where_the_draft_model_is_unsure_and_goes_on_where_it_is_sure():
    script = random_tokens(9, 600)
    hard = set(itertools.accumulate(random.Random(10).choices([1, 2, 12], k=300)))
    draft_runtime = ScriptedDraftModel(script, wrong=hard, unsure=hard)
    engine, _ = engine_with_draft_model(draft_runtime)
    counts = run_one(engine, greedy("a", script[:1])).speculation
    assert len(counts["accepted_by_depth"]) >= 8
    assert len(draft_runtime.steps) < 1.05 * len(script)  # Each pass after a wrong token would add one.


@pytest.mark.parametrize(
    ("mistakes", "speedup"),
    [({"unsure": range(600)}, 3), ({"wrong": range(600)}, 0.88)],
    ids=["modest", "overconfident"],
)
def test_confidence_is_calibrated_by_what_is_accepted(mistakes, speedup):
    script = random_tokens(11, 600)
    engine, clock = engine_with_draft_model(ScriptedDraftModel(script, **mistakes))
    run_one(engine, greedy("a", script[:1]))
    assert 599 * 1.03 / clock() > speedup


def test_drafts_shrink_as_drafting_costs_more():
    script = random_tokens(12, 400)
    wrong = set(random.Random(13).sample(range(400), 80))

    def passes(pass_cost):
        draft_runtime = ScriptedDraftModel(script, wrong)
        engine, _ = engine_with_draft_model(draft_runtime, pass_cost=pass_cost)
        run_one(engine, greedy("a", script[:1]))
        return len(draft_runtime.steps)

    assert passes(0.01) > passes(0.15) > passes(1)


def test_a_draft_model_rests_in_a_batch_that_leaves_no_compute_idle():
    script = random_tokens(14, 60)
    draft_runtime = ScriptedDraftModel(script, wrong=range(0, 60, 3))
    engine, _ = engine_with_draft_model(draft_runtime, token_cost=0.5)
    run(engine, [greedy(f"r{index}", script[:1]) for index in range(16)])
    assert not draft_runtime.steps
    assert (
        run_one(engine, request("alone", script[:1], None, temperature=0, cache_salt="new")).speculation["accepted"]
        > 20
    )


def test_lookup_drafts_less_of_a_phrase_that_prose_repeats_than_of_a_copy():
    source, phrase = random_tokens(15, 400), random_tokens(16, 10)
    engine, runtime = scripted_engine(source * 2)
    run_one(engine, request("copy", source, None))
    assert [33] in runtime.steps
    runtime.script = phrase + random_tokens(17, 50) + phrase + random_tokens(18, 40)
    runtime.steps.clear()
    run_one(engine, request("prose", runtime.script[:69], 35))
    assert 1 < runtime.steps[1][0] < 20


def test_a_reply_without_drafts_has_no_counts():
    engine, _ = scripted_engine(list(range(1, VOCAB)), always_draft=True)
    assert run_one(engine, request("a", [1], None)).speculation is None


def test_indexing_at_once_and_token_by_token_agree():
    tokens = random.Random(6).choices(range(50_000), k=100)
    whole = NgramIndex(2**16)
    single = NgramIndex(2**16)
    whole.extend(tokens)
    for token in tokens:
        single.append(token, context_hashes(single.tokens))
    for end in range(8, 100):
        hashes = context_hashes(tokens[:end])
        assert whole.candidates(hashes) == single.candidates(hashes) == [end] * 4


def test_lookup_uses_a_reply_only_with_the_same_salt_and_until_it_is_forgotten():
    script = random_tokens(0, 60)
    engine, runtime = scripted_engine(script)

    def steps(salt):
        runtime.steps.clear()
        run_one(engine, request("a", script[:1], 50, cache_salt=salt))
        return len(runtime.steps)

    first, other_tenant, again = (steps(salt) for salt in "aba")
    engine.forget(Forget(script, cache_salt="a"))
    assert min(first, other_tenant, steps("a")) > 2 * again
