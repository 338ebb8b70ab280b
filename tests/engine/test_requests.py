import math

import pytest
from msgspec import structs

from stoker.engine.engine import Engine
from stoker.wire.messages import SessionParams
from tests.engine.driving import request, run_one
from tests.engine.fake_runtime import VOCAB, FakeRuntime


@pytest.fixture
def engine():
    return Engine(FakeRuntime(can_truncate=True, context=20), frozenset({0}))


def test_a_valid_request_is_acknowledged_with_an_empty_row(engine):
    (row,) = engine.add(request("a", [1, 2]))
    assert (row.rid, row.token_ids, row.finish_reason, row.prompt_tokens) == ("a", [], "", 2)


def test_end_tokens_and_stop_ids_end_a_reply_and_are_counted(engine):
    ended = run_one(engine, request("a", [1], logit_bias={"0": 100}))
    assert (ended.tokens, ended.finish, ended.completion_tokens) == ([0], {"type": "stop", "matched": 0}, 1)
    assert run_one(engine, request("b", [1], 3, logit_bias={"0": 100}, ignore_eos=True)).tokens == [0, 0, 0]
    assert run_one(engine, request("c", [1], logit_bias={"4": 100}, stop_token_ids=[4], ignore_eos=True)).tokens == [4]


def test_min_tokens_holds_back_every_stop_token(engine):
    bias = {"0": 100, "4": 90, "6": 80}
    assert run_one(engine, request("a", [1], logit_bias=bias, stop_token_ids=[4], min_new_tokens=2)).tokens == [6, 6, 0]


@pytest.mark.parametrize(("length", "max_tokens", "expected"), [(15, 10**12, 5), (15, None, 5), (19, 3, 1), (20, 0, 0)])
def test_max_tokens_is_lowered_to_fit(engine, length, max_tokens, expected):
    outcome = run_one(engine, request("a", [1] * length, max_tokens, ignore_eos=True))
    assert (len(outcome.tokens), outcome.finish) == (expected, {"type": "length", "length": expected})


@pytest.mark.parametrize(("length", "max_tokens"), [(20, 1), (20, None), (21, 0)])
def test_a_prompt_that_leaves_no_room_is_refused(engine, length, max_tokens):
    assert run_one(engine, request("a", [1] * length, max_tokens)).finish["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_new_tokens", -1),
        ("min_new_tokens", 9),
        ("temperature", math.nan),
        ("temperature", -1),
        ("top_p", 0),
        ("top_k", 0),
        ("min_p", 2),
        ("frequency_penalty", 3),
        ("presence_penalty", math.nan),
        ("repetition_penalty", 0),
        ("logit_bias", {"900000": 1}),
        ("logit_bias", {"owl": 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"1": math.inf}),
        ("stop_token_ids", [VOCAB]),
        ("custom_params", {"resumed": 2}),
        ("custom_params", {"resumed": "1"}),
        ("n", 2),
        ("json_schema", "{}"),
        ("thinking_budget", 0),
        ("input_ids", []),
        ("input_ids", None),
        ("input_ids", [-1]),
        ("input_ids", [2**63]),
        ("logprob_start_len", 2),
        ("top_logprobs_num", 21),
        ("token_ids_logprob", [VOCAB]),
        ("return_hidden_states", True),
        ("input_multi_ids", [[1]]),
        ("input_extra_infos", [{"unknown": 1}]),
        ("input_ids_unpadded", [2, 1]),
        ("bootstrap_host", "127.0.0.1"),
        ("bootstrap_room", 1),
        ("stream_interval", 0),
        ("input_embeds", [[0.0]]),
        ("custom_logit_processor", "anything"),
        ("session_params", SessionParams(id="s", rid="unknown")),
        ("validation_error", "the frontend said no"),
        ("rid", ["a"]),
    ],
)
def test_a_bad_field_is_refused_by_name(engine, field, value):
    bad = request("a", [1, 2])
    structs.force_setattr(bad if hasattr(bad, field) else bad.sampling_params, field, value)
    (row,) = engine.add(bad)
    assert (row.rid, row.finish_reason, row.finish_details["status_code"]) == ("a", "abort", 400)
    assert row.finish_details["param"].startswith(field)
    assert engine.idle


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sampling",
    [
        {"top_k": 10**9},
        {"temperature": 1e-30},
        {"temperature": 1e308, "top_p": 0.5},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"repetition_penalty": 1e-300, "temperature": 1e-6},
        {"logit_bias": {"1": 1e308, "2": -1e308}},
        {"seed": -(2**63)},
    ],
)
def test_extreme_values_are_served(engine, sampling):
    assert len(run_one(engine, request("a", [1, 2], min_new_tokens=8, **sampling)).tokens) == 8


def test_a_reused_id_gets_one_final_row(engine):
    engine.add(request("a", [1]))
    assert [row.finish_reason for row in engine.add(request("a", [2]))] == ["abort"]
    assert engine.idle
