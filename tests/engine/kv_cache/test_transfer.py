"""KV transfer from a prefill engine to a decode engine, over a real socket."""

import socket
import threading
import time

import pytest
from msgspec.structs import replace

from stoker.engine.disagg import Disaggregation
from stoker.engine.engine import Engine
from stoker.engine.kv_cache import transfer
from stoker.protocol.request import KVTransfer
from tests.engine.driving import request, run_one
from tests.engine.fake_runtime import BLOCK, FakeRuntime, both_cache_kinds, prompt

FINGERPRINT = "m" * 32
REQUEST = request("a", prompt(1, 43), ignore_eos=True)


def engine(can_truncate=True, server=None, fingerprint=FINGERPRINT):
    return Engine(FakeRuntime(can_truncate=can_truncate), frozenset({0}), disagg=Disaggregation(fingerprint, server))


def with_transfer(port, one=REQUEST):
    return replace(one, kv_transfer=KVTransfer("127.0.0.1", port, 2**64 - 1))


def prefilled_locally(decoder):
    return decoder.state().computed_tokens - (REQUEST.max_tokens - 1)


@pytest.fixture
def server():
    with transfer.KVTransferServer("127.0.0.1", 0, FINGERPRINT) as server:
        server.request = with_transfer(server.server_address[1])
        yield server
        threading.Thread(target=server.shutdown).start()


@both_cache_kinds
@pytest.mark.parametrize("decoder_first", [False, True])
def test_the_bits_match_a_single_engine_and_at_most_one_block_is_recomputed(server, can_truncate, decoder_first):
    prefiller = engine(can_truncate, server)
    decoder = engine(can_truncate)
    run_one(decoder, request("known", REQUEST.prompt_ids[:9], 0))
    computed = decoder.state().computed_tokens
    prefilling = threading.Timer(0.05 * decoder_first, run_one, (prefiller, server.request))
    prefilling.start()
    prefilling.join(0 if decoder_first else None)
    outcome = run_one(decoder, server.request)
    assert outcome == run_one(engine(can_truncate), REQUEST)
    assert prefilled_locally(decoder) - computed <= BLOCK
    assert (outcome.cached, decoder.state().hit_tokens["transfer"], len(server._transfers)) == (8, 32, 0)
    assert prefiller.state().computed_tokens == 43


@both_cache_kinds
@pytest.mark.parametrize("fault", ["cut", "flipped"])
def test_the_decode_engine_prefills_the_rest_of_a_damaged_transfer(server, can_truncate, fault):
    run_one(engine(can_truncate, server), server.request)

    def relay(listener):
        with listener.accept()[0] as client, socket.create_connection(server.server_address) as upstream:
            upstream.sendall(client.recv(12))
            data = upstream.makefile("rb").read()
            at = len(data) // 2 - 1
            client.sendall(data[:at] if fault == "cut" else data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,)).start()
        decoder = engine(can_truncate)
        assert run_one(decoder, with_transfer(listener.getsockname()[1])) == run_one(engine(can_truncate), REQUEST)
    assert prefilled_locally(decoder) == (43 - 16 if can_truncate else 43)


@pytest.mark.parametrize("fault", ["no engine", "no transfer", "aborted", "other model"])
def test_the_decode_engine_prefills_everything_after_a_lost_transfer(server, fault, monkeypatch, caplog):
    monkeypatch.setattr(transfer, "_OPEN_TIMEOUT", 0.05)
    prefiller = engine(server=server)
    decoder = engine(fingerprint="o" * 32 if fault == "other model" else FINGERPRINT)
    if fault == "aborted":
        prefiller.add(server.request)
        prefiller.abort(["a"])
    if fault == "other model":
        run_one(prefiller, server.request)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        sent = with_transfer(not_listening.getsockname()[1]) if fault == "no engine" else server.request
        assert run_one(decoder, sent) == run_one(engine(), REQUEST)
    assert prefilled_locally(decoder) == 43
    assert "prefilled here" in caplog.text


def test_a_request_that_waits_for_its_blocks_can_be_aborted(server):
    engine(server=server).add(server.request)
    decoder = engine()
    decoder.add(server.request)
    assert (decoder.step(), decoder.blocked) == ([], True)
    assert [output.finish_reason for output in decoder.abort(["a"])] == ["abort"]
    assert decoder.idle


def test_an_abandoned_transfer_expires(server, monkeypatch):
    run_one(engine(server=server), server.request)
    server.service_actions()
    assert len(server._transfers) == 1
    monkeypatch.setattr(transfer, "_FETCH_TIMEOUT", 0)
    time.sleep(0.001)
    server.service_actions()
    assert len(server._transfers) == 0
