"""The pooling engine, with a fake model."""

import numpy as np
import pytest
from msgspec.structs import replace

from stoker.engine.pooling import STEP_TOKENS, PoolingEngine
from stoker.protocol.request import GenerationRequest, PoolingRequest
from stoker.runtimes.base import Capabilities

NAN_TOKEN = 9


class FakePooler:
    """Each vector holds the input's length and the start of its second segment."""

    task = "embed"
    capabilities = Capabilities(vocab_size=10, context=2 * STEP_TOKENS, memory=0, block_tokens=1, can_truncate=True)

    def pool(self, inputs):
        return np.array([[np.nan if NAN_TOKEN in ids else len(ids), second] for ids, second in inputs], np.float32)


def pooling_request(rid, tokens, **fields):
    return PoolingRequest(rid=rid, prompt_ids=tokens, **fields)


@pytest.fixture
def engine():
    return PoolingEngine(FakePooler())


def test_steps_are_filled_by_priority_and_a_long_input_runs_alone(engine):
    engine.add(pooling_request("late", [1], priority="background"))
    engine.add(pooling_request("long", [1] * (STEP_TOKENS + 1)))
    for rid in "abc":
        engine.add(pooling_request(rid, [1] * (STEP_TOKENS // 2), priority="interactive"))
    assert [[output.rid for output in engine.step()] for _ in range(5)] == [["a", "b"], ["c"], ["long"], ["late"], []]
    assert engine.state().computed_tokens == STEP_TOKENS * 5 // 2 + 2


def test_small_requests_overtake_a_large_one_of_their_priority_and_never_starve_it(engine):
    for created, rids, priority in [(1, "abcd", "agent"), (2, "x", "agent"), (3, "y", "agent"), (4, "z", "background")]:
        for rid in rids:
            engine.add(replace(pooling_request(rid, [1] * STEP_TOKENS, priority=priority), created_time=created))
    assert "".join(output.rid for _ in range(7) for output in engine.step()) == "xaybcdz"


def test_an_input_that_fails_or_is_aborted_does_not_affect_its_batch(engine):
    for one in (
        pooling_request("bad", [NAN_TOKEN]),
        pooling_request("gone", [1]),
        pooling_request("good", [1, 2, 3], second_segment=2),
    ):
        assert engine.add(one) == []
    assert [output.finish_reason for output in engine.abort(["gone"])] == ["abort"]
    bad, good = engine.step()
    assert (bad.failure.kind, good.vector.tolist()) == ("numerical", [3, 2])


@pytest.mark.parametrize(
    ("one", "field"),
    [
        (GenerationRequest(rid="a", prompt_ids=[1]), "pool"),
        (pooling_request("a", [1], second_segment=1), "second_segment"),
        (pooling_request("a", [10]), "prompt_ids"),
        (pooling_request("a", [1] * (2 * STEP_TOKENS + 1)), "prompt_ids"),
    ],
)
def test_an_invalid_pooling_request_is_refused_by_name(engine, one, field):
    (output,) = engine.add(one)
    assert (output.failure.param, engine.idle) == (field, True)
