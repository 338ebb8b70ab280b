"""A frame becomes a value of the protocol's types, or is refused with the documented error."""

from contextlib import suppress

import msgspec
import numpy as np
from msgspec import msgpack

from stoker.errors import RequestError
from stoker.protocol.output import EngineOutput, Failure, Speculation, TokenScore, aborted
from stoker.protocol.request import ImageTiles, PoolingRequest
from stoker.wire import codec, messages
from stoker.wire.outputs import from_row, to_row
from stoker.wire.requests import from_message, to_message
from tests.engine.driving import request
from tests.fuzz.target import Target
from tests.released.messages import INPUTS, OUTPUTS

WORDS = [b"float32", b"bfloat16", b"<f2", b"(2,)f4", b"f4,f4", b"abort", b"stop", b"length", b"\xdc", b"\xdd", b"\xdf"]
_VALUES = np.ones((1, 3, 1, 2), np.float32)


def engine_input(folder):
    requests = [
        request("a", [1, 2, 3], logit_bias={1: 2.0}, stop=["b"], regex="c", temperature=0.5),
        request("a", [1, 2, 3], images=[ImageTiles(4, [(1, 1)], _VALUES)], output_ids=[5]),
        PoolingRequest(rid="a", prompt_ids=[1, 2]),
    ]

    def check(data):
        for kind in (messages.ADD, messages.ABORT, messages.CONTROL):
            with suppress(codec.UndecodableError, RequestError):
                if isinstance(message := codec.decode_input([kind, data, bytes(256)]), messages.GenerateRequest):
                    from_message(message)

    seeds = [codec.encode_input(message)[1] for message in (*INPUTS.values(), *map(to_message, requests))]
    return Target(check, seeds, WORDS, msgpack)


def engine_output(folder):
    speculation = Speculation(drafted=2, accepted=1, rounds=1, accepted_by_depth=[1])
    scores = [TokenScore(1, -0.5, [1], [-0.5])]
    outputs = [
        EngineOutput(rid="a", token_ids=[1], scores=scores, finish_reason="stop", matched=1, speculation=speculation),
        EngineOutput(rid="a", prompt_scores=scores, finish_reason="length", vector=_VALUES.ravel()),
        aborted("a", Failure("prompt_ids is empty", "refusal", "prompt_ids", "invalid_value")),
    ]

    def check(data):
        with suppress(codec.UndecodableError):  # The public decoder has a schema of its own.
            codec.decode_output(data)
        try:
            message = codec.decode_received(data)
            rows = messages.to_rows(message) if isinstance(message, messages.OutputBatch) else []
        except ValueError:
            return
        for output in map(from_row, rows):
            assert isinstance(output.matched, int | str | None)
            if output.failure:
                msgspec.convert(tuple(output.failure), tuple[str, str, str | None, str | None])
            assert not output.scores or len(output.scores) >= len(output.token_ids)
            for score in (*output.scores, *output.prompt_scores):
                assert isinstance(score.logprob, float | None)
                assert len(score.top_ids or ()) == len(score.top_logprobs or ())

    batches = [messages.to_batch([to_row(output)], messages.Load()) for output in outputs]
    return Target(check, list(map(codec.encode_output, (*OUTPUTS.values(), *batches))), WORDS, msgpack)
