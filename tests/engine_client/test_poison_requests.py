"""Which request is blamed when the engine crashes."""

import time
from types import SimpleNamespace

from msgspec.structs import replace

from stoker.engine_client.recovery import InflightRequest, RequestTracker
from stoker.engine_client.registry import EngineHandle
from stoker.protocol.engine import EngineInfo, EngineSpec
from stoker.protocol.output import EngineOutput
from tests.engine.driving import request


def new_engine():
    return EngineHandle(SimpleNamespace(rank=0), EngineSpec(info=EngineInfo()))


ENGINE = new_engine()


def tracking(*rids):
    """Returns a tracker with these requests, and the list that collects the ids of those that fail."""
    tracker = RequestTracker(lambda: None)
    failed = []
    for rid in rids:
        consumer = SimpleNamespace(on_output=lambda _output: None, fail=lambda _error, rid=rid: failed.append(rid))
        tracker.add([request(rid, [1])], consumer)
    return tracker, failed


def send(tracker, engine=ENGINE):
    due = tracker.unsent()
    for inflight in due:
        inflight.engine = engine
    return [inflight.rid for inflight in due]


def crash(tracker):
    ENGINE.joined_at = time.monotonic()  # It was restarted after the previous crash.
    tracker.on_crash(ENGINE)


def test_a_request_that_only_waits_in_the_queue_is_not_blamed():
    tracker, failed = tracking("decoding", "queued")
    for _ in range(2):
        send(tracker)
        tracker.deliver(EngineOutput(rid="decoding", token_ids=[1]), ENGINE)
        crash(tracker)
    assert (failed, send(tracker)) == ([], ["queued"])
    tracker.deliver(EngineOutput(rid="queued", token_ids=[1]), ENGINE)
    assert send(tracker) == ["decoding"]


def test_a_lone_request_fails_at_its_second_crash():
    tracker, failed = tracking("poison")
    for expected in ([], ["poison"]):
        send(tracker)
        crash(tracker)
        assert failed == expected


def test_finding_the_poison_request_ends_the_quarantine_of_the_others():
    tracker, failed = tracking("poison", "a", "b")
    for expected in (["poison", "a", "b"], ["poison", "a", "b"], ["poison"]):
        assert send(tracker) == expected
        crash(tracker)
    assert (failed, send(tracker)) == (["poison"], ["a", "b"])


def test_a_request_is_not_blamed_for_engines_that_died_together():
    tracker, failed = tracking("decoding")
    for engine in [new_engine() for _ in range(3)]:
        assert send(tracker, engine) == ["decoding"]
        tracker.on_crash(engine)
    assert not failed


def test_only_the_engine_that_holds_a_request_can_end_it():
    tracker, _ = tracking("decoding")
    send(tracker)
    tracker.deliver(EngineOutput(rid="decoding", finish_reason="stop"), new_engine())
    assert "decoding" in tracker


def test_a_resumed_request_scores_its_prompt_again_only_if_it_scores_fixed_ids():
    original = request("a", [9, 2], score_from=0)
    plain = InflightRequest(original, None, new_ids=[3]).resumed_request()
    assert (plain.prompt_ids, plain.output_ids, plain.logprobs.prompt_start) == ([9, 2], [3], -1)
    with_fixed_ids = replace(original, logprobs=original.logprobs._replace(token_ids=[5]))
    assert InflightRequest(with_fixed_ids, None, new_ids=[3]).resumed_request().logprobs.prompt_start == 0
