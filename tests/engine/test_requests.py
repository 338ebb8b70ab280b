import pytest

from stoker.engine.engine import Engine
from stoker.protocol.output import EngineOutput
from tests.engine.driving import request, run_one
from tests.engine.fake_runtime import FakeRuntime


@pytest.fixture
def engine():
    return Engine(FakeRuntime(can_truncate=True, context=20), frozenset({0}))


def test_a_valid_request_is_acknowledged_with_an_empty_output(engine):
    assert engine.add(request("a", [1, 2])) == [EngineOutput(rid="a", prompt_tokens=2)]


def test_end_tokens_and_stop_ids_end_a_reply_and_are_counted(engine):
    ended = run_one(engine, request("a", [1], logit_bias={0: 100}))
    assert (ended.tokens, ended.finish, ended.completion_tokens) == ([0], {"type": "stop", "matched": 0}, 1)
    assert run_one(engine, request("b", [1], 3, logit_bias={0: 100}, ignore_eos=True)).tokens == [0, 0, 0]
    assert run_one(engine, request("c", [1], logit_bias={4: 100}, stop_token_ids=[4], ignore_eos=True)).tokens == [4]


def test_min_tokens_suppresses_every_stop_token(engine):
    bias = {0: 100, 4: 90, 6: 80}
    assert run_one(engine, request("a", [1], logit_bias=bias, stop_token_ids=[4], min_tokens=2)).tokens == [6, 6, 0]


@pytest.mark.parametrize(("length", "max_tokens", "expected"), [(15, 10**12, 5), (15, None, 5), (19, 3, 1), (20, 0, 0)])
def test_max_tokens_is_lowered_to_fit(engine, length, max_tokens, expected):
    outcome = run_one(engine, request("a", [1] * length, max_tokens, ignore_eos=True))
    assert (len(outcome.tokens), outcome.finish) == (expected, {"type": "length", "length": expected})


@pytest.mark.parametrize(("length", "max_tokens"), [(20, 1), (20, None), (21, 0)])
def test_a_prompt_that_fills_the_context_is_refused(engine, length, max_tokens):
    assert run_one(engine, request("a", [1] * length, max_tokens)).finish["code"] == "context_length_exceeded"


def test_a_reused_id_gets_one_final_output(engine):
    engine.add(request("a", [1]))
    assert [output.finish_reason for output in engine.add(request("a", [2]))] == ["abort"]
    assert engine.idle
