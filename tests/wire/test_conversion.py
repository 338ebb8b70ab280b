"""Stoker's requests and outputs, converted to the wire's messages and back."""

import math

import numpy as np
import pytest
from msgspec import structs

from stoker import wire
from stoker.protocol.output import EngineOutput, Failure, Speculation, TokenScore, aborted
from stoker.protocol.request import (
    Adapter,
    GenerationRequest,
    Grammar,
    ImageTiles,
    KVTransfer,
    LogprobParams,
    PoolingRequest,
    ReasoningMarkers,
    SessionTurn,
)
from stoker.protocol.sampling import SAMPLER_DEFAULTS
from stoker.wire import SessionParams
from stoker.wire.codec import decode_received
from stoker.wire.outputs import from_row, to_row
from stoker.wire.requests import from_message, to_message
from tests.engine.fake_runtime import VOCAB, fake_engine
from tests.wire.frontend import Frontend, message

PIXEL = np.ones((1, 1, 1, 1), np.float32)  # An array of one element can be compared with `==`.
FULL = GenerationRequest(
    rid="a", prompt_ids=[1, 9, 9, 2], priority="background", created_time=1.5, cache_salt="salt", output_ids=[3],
    images=[ImageTiles(7, [(1, 2)], PIXEL)], input_embeds=[[0.5]], sampler=SAMPLER_DEFAULTS | {"min_p": 0.25}, seed=4,
    logit_bias={5: 1.0}, custom_logit_processor="p", custom_params={"own": 1}, grammar=Grammar("regex", "a"),
    thinking_budget=6, reasoning=ReasoningMarkers("<", ">", True, [7]), max_tokens=8, min_tokens=2, stop_token_ids=[9],
    ignore_eos=True, start_by=10.0, logprobs=LogprobParams(1, 0, [11]), return_hidden_states=True,
    kv_transfer=KVTransfer("h", 12, 13), stop=["s"], stream_interval=14, session=SessionTurn("s", "r", 15, True),
    more_choices=True, return_progress=True, adapter=Adapter("path", "digest"),
)  # fmt: skip
WITH_AUDIO = structs.replace(FULL, images=[], audio=PIXEL.reshape(1))  # No request has both.


@pytest.fixture
def frontend():
    return Frontend(fake_engine(context=20))


@pytest.mark.parametrize(
    "sent", [FULL, WITH_AUDIO, PoolingRequest(rid="a", prompt_ids=[1, 2], priority="agent", second_segment=1)]
)
def test_a_request_round_trips(sent):
    assert from_message(wire.decode_input(wire.encode_input(to_message(sent)))) == sent


def test_the_full_request_sets_every_field_that_crosses_the_wire():
    plain = GenerationRequest(rid="", prompt_ids=[])
    fields = FULL.__struct_fields__
    unset = [name for name in fields if getattr(FULL, name) == getattr(WITH_AUDIO, name) == getattr(plain, name)]
    assert unset == ["data_parallel_rank"]  # Only the frontend's router reads it.


def test_extra_fields_and_images_have_their_released_encoding():
    sent = to_message(FULL)
    markers = {"open": "<", "close": ">", "opened": True, "closing_ids": [7]}
    extras = {"resumed": 1, "start_by": 10.0, "priority": "background", "cache_salt": "salt", "reasoning": markers}
    extras |= {"more_choices": True, "return_progress": True, "adapter": ("path", "digest")}
    assert list(sent.sampling_params.custom_params.items()) == [("own", 1), *extras.items()]
    assert (sent.input_ids, sent.input_ids_unpadded) == ([1, 1_000_007, 1_000_007, 2, 3], [1, 9, 9, 2, 3])
    assert to_message(GenerationRequest(rid="a", prompt_ids=[1])).sampling_params == wire.SamplingParams()


