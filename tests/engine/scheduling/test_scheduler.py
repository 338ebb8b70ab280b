import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.protocol.engine import Forget
from tests.engine.driving import examples, request, resumed, run, run_one, workloads
from tests.engine.fake_runtime import BLOCK, VOCAB, both_cache_kinds, fake_engine, prompt


@both_cache_kinds
@examples(120)
@given(
    workload=workloads(vocab=VOCAB, max_prompt=40, max_reply=30, max_requests=8),
    blocks=st.sampled_from([18, 24, 1000]),
    step_tokens=st.integers(1, 50),
    max_running=st.integers(1, 8),
    aborts=st.lists(st.tuples(st.integers(0, 20), st.sampled_from(["r0", "r1", "unknown"])), max_size=2),
)
def test_scheduling_is_batch_invariant_and_leaks_nothing(
    can_truncate, workload, blocks, step_tokens, max_running, aborts
):
    requests, arrivals = workload
    engine = fake_engine(can_truncate, blocks=blocks, step_tokens=step_tokens, max_running=max_running)
    outcomes = run(engine, requests, arrivals, aborts)
    for one in requests:
        alone = run_one(fake_engine(), one)
        outcome = outcomes[one.rid]
        if outcome.finish["type"] == "abort":
            assert one.rid in [rid for _, rid in aborts]
            assert outcome.scores == alone.scores[: len(outcome.scores)]
        else:
            assert outcome == alone

    runtime = engine.scheduler.runtime
    assert all(sum(step) <= step_tokens and len(step) <= max_running for step in runtime.steps)
    assert engine.load(0).kv_active_pages == 0
    while engine.scheduler.cache.evict():
        pass
    assert not runtime.states


@both_cache_kinds
@examples(60)
@given(workload=workloads(vocab=VOCAB, max_prompt=20, max_reply=30, max_requests=1), fraction=st.floats(0, 0.99))
def test_a_resumed_reply_continues_with_the_same_bits(can_truncate, workload, fraction):
    (original,), _ = workload
    whole = run_one(fake_engine(), original)
    cut = int(len(whole.tokens) * fraction)
    rest = run_one(fake_engine(can_truncate), resumed(original, whole.tokens[:cut]))
    assert (rest.tokens, rest.scores, rest.finish) == (whole.tokens[cut:], whole.scores[cut:], whole.finish)
    assert (rest.prompt_scores, rest.completion_tokens) == (whole.prompt_scores, whole.completion_tokens)


@both_cache_kinds
def test_sequences_that_outgrow_kv_memory_are_preempted_and_finish(can_truncate):
    requests = [request(f"r{i}", prompt(i, 5), 50, ignore_eos=True) for i in range(4)]
    engine = fake_engine(can_truncate, blocks=24)
    outcomes = run(engine, requests)
    assert engine.scheduler.preemptions > 0
    assert [outcomes[one.rid] for one in requests] == [run_one(fake_engine(), one) for one in requests]
    assert all(outcome.cached == 0 for outcome in outcomes.values())


def test_sequences_with_duplicate_prefix_blocks_can_still_fill_the_context():
    requests = [request(rid, prompt(0, 28), None, ignore_eos=True, seed=seed) for seed, rid in enumerate("ab")]
    outcomes = run(fake_engine(blocks=16), requests)
    assert [len(outcomes[rid].tokens) for rid in "ab"] == [36, 36]


@pytest.mark.parametrize("shared", range(0, 30, 3))
def test_a_cache_hit_covers_every_full_block_of_the_shared_prefix(shared):
    engine = fake_engine()
    first = prompt(0, 30)
    run_one(engine, request("a", first))
    assert run_one(engine, request("b", [*first[:shared], 0, 0])).cached == shared // BLOCK * BLOCK


@both_cache_kinds
def test_a_repeated_prompt_and_a_next_turn_hit_the_cache(can_truncate):
    engine = fake_engine(can_truncate)
    first = prompt(0, 30)
    reply = run_one(engine, request("a", first, 11, ignore_eos=True)).tokens
    assert run_one(engine, request("b", first)).cached == 28
    assert run_one(engine, request("c", first + reply + [1, 2])).cached == 40


def test_scored_positions_do_not_come_from_the_cache():
    engine = fake_engine()
    tokens = prompt(0, 30)
    run_one(engine, request("a", tokens))
    scored = run_one(engine, request("b", tokens, 0, score_from=13))
    assert (scored.cached, len(scored.prompt_scores), scored.prompt_scores[0]) == (12, 17, (None, None, None))
    logits = engine.scheduler.runtime.logits(tokens[:14])
    assert scored.prompt_scores[1][0] == pytest.approx(logits[tokens[14]] - np.log(np.exp(logits).sum()), abs=1e-5)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine = fake_engine(blocks=16)
    for rid, seed, length in [("old", 0, 21), ("older", 1, 21), ("again", 0, 21), ("large", 2, 32)]:
        run_one(engine, request(rid, prompt(seed, length), 1))
    assert run_one(engine, request("kept", prompt(0, 21), 1)).cached == 20
    assert 0 < run_one(engine, request("trimmed", prompt(1, 21), 1)).cached < 20


