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


def holding(*rids):
    tracker, failed = RequestTracker(lambda: None), []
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
    tracker, failed = holding("stream", "queued")
    for _ in range(2):
        send(tracker)
        tracker.deliver(EngineOutput(rid="stream", token_ids=[1]), ENGINE)
        crash(tracker)
    assert (failed, send(tracker)) == ([], ["queued"])
    tracker.deliver(EngineOutput(rid="queued", token_ids=[1]), ENGINE)
    assert send(tracker) == ["stream"]


def test_a_lone_request_fails_at_its_second_crash():
    tracker, failed = holding("poison")
    for expected in ([], ["poison"]):
        send(tracker)
        crash(tracker)
        assert failed == expected


def test_finding_the_poison_request_ends_the_quarantine_of_the_others():
    tracker, failed = holding("poison", "a", "b")
    for expected in (["poison", "a", "b"], ["poison", "a", "b"], ["poison"]):
        assert send(tracker) == expected
        crash(tracker)
    assert (failed, send(tracker)) == (["poison"], ["a", "b"])


def test_a_request_is_not_blamed_for_engines_that_died_together():
    tracker, failed = holding("stream")
    for engine in [new_engine() for _ in range(3)]:
        assert send(tracker, engine) == ["stream"]
        tracker.on_crash(engine)
    assert not failed


def test_only_the_engine_that_holds_a_request_can_end_it():
    tracker, _ = holding("stream")
    send(tracker)
    tracker.deliver(EngineOutput(rid="stream", finish_reason="stop"), new_engine())
    assert "stream" in tracker


def test_a_resumed_request_scores_its_prompt_again_only_for_its_final_output():
    asked = request("a", [9, 2], score_from=0)
    plain = InflightRequest(asked, None, new_ids=[3]).resumed_request()
    assert (plain.prompt_ids, plain.output_ids, plain.logprobs.prompt_start) == ([9, 2], [3], -1)
    with_fixed_ids = replace(asked, logprobs=asked.logprobs._replace(token_ids=[5]))
    assert InflightRequest(with_fixed_ids, None, new_ids=[3]).resumed_request().logprobs.prompt_start == 0
