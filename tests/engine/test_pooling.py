"""The engine of a model that pools, over a stand-in for the model."""

import numpy as np
import pytest
from msgspec.structs import replace

from stoker.engine.pooling import STEP_TOKENS, PoolingEngine
from stoker.runtimes.base import Capabilities
from stoker.wire.messages import ERROR_NUMERICAL, GenerateRequest, SamplingParams

POISON = 9


class Counting:
    task = "embed"
    capabilities = Capabilities(vocab_size=10, context=2 * STEP_TOKENS, memory=0, block_tokens=1, can_truncate=True)

    def pool(self, inputs):
        return np.array([[np.nan if POISON in ids else len(ids), second] for ids, second in inputs], np.float32)


def pooled(rid, tokens, **extras):
    return GenerateRequest(
        rid=rid, input_ids=tokens, sampling_params=SamplingParams(custom_params={"pool": True} | extras)
    )


@pytest.fixture
def engine():
    return PoolingEngine(Counting())


def test_steps_are_filled_by_priority_and_a_long_input_has_one_to_itself(engine):
    engine.add(pooled("late", [1], priority="background"))
    engine.add(pooled("long", [1] * (STEP_TOKENS + 1)))
    for rid in "abc":
        engine.add(pooled(rid, [1] * (STEP_TOKENS // 2), priority="interactive"))
    assert [[row.rid for row in engine.step()] for _ in range(5)] == [["a", "b"], ["c"], ["long"], ["late"], []]
    assert engine.state().computed_tokens == STEP_TOKENS * 5 // 2 + 2


def test_small_requests_overtake_a_large_one_of_their_class_and_never_starve_it(engine):
    for created, rids, priority in [(1, "abcd", "agent"), (2, "x", "agent"), (3, "y", "agent"), (4, "z", "background")]:
        for rid in rids:
            engine.add(replace(pooled(rid, [1] * STEP_TOKENS, priority=priority), created_time=created))
    assert "".join(row.rid for _ in range(7) for row in engine.step()) == "xaybcdz"


def test_an_input_that_fails_or_is_aborted_spares_its_batch(engine):
    for one in (pooled("bad", [POISON]), pooled("gone", [1]), pooled("good", [1, 2, 3], second_segment=2)):
        assert engine.add(one) == []
    assert [row.finish_reason for row in engine.abort(["gone"])] == ["abort"]
    bad, good = engine.step()
    assert (bad.finish_details["err_type"], good.finish_details["vector"].floats().tolist()) == (
        ERROR_NUMERICAL,
        [3, 2],
    )


@pytest.mark.parametrize(
    ("one", "field"),
    [
        (pooled("a", [1], pool=False), "custom_params.pool"),
        (pooled("a", [1], second_segment=1), "custom_params.second_segment"),
        (pooled("a", [10]), "input_ids"),
        (pooled("a", [1] * (2 * STEP_TOKENS + 1)), "input_ids"),
        (replace(pooled("a", [1]), return_hidden_states=True), "return_hidden_states"),
        (replace(pooled("a", [1]), bootstrap_room=0), "bootstrap_room"),
    ],
)
def test_what_cannot_be_pooled_is_refused_by_name(engine, one, field):
    (row,) = engine.add(one)
    assert (row.finish_details["param"], engine.idle) == (field, True)