def test_a_long_prompt_is_chunked_beside_a_decoding_sequence():
    engine = fake_engine(step_tokens=8)
    run(engine, [request("decoding", [1], 12, ignore_eos=True), request("long", prompt(0, 30), 1)], [0, 1])
    assert engine.scheduler.runtime.steps[:7] == [[1], [1, 7], [1, 7], [1, 7], [1, 7], [1, 2], [1]]


def test_an_abort_ends_the_work_at_once_and_keeps_what_was_computed():
    engine = fake_engine(step_tokens=8, max_running=1)
    tokens = prompt(0, 30)
    outcomes = run(
        engine, [request("running", tokens), request("queued", tokens)], aborts=[(2, "running"), (1, "queued")]
    )
    assert [outcome.finish["type"] for outcome in outcomes.values()] == ["abort", "abort"]
    assert engine.scheduler.runtime.steps == [[8], [8]]
    assert run_one(engine, request("next", tokens)).cached == 16


def test_logits_that_are_not_finite_fail_only_their_request():
    engine = fake_engine()
    runtime = engine.scheduler.runtime
    healthy = runtime.logits
    runtime.logits = lambda tokens: healthy(tokens) * (np.nan if tokens[0] == 1 else 1)
    outcomes = run(engine, [request("bad", [1]), request("good", [2])])
    assert outcomes["bad"].finish["err_type"] == 523
    assert outcomes["good"] == run_one(fake_engine(), request("good", [2]))


def test_forgetting_drops_only_blocks_that_are_not_shared():
    engine = fake_engine()
    common = prompt(0, 8)
    secret = common + prompt(1, 13)
    other = common + prompt(2, 13)
    run(engine, [request("a", secret, 0), request("b", other, 0)])
    engine.scheduler.cache.forget(Forget(secret, 13))
    assert run_one(engine, request("kept", secret, 0)).cached == 12
    engine.scheduler.cache.forget(Forget(secret, 0))
    assert [run_one(engine, request("c", tokens, 0)).cached for tokens in (secret, other)] == [8, 20]


@both_cache_kinds
@pytest.mark.parametrize("scored_from", [BLOCK + 1, 3 * BLOCK + 1])
def test_a_partial_block_does_not_keep_forgotten_blocks(can_truncate, scored_from):
    engine = fake_engine(can_truncate)
    secret = prompt(0, 3 * BLOCK + 3)
    run_one(engine, request("scored", secret, 0, score_from=scored_from))
    engine.forget(Forget(secret, 0))
    assert engine.scheduler.cache.blocks == 0


def test_a_request_that_misses_its_start_deadline_expires():
    late, timely = (request(f"r{at}", [1], start_by=at) for at in (1, 1e18))
    assert run_one(fake_engine(), late).finish == {"type": "length", "length": 0, "expired": True}
    assert run_one(fake_engine(), timely) == run_one(fake_engine(), request("plain", [1]))


@both_cache_kinds
@pytest.mark.parametrize("length", [2, BLOCK + 1, 3 * BLOCK, 3 * BLOCK + 3])
@pytest.mark.parametrize("arrivals", [[0, 0, 0, 0], [0, 20, 40, 60]])
@pytest.mark.parametrize("max_running", [2, 8])
def test_continuations_share_their_context_up_to_where_scoring_starts(can_truncate, length, arrivals, max_running):
    context = prompt(0, length)
    requests = [request(f"r{i}", [*context, i, i + 1], 0, score_from=length - 1) for i in range(4)]
    engine = fake_engine(can_truncate, max_running=max_running)
    outcomes = run(engine, requests, arrivals)
    assert outcomes == {one.rid: run_one(fake_engine(), one) for one in requests}
    assert [outcomes[one.rid].cached for one in requests] == [0, length - 1, length - 1, length - 1]
    assert engine.state().computed_tokens == length - 1 + 4 * 3


def test_scored_contexts_share_an_instruction_that_ends_inside_a_block():
    instruction = prompt(0, 2 * BLOCK + 3)
    requests = [request(f"r{i}", instruction + [i] * 8, 0, score_from=len(instruction) + 6) for i in range(3)]
    outcomes = run(fake_engine(), requests, [0, 5, 10])
    assert outcomes == {one.rid: run_one(fake_engine(), one) for one in requests}
    assert [outcomes[one.rid].cached for one in requests] == [0, len(instruction), len(instruction)]
