"""What counts against the limit on waiting requests."""

from types import SimpleNamespace

import numpy as np
import pytest

from stoker.engine_client import recovery
from stoker.errors import EngineError
from stoker.protocol.request import GenerationRequest, ImageTiles, PoolingRequest


def limited_to(limit):
    tracker = recovery.RequestTracker(lambda: None)
    tracker.limit = limit
    return tracker


def add(tracker, rids, kind=GenerationRequest, **fields):
    consumer = SimpleNamespace(on_output=lambda _output: None)
    tracker.add([kind(rid=rid, prompt_ids=[1], **fields) for rid in rids], consumer)


def test_a_pooling_call_counts_once_and_each_choice_counts_separately():
    tracker = limited_to(3)
    add(tracker, "abcde", PoolingRequest)
    tracker.check_room()
    add(tracker, "fg")
    for attempt in (tracker.check_room, lambda: add(tracker, "h", PoolingRequest)):
        with pytest.raises(EngineError, match="too many"):
            attempt()


def test_image_bytes_count_against_a_limited_queue(monkeypatch):
    monkeypatch.setattr(recovery, "_MAX_QUEUE_BYTES", 150_000)
    tracker = limited_to(100)
    images = [ImageTiles(0, [], np.zeros(25_000, np.float32))]
    for rid in "ab":
        add(tracker, rid, images=images)
    with pytest.raises(EngineError, match="too many"):
        add(tracker, "c", images=images)
    tracker.cancel(["a"])
    add(tracker, "c", images=images)
    tracker.limit = None
    add(tracker, "d", images=images)
    assert len(tracker) == 3
