"""Who is blamed when the engine crashes."""

import time
from types import SimpleNamespace

from msgspec.structs import replace

from stoker.engine_client.tracker import InflightRequest, RequestTracker
from stoker.wire.rows import Row
from tests.engine.driving import request

ENGINE = "engine"


def holding(*rids):
    flights, failed = RequestTracker(None), []
    for rid in rids:
        listener = SimpleNamespace(on_row=lambda _row: None, fail=lambda _error, rid=rid: failed.append(rid))
        flights.add([request(rid, [1])], listener)
    return flights, failed


def send(flights, engine=ENGINE):
    due = flights.unsent()
    for flight in due:
        flight.engine = engine
    return [flight.rid for flight in due]


def crash(flights):
    flights.note_crash(ENGINE, time.monotonic())


def test_a_request_that_only_waits_in_the_queue_is_not_blamed():
    flights, failed = holding("stream", "queued")
    for _ in range(2):
        send(flights)
        flights.deliver(Row(rid="stream", token_ids=[1]), ENGINE)
        crash(flights)
    assert (failed, send(flights)) == ([], ["queued"])
    flights.deliver(Row(rid="queued", token_ids=[1]), ENGINE)
    assert send(flights) == ["stream"]


def test_a_lone_request_fails_at_its_second_crash():
    flights, failed = holding("poison")
    for expected in ([], ["poison"]):
        send(flights)
        crash(flights)
        assert failed == expected


def test_finding_the_culprit_clears_the_other_suspects():
    flights, failed = holding("poison", "a", "b")
    for expected in (["poison", "a", "b"], ["poison", "a", "b"], ["poison"]):
        assert send(flights) == expected
        crash(flights)
    assert (failed, send(flights)) == (["poison"], ["a", "b"])


def test_a_request_is_not_blamed_for_engines_that_died_together():
    (flights, failed), joined = holding("stream"), time.monotonic()
    for engine in ("first", "second", "third"):
        assert send(flights, engine) == ["stream"]
        flights.note_crash(engine, joined)
    assert not failed


def test_only_the_engine_that_holds_a_request_can_end_it():
    flights, _ = holding("stream")
    send(flights)
    flights.deliver(Row(rid="stream", finish_reason="stop"), "another")
    assert "stream" in flights


def test_a_resumed_request_keeps_what_its_final_row_reports():
    asked = replace(request("a", [1_000_001, 2], score_from=0), input_ids_unpadded=[9, 2])
    plain = InflightRequest("a", asked, None, output=[3]).resumption()
    assert (plain.input_ids_unpadded, plain.logprob_start_len) == ([9, 2, 3], -1)
    assert (
        InflightRequest("a", replace(asked, token_ids_logprob=[5]), None, output=[3]).resumption().logprob_start_len
        == 0
    )
