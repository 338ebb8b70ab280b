import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from stoker import wire

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)

uint64s = st.integers(0, 2**64 - 1)
ids = st.lists(st.integers(0, 2**31), max_size=5)
floats = st.floats(allow_nan=False)
tensors = st.integers(0, 80).map(lambda size: wire.Tensor.of(np.arange(2 * size, dtype=np.float32).reshape(2, size)))
items = st.builds(wire.MediaItem, modality=st.just(1), hash=uint64s, feature=tensors, offsets=st.just([(0, 3)]))
requests = st.builds(
    wire.GenerateRequest,
    rid=st.text(),
    input_ids=ids,
    sampling_params=st.builds(
        wire.SamplingParams, temperature=floats, seed=uint64s, stop=st.text(), n=st.integers(0, 9)
    ),
    token_ids_logprob=st.none() | ids,
    input_embeds=st.none() | st.lists(st.lists(floats, max_size=2), max_size=2),
    session_params=st.none() | st.builds(wire.SessionParams, id=st.text(), offset=st.integers(0, 99)),
    bootstrap_room=uint64s,
    multimodal_inputs=st.none() | st.builds(wire.MultimodalInputs, mm_items=st.lists(items, max_size=3)),
    data_parallel_rank=st.integers(0, 9),
)
rows = st.builds(wire.Row, rid=st.text(), token_ids=ids, logprobs=st.lists(floats), verify_rounds=st.integers(0, 9))


@quick
@given(requests)
def test_a_request_round_trips(request_):
    assert wire.decode_input(wire.encode_input(request_)) == request_


@quick
@given(requests, st.integers(6, 25), st.integers(0, 29))
def test_a_short_array_takes_defaults_and_a_long_one_has_its_extra_fields_ignored(request_, length, sampling_length):
    kind, payload, *frames = wire.encode_input(request_)
    array = msgpack.decode(payload)
    longer = [*array[:5], [*array[5], "new"], *array[6:], {"new": 1}]
    assert wire.decode_input([kind, msgpack.encode(longer), *frames]) == request_

    def first(message, count):
        return dict(list(msgspec.structs.asdict(message).items())[:count])

    params = wire.SamplingParams(**first(request_.sampling_params, sampling_length))
    shorter = [*array[:5], array[5][:sampling_length], *array[6:length]]
    expected = wire.GenerateRequest(**first(request_, length - 1) | {"sampling_params": params})
    assert wire.decode_input([kind, msgpack.encode(shorter), *frames]) == expected


@quick
@given(st.lists(rows, min_size=1, max_size=3))
def test_rows_round_trip_through_older_and_newer_batch_formats(sent):
    columns = msgpack.decode(wire.encode_output(wire.to_batch(sent, wire.Load())))
    assert len(columns) == 23
    older = [msgspec.structs.replace(row, verify_rounds=0) for row in sent]
    for form, expected in ((columns, sent), ([*columns, 1], sent), (columns[:9], older), (columns[:14], older)):
        assert wire.to_rows(wire.decode_output(msgpack.encode(form))) == expected


@settings(quick, max_examples=150)
@given(requests, st.randoms(use_true_random=True))
def test_a_damaged_request_decodes_or_is_refused_with_its_id(request_, random):
    kind, payload, *frames = wire.encode_input(request_)
    start = len(msgpack.encode(["TokenizedGenerateReqInput", request_.rid])) + 2
    at = random.randrange(start, len(payload))
    for damaged in (payload[:at], payload[:at] + random.randbytes(1) + payload[at + 1 :]):
        try:
            rid = wire.decode_input([kind, damaged, *frames]).rid
        except wire.UndecodableError as error:
            rid = error.rid
        assert rid == request_.rid


@pytest.mark.parametrize(
    "tensor",
    [
        ["uint8", [1], msgpack.Ext(1, b"x")],
        ["uint8", [1], msgpack.Ext(2, b"x")],
        ["object", [1], msgpack.Ext(3, bytes(8))],
        ["float32", [2], msgpack.Ext(3, bytes(4))],
        ["uint8", [-1, -1], msgpack.Ext(3, b"x")],
        ["uint8", [1], 0],
        ["uint8", [1], 2],
    ],
)
def test_a_pickle_or_a_tensor_of_the_wrong_size_is_refused(tensor):
    array = ["TokenizedGenerateReqInput", "a", None, None, [1], []]
    array += msgpack.decode(wire.encode_input(wire.decode_input([b"\0", msgpack.encode(array)]))[1])[6:22]
    with pytest.raises(wire.UndecodableError) as raised:
        wire.decode_input([b"\0", msgpack.encode([*array, [[[1, None, None, None, tensor]]]]), b"x"])
    assert raised.value.rid == "a"


def test_bfloat16_is_widened():
    assert wire.Tensor("bfloat16", [2], bytes([0xC0, 0x3F, 0x00, 0xC0])).floats().tolist() == [1.5, -2]
