"""The engine's progress reports, and the frames that sum them."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker.engine.kv_cache.disk import DiskCache
from stoker.generation.output.progress import ProgressCounter
from stoker.protocol.output import EngineOutput
from tests.engine.driving import examples, request, run, run_one, wait_for_writes, workloads
from tests.engine.fake_runtime import VOCAB, both_cache_kinds, fake_engine, prompt


def outputs_of(engine, requests):
    outputs = [output for one in requests for output in engine.add(replace(one, return_progress=True))]
    while not engine.idle:
        outputs += engine.step()
    return outputs


def reports(outputs):
    return [(output.cached_tokens, output.processed_tokens) for output in outputs if output.processed_tokens]


@pytest.mark.parametrize("restarts", [False, True])
def test_each_step_is_reported_with_the_cached_tokens(home, restarts):
    disk = DiskCache("m" * 32, 1 << 20)
    engine = fake_engine(step_tokens=8, disk=disk)
    run_one(engine, request("a", prompt(0, 17), 0))
    wait_for_writes(disk)
    engine = fake_engine(step_tokens=8, disk=disk) if restarts else engine
    assert reports(outputs_of(engine, [request("b", prompt(0, 35))])) == [(16, 24), (16, 32), (16, 35)]


def test_a_resumed_reply_counts_as_input():
    outputs = outputs_of(fake_engine(step_tokens=8), [request("a", prompt(0, 7), output_ids=[1, 2, 3])])
    assert reports(outputs) == [(0, 8), (0, 10)]
    assert [output.completion_tokens for output in outputs[:4]] == [3, 3, 3, 4]


@both_cache_kinds
def test_a_preempted_prefill_does_not_go_backwards(can_truncate):
    engine = fake_engine(can_truncate, blocks=18, step_tokens=8)
    outputs = engine.add(request("a", prompt(0, 50), priority="background", return_progress=True))
    outputs += engine.step() + engine.step() + engine.step()
    outputs += engine.add(request("b", prompt(1, 56), priority="interactive"))
    outputs += outputs_of(engine, [])
    assert (engine.scheduler.preemptions, engine.state().computed_tokens > 50 + 56 + 14) == (1, True)
    counts = [processed for _, processed in reports(outputs)]
    assert (counts, counts[-1]) == (sorted(set(counts)), 50)


@examples(25)
@given(workloads(vocab=VOCAB, max_prompt=40, max_reply=12), st.booleans(), st.sampled_from([18, 1000]))
def test_reports_rise_to_the_total_before_the_first_token_and_change_no_outcome(workload, can_truncate, blocks):
    requests, _ = workload
    outputs = outputs_of(fake_engine(can_truncate, blocks=blocks, step_tokens=8), requests)
    for one in requests:
        own = [output for output in outputs if output.rid == one.rid]
        before = itertools.takewhile(lambda output: not (output.token_ids or output.finish_reason), own)
        counts = [processed for _, processed in reports(own)]
        assert (reports(before), counts, counts[-1]) == (reports(own), sorted(set(counts)), len(one.prompt_ids))
    reporting = [replace(one, return_progress=True) for one in requests]
    assert run(fake_engine(can_truncate, step_tokens=8), reporting) == run(fake_engine(can_truncate), requests)


def test_each_prompt_counts_once_and_a_restarted_engine_lowers_nothing():
    counter = ProgressCounter(["a0", "a1", "b0", "b1"], {"a0": 10, "b0": 20})

    def report(rid, processed):
        counter.observe(EngineOutput(rid=rid, processed_tokens=processed))
        progress = counter.take(cached_tokens=2)
        return progress and (progress.total, progress.cache, progress.processed)

    assert [report("a0", 4), report("a1", 4), report("a1", 10)] == [(30, 2, 4), None, (30, 2, 10)]
    assert [report("b0", 16), report("b0", 8), report("a0", 13)] == [(30, 2, 26), None, None]
    assert [report("b1", 0), report("b1", 20)] == [None, (30, 2, 30)]
