"""An engine that is not Stoker's, written from the wire's description with none of Stoker's code."""

import threading

import zmq
from msgspec import msgpack

REGISTRATION = {
    "max_model_len": 512,
    "num_gpu_blocks": 64,
    "prefix_granularity": 16,
    "dtype": "bfloat16",
    "vllm_version": "other-1",
    "world_size": 1,
    "data_parallel_size": 1,
    "instance_id": "/models/tiny",
}


class ForeignEngine:
    """The test reads this engine's inputs and scripts its outputs."""

    def __init__(self, address, index=0, **registration):
        self.index = index
        self._context = zmq.Context()
        self._context.rcvtimeo = 60_000
        self._context.linger = 1000
        self.ready = threading.Thread(target=self._handshake, args=(address, REGISTRATION | registration))
        self.ready.start()

    def _handshake(self, address, registration):
        with self._connect(address) as handshake:
            greeting = {"local": True, "headless": True, "parallel_config_hash": None}
            handshake.send(msgpack.encode({"status": "HELLO", **greeting}))
            self.addresses = msgpack.decode(handshake.recv())["addresses"]
            handshake.send(msgpack.encode({"status": "READY", **greeting}))
        self._input = self._connect(self.addresses["inputs"][0])
        self._input.send(msgpack.encode(registration))
        self._output = self._context.socket(zmq.PUSH)
        self._output.connect(self.addresses["outputs"][0])

    def _connect(self, address):
        socket = self._context.socket(zmq.DEALER)
        socket.identity = self.index.to_bytes(2, "little")
        socket.connect(address)
        return socket

    def read(self, kind=b"\x00"):
        self.ready.join()
        received, payload = self._input.recv_multipart()
        assert received == kind
        return msgpack.decode(payload)

    def has_input(self):
        self.ready.join()
        return bool(self._input.poll(0))

    def send(self, frame):
        self.ready.join()
        self._output.send(frame)

    def send_output(self, rid, tokens, reason="", total=None):
        """Sends one output, in a batch that has only the required columns."""
        columns = [rid, tokens, reason, 1, len(tokens) if total is None else total, 0, [], []]
        self.send(msgpack.encode(["BatchTokenIDOutSlim", *([value] for value in columns)]))

    def close(self):
        self.ready.join()
        self._context.destroy()