@pytest.mark.parametrize(
    "output",
    [
        EngineOutput(rid="a", token_ids=[1], scores=[TokenScore(1, -1.0, [], [])], cached_tokens=2, verify_rounds=3),
        EngineOutput(rid="a", prompt_scores=[TokenScore(1, None, None, None), TokenScore(2, -1.0, [3], [-0.5])]),
        EngineOutput(rid="a", finish_reason="stop", matched=0, hidden_states=PIXEL, token_ids_logprobs=PIXEL),
        EngineOutput(rid="a", finish_reason="stop", vector=PIXEL),
        EngineOutput(rid="a", prompt_tokens=9, cached_tokens=2, processed_tokens=5),
        EngineOutput(rid="a", finish_reason="length", expired=True),
        EngineOutput(
            rid="a",
            finish_reason="length",
            speculation=Speculation(drafted=2, accepted=1, rounds=1, accepted_by_depth=[1]),
        ),
        aborted("a", Failure("too many", "refusal", "max_tokens", "invalid_value")),
        aborted("a", Failure("NaN", "numerical")),
    ],
)
@pytest.mark.parametrize("decode", [wire.decode_output, decode_received])
def test_an_output_round_trips(output, decode):
    (row,) = wire.to_rows(decode(wire.encode_output(wire.to_batch([to_row(output)], wire.Load()))))
    assert from_row(row) == output


def test_a_received_batch_has_the_wires_columns_and_bytes():
    scores = [TokenScore(1, -1.0, [3], [-0.5])]
    outputs = [EngineOutput(rid="a", token_ids=[1], scores=scores, prompt_scores=scores), EngineOutput(rid="b")]
    frame = wire.encode_output(wire.to_batch(list(map(to_row, outputs)), wire.Load()))
    received = decode_received(frame)
    assert (received.__struct_fields__, wire.encode_output(received)) == (wire.OutputBatch.__struct_fields__, frame)
    assert wire.to_rows(received)[1].logprobs == ()


def test_normalized_stop_strings_replace_the_others():
    sent = message("a", [1], stop=["o"])
    sent.sampling_params = structs.replace(sent.sampling_params, stop_strs=["x", "y"], is_normalized=True)
    assert from_message(sent).stop == ["x", "y"]


@pytest.mark.parametrize("field", [{"return_hidden_states": True}, {"bootstrap_room": 0}])
def test_a_pooling_request_with_a_generation_field_is_refused(frontend, field):
    (row,) = frontend.send(structs.replace(to_message(PoolingRequest(rid="a", prompt_ids=[1])), **field))
    assert [row.finish_details["param"]] == list(field)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_new_tokens", -1),
        ("min_new_tokens", 9),
        ("temperature", math.nan),
        ("temperature", -1),
        ("temperature", math.inf),
        ("top_p", 0),
        ("top_k", -2),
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
def test_a_bad_field_is_refused_by_name(frontend, field, value):
    bad = message("a", [1, 2])
    structs.force_setattr(bad if hasattr(bad, field) else bad.sampling_params, field, value)
    (row,) = frontend.send(bad)
    assert (row.rid, row.finish_reason, row.finish_details["status_code"]) == ("a", "abort", 400)
    assert row.finish_details["param"].startswith(field)
    assert frontend.engine.idle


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
def test_extreme_values_are_served(frontend, sampling):
    sent = message("a", [1, 2], min_tokens=8)
    sent.sampling_params = structs.replace(sent.sampling_params, **sampling)
    assert frontend.send(sent)[0].completion_tokens == 8


def test_an_unexpected_error_in_a_conversion_ends_only_its_request(frontend, monkeypatch):
    frontend.step(message("a", [1], ignore_eos=True))
    monkeypatch.setattr("stoker.wire.engine_adapter.from_message", lambda *_: 1 / 0)
    assert [(row.rid, row.finish_reason) for row in frontend.send(message("b", [1]))] == [
        ("b", "abort"),
        ("a", "length"),
    ]


def test_a_processors_parameter_may_have_the_name_of_a_sampler_field():
    sent = structs.replace(FULL, sampler=FULL.sampler | {"bad_words": ["owl"]}, custom_params={"bad_words": [1]})
    assert from_message(wire.decode_input(wire.encode_input(to_message(sent)))) == sent
