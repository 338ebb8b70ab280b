"""One engine prefills and another decodes, over a real socket."""

import socket
import threading
import time

import pytest
from msgspec.structs import replace

from stoker.engine.disagg import Split
from stoker.engine.engine import Engine
from stoker.engine.kv_cache import transfer
from tests.engine.driving import request, run_one
from tests.engine.fake_runtime import BLOCK, FakeRuntime, either_kind, prompt

MODEL = "m" * 32
ONE = request("a", prompt(1, 43), ignore_eos=True)


def engine(can_truncate=True, rooms=None, model=MODEL):
    return Engine(FakeRuntime(can_truncate=can_truncate), frozenset({0}), split=Split(model, rooms))


def meeting(port, one=ONE):
    return replace(one, bootstrap_host="127.0.0.1", bootstrap_port=port, bootstrap_room=2**64 - 1)


def prefilled_here(decoder):
    return decoder.state().computed_tokens - 7


@pytest.fixture
def rooms():
    with transfer.KVTransferServer("127.0.0.1", 0, MODEL) as rooms:
        rooms.request = meeting(rooms.server_address[1])
        yield rooms
        threading.Thread(target=rooms.shutdown).start()


@either_kind
@pytest.mark.parametrize("decoder_first", [False, True])
def test_the_bits_are_those_of_one_engine_and_at_most_a_page_is_recomputed(rooms, can_truncate, decoder_first):
    prefiller, decoder = engine(can_truncate, rooms), engine(can_truncate)
    run_one(decoder, request("known", ONE.input_ids[:9], 0))
    computed = decoder.state().computed_tokens
    prefilling = threading.Timer(0.05 * decoder_first, run_one, (prefiller, rooms.request))
    prefilling.start()
    prefilling.join(0 if decoder_first else None)
    outcome = run_one(decoder, rooms.request)
    assert outcome == run_one(engine(can_truncate), ONE)
    assert prefilled_here(decoder) - computed <= BLOCK
    assert (outcome.cached, decoder.state().hit_tokens["transfer"], len(rooms)) == (8, 32, 0)
    assert prefiller.state().computed_tokens == 43


@either_kind
@pytest.mark.parametrize("fault", ["cut", "flipped"])
def test_a_damaged_transfer_is_finished_here(rooms, can_truncate, fault):
    run_one(engine(can_truncate, rooms), rooms.request)

    def relay(listener):
        with listener.accept()[0] as client, socket.create_connection(rooms.server_address) as upstream:
            upstream.sendall(client.recv(12))
            data = upstream.makefile("rb").read()
            at = len(data) // 2 - 1
            client.sendall(data[:at] if fault == "cut" else data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,)).start()
        decoder = engine(can_truncate)
        assert run_one(decoder, meeting(listener.getsockname()[1])) == run_one(engine(can_truncate), ONE)
    assert prefilled_here(decoder) == (43 - 16 if can_truncate else 43)


@pytest.mark.parametrize("fault", ["no engine", "no room", "aborted", "other model"])
def test_a_lost_transfer_is_prefilled_here(rooms, fault, monkeypatch, caplog):
    monkeypatch.setattr(transfer, "_OPENING_SECONDS", 0.05)
    prefiller, decoder = engine(rooms=rooms), engine(model="o" * 32 if fault == "other model" else MODEL)
    if fault == "aborted":
        prefiller.add(rooms.request)
        prefiller.abort(["a"])
    if fault == "other model":
        run_one(prefiller, rooms.request)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        sent = meeting(deaf.getsockname()[1]) if fault == "no engine" else rooms.request
        assert run_one(decoder, sent) == run_one(engine(), ONE)
    assert prefilled_here(decoder) == 43
    assert "prefilled here" in caplog.text


def test_an_abort_reaches_a_request_that_waits_for_its_pages(rooms):
    engine(rooms=rooms).add(rooms.request)
    decoder = engine()
    decoder.add(rooms.request)
    assert (decoder.step(), decoder.only_waiting) == ([], True)
    assert [row.finish_reason for row in decoder.abort(["a"])] == ["abort"]
    assert decoder.idle


def test_an_abandoned_room_expires(rooms, monkeypatch):
    run_one(engine(rooms=rooms), rooms.request)
    rooms.service_actions()
    assert len(rooms) == 1
    monkeypatch.setattr(transfer, "_ROOM_SECONDS", 0)
    time.sleep(0.001)
    rooms.service_actions()
    assert len(rooms) == 0
