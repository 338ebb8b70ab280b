"""What counts against the limit on waiting requests."""

import pytest

from stoker.engine_client import tracker as flights
from stoker.errors import EngineError
from stoker.wire.messages import IMAGE, GenerateRequest, MediaItem, MultimodalInputs, SamplingParams
from stoker.wire.tensors import Tensor


class Deaf:
    def on_row(self, row):
        pass


def add(queue, rids, *, pool=False, **fields):
    sampling = SamplingParams(custom_params={"pool": pool})
    queue.add([GenerateRequest(rid=rid, input_ids=[1], sampling_params=sampling, **fields) for rid in rids], Deaf())


def test_a_request_for_vectors_takes_one_place_and_each_choice_its_own():
    queue = flights.RequestTracker(3)
    add(queue, "abcde", pool=True)
    add(queue, "fg")
    with pytest.raises(EngineError, match="too many"):
        add(queue, "h", pool=True)


def test_waiting_pictures_fill_a_limited_queue_until_one_leaves(monkeypatch):
    monkeypatch.setattr(flights, "_FULL_BYTES", 150_000)
    tile = MediaItem(modality=IMAGE, feature=Tensor("uint8", [100_000], bytes(100_000)))
    queue, media = flights.RequestTracker(100), MultimodalInputs(mm_items=[tile])
    for rid in "ab":
        add(queue, rid, multimodal_inputs=media)
    with pytest.raises(EngineError, match="too many"):
        add(queue, "c", multimodal_inputs=media)
    queue.cancel(["a"])
    add(queue, "c", multimodal_inputs=media)
    queue.limit = None
    add(queue, "d", multimodal_inputs=media)
    assert len(queue) == 3
