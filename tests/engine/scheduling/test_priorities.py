"""Priorities, preemption, aging and the token budget of a step."""

import itertools
import statistics
import time

import pytest

from stoker.engine.scheduling.sequence import AGING_SECONDS
from stoker.engine.scheduling.token_budget import TokenBudget
from stoker.protocol.request import PRIORITIES
from tests.engine.driving import request, run, run_one
from tests.engine.fake_runtime import both_cache_kinds, fake_engine, prompt


def prioritized(rid, priority, tokens, max_tokens=8):
    return request(rid, tokens, max_tokens, ignore_eos=True, priority=priority)


def finishing_order(engine):
    order = []
    while not engine.idle:
        order += [output.rid for output in engine.step() if output.finish_reason]
    return order


def test_priorities_are_served_in_order():
    engine = fake_engine(max_running=1)
    for seed, priority in enumerate(reversed(PRIORITIES)):
        engine.add(prioritized(priority, priority, prompt(seed, 9)))
    assert finishing_order(engine) == list(PRIORITIES)


@both_cache_kinds
@pytest.mark.parametrize("limit", [{"max_running": 1}, {"blocks": 17}])
def test_a_higher_priority_preempts_and_the_preempted_request_resumes(can_truncate, limit):
    requests = [
        prioritized("low", "background", prompt(0, 30), 30),
        prioritized("high", "interactive", prompt(1, 40), 2),
    ]
    engine = fake_engine(can_truncate, **limit)
    outcomes = run(engine, requests, [0, 5])
    assert engine.scheduler.preemptions == 1
    assert max(map(sum, engine.scheduler.runtime.steps[5:6])) >= 36
    assert [outcomes[one.rid] for one in requests] == [run_one(fake_engine(), one) for one in requests]


def test_a_sequence_preempted_by_a_failed_admission_leaves_the_batch():
    """It shares its KV blocks with a sequence that keeps running, so preempting it frees too little."""
    same_prompt = [prioritized(priority, priority, prompt(0, 41)) for priority in ("interactive", "background")]
    requests = [*same_prompt, prioritized("late", "agent", prompt(1, 30))]
    engine = fake_engine(blocks=17)
    outcomes = run(engine, requests, [0, 0, 3])
    assert [outcomes[one.rid] for one in requests] == [run_one(fake_engine(), one) for one in requests]


def test_an_interactive_prompt_is_prefilled_alone_in_the_next_step():
    engine = fake_engine(step_tokens=16)
    for seed in range(6):
        engine.add(prioritized(f"agent{seed}", "agent", prompt(seed, 60)))
    engine.step()
    engine.add(prioritized("chat", "interactive", prompt(9, 5)))
    assert [output.rid for output in engine.step()] == ["chat"]
    assert engine.scheduler.runtime.steps[-1] == [5]


def test_a_short_prompt_overtakes_a_long_one_of_the_same_priority():
    engine = fake_engine(step_tokens=8)
    engine.add(request("long", prompt(0, 60), 1))
    engine.add(request("short", prompt(1, 4), 1))
    assert finishing_order(engine) == ["short", "long"]


@pytest.mark.parametrize("limit", [{"max_running": 1}, {"blocks": 17}, {}])
def test_aging_prevents_starvation_under_constant_load(limit):
    seconds = itertools.count()
    engine = fake_engine(step_tokens=8, clock=lambda: next(seconds), **limit)
    engine.add(prioritized("background", "background", prompt(0, 50)))
    for step in range(5 * AGING_SECONDS):
        engine.add(prioritized(f"r{step}", "interactive", prompt(step + 1, 8), 3))
        if any(output.rid == "background" and output.finish_reason for output in engine.step()):
            assert step >= 3 * AGING_SECONDS
            return
    pytest.fail("it never finished")


@both_cache_kinds
@pytest.mark.parametrize("max_running", [1, 4, 32])
@pytest.mark.parametrize("step_tokens", [30, 256, 2000])
def test_requests_that_arrive_together_prefill_their_prefix_once(can_truncate, max_running, step_tokens):
    system = [*prompt(0, 999), 0]
    requests = [request(f"r{i}", system + prompt(i + 1, 10), 1) for i in range(12)]
    engine = fake_engine(can_truncate, context=1100, blocks=4000, max_running=max_running, step_tokens=step_tokens)
    outcomes = run(engine, requests)
    computed = sum(map(sum, engine.scheduler.runtime.steps))
    assert computed <= 1000 + 12 * 10 + 100
    assert computed + sum(outcome.cached for outcome in outcomes.values()) == 12 * 1010


def test_different_salts_share_no_prefix():
    engine = fake_engine()
    hits = [run_one(engine, request("a", prompt(0, 30), cache_salt=salt)).cached for salt in "aba"]
    assert hits == [0, 0, 28]


def test_the_token_budget_follows_measured_speed_and_position():
    budget = TokenBudget(0.1)
    assert (budget.tokens(0, [], 0, alone=False), budget.tokens(0, [], 0, alone=True)) == (16, 64)
    budget.observe([(0, 100)], 0.05)
    assert budget.tokens(0, [], 0, alone=False) == pytest.approx(200, abs=3)
    assert budget.tokens(4096, [], 0, alone=False) == pytest.approx(100, abs=2)
    assert budget.tokens(0, [(0, 1)] * 50, 0, alone=False) == pytest.approx(150, abs=3)
    assert budget.tokens(0, [(0, 300)], 300, alone=False) <= 0


@pytest.mark.parametrize(("tokens_per_second", "expected"), [(5, 64), (60, 120), (300, 256), (6000, 600)])
def test_a_lone_prompt_gets_large_steps_unless_they_take_seconds(tokens_per_second, expected):
    budget = TokenBudget(0.1)
    budget.observe([(0, 64)], 64 / tokens_per_second)
    assert budget.tokens(32, [], 0, alone=True) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("priority", "other_seed", "largest"), [("agent", 0, 256), ("background", 0, 64), ("agent", 1, 50)]
)
def test_prompts_that_wait_for_the_same_blocks_count_as_one(priority, other_seed, largest, monkeypatch):
    engine = fake_engine(context=1100, step_seconds=0.05, step_tokens=256)
    steps = engine.scheduler.runtime.steps
    monkeypatch.setattr(time, "perf_counter", lambda: sum(map(sum, steps)) / 1000)  # A token takes 1 ms.
    run(engine, [prioritized(rid, priority, prompt(seed, 1000), 1) for rid, seed in [("a", 0), ("b", other_seed)]])
    assert max(map(sum, steps[:3])) == pytest.approx(largest, abs=1)


@both_cache_kinds
def test_the_token_budget_keeps_steps_within_their_time_and_changes_no_bit(can_truncate, monkeypatch):
    engine = fake_engine(can_truncate, context=1100, step_seconds=0.05)
    steps = engine.scheduler.runtime.steps
    monkeypatch.setattr(time, "perf_counter", lambda: sum(map(sum, steps)) / 1000)  # A token takes 1 ms.
    requests = [request("decoding", [1], 60, ignore_eos=True), request("long", prompt(0, 1000), 1)]
    outcomes = run(engine, requests, [0, 1])
    first, *middle, _last = (step[1] for step in steps if len(step) == 2 and step[1] > 4)
    assert first == 16  # No speed has been measured yet.
    assert 40 <= statistics.median(middle) <= max(middle) <= 50
    assert outcomes == run(fake_engine(context=1100), requests)
