"""Who is blamed when the engine crashes."""

from types import SimpleNamespace

from stoker.generation.flights import Flights
from stoker.wire.rows import Row
from tests.engine.driving import request


def holding(*rids):
    flights, failed = Flights(None), []
    for rid in rids:
        listener = SimpleNamespace(on_row=lambda _row: None, fail=lambda _error, rid=rid: failed.append(rid))
        flights.add([request(rid, [1])], listener)
    return flights, failed


def send(flights):
    return [one.rid for one in flights.take_unsent()]


def test_a_request_that_only_waits_in_the_queue_is_not_blamed():
    flights, failed = holding("stream", "queued")
    for _ in range(2):
        send(flights)
        flights.deliver(Row(rid="stream", token_ids=[1]))
        flights.note_crash()
    assert (failed, send(flights)) == ([], ["queued"])
    flights.deliver(Row(rid="queued", token_ids=[1]))
    assert send(flights) == ["stream"]


def test_a_lone_request_fails_at_its_second_crash():
    flights, failed = holding("poison")
    for expected in ([], ["poison"]):
        send(flights)
        flights.note_crash()
        assert failed == expected


def test_finding_the_culprit_clears_the_other_suspects():
    flights, failed = holding("poison", "a", "b")
    for expected in (["poison", "a", "b"], ["poison", "a", "b"], ["poison"]):
        assert send(flights) == expected
        flights.note_crash()
    assert (failed, send(flights)) == (["poison"], ["a", "b"])
