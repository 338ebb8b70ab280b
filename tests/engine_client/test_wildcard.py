"""Listening on a wildcard address, inside a network namespace that has only loopback."""

import socket
from contextlib import closing

from stoker.wire.frontend_link import HandshakeSocket
from tests.engine_client.foreign import ForeignEngine
from tests.isolation import run_isolated


def connect_to_a_wildcard():
    handshake = HandshakeSocket("tcp://*:0")
    with closing(handshake), closing(ForeignEngine(handshake.address.replace("0.0.0.0", "127.0.0.9"))) as engine:
        interrupt, _other_end = socket.socketpair()
        with closing(handshake.accept(interrupt.fileno())) as connection:
            connection.read_spec(lambda: None)
    assert [engine.addresses[key][0].rpartition(":")[0] for key in ("inputs", "outputs")] == ["tcp://127.0.0.9"] * 2


def test_an_engine_gets_sockets_on_the_address_that_it_connected_to():
    run_isolated("tests.engine_client.test_wildcard", "connect_to_a_wildcard")
