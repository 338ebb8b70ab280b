"""The bookkeeping that the onnx and mlx runtimes share, under a model that only remembers its tokens."""

import random

import numpy as np
import pytest

from stoker.runtimes.base import Capabilities, Span
from stoker.runtimes.buffer_runtime import BufferRuntime
from stoker.runtimes.buffers import Layout, Shape


class Echo(BufferRuntime):
    """Its recurrent state is the sum of its tokens."""

    def __init__(self, recurrent, tokens=2048):
        layout = Layout([Shape((1, 2, 1, 8), np.int32, 4)], [Shape((1, 64), np.int32, 4)] * recurrent)
        sizes = {"vocab_size": 1, "context": 700, "memory": tokens * 64, "block_tokens": 32}
        super().__init__(layout, Capabilities(can_truncate=not recurrent, **sizes))

    def _run(self, spans):
        for state, tokens, *_ in spans:
            end = state.length + len(tokens)
            state.buffer.tensors[0][0, 1, state.length : end, 0] = tokens
            self._advance(state, end, [total + sum(tokens) for total in self._recurrent(state)])
        return np.zeros((0, 1), np.float32)

    def _zeros(self, shape):
        return np.zeros(shape.dims, shape.dtype)

    def _to_bytes(self, tensor):
        return tensor.tobytes()

    def _from_bytes(self, data, shape):
        return np.frombuffer(data, shape.dtype).reshape(shape.dims)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_states_keep_their_tokens_within_the_memory(recurrent, seed):
    pool, chance, states, refusals = Echo(recurrent), random.Random(seed), {}, 0
    for _ in range(600):
        if not states or chance.random() < 0.05:
            states[pool.new_state()] = []
        state, tokens = chance.choice(list(states.items()))
        earlier = pool.resumable(state, max(0, len(tokens) - chance.choice([0, 0, 2, 90])))
        match chance.choice(["grow"] * 4 + ["share", "truncate", "copy", "free", "free"][: 4 + (len(states) > 12)]):
            case "grow" if len(tokens) < 600:
                new = [chance.randrange(1000) for _ in range(chance.choice([1, 4, 100]))]
                if pool.reserve(state, len(tokens) + len(new)):
                    pool.step([Span(state, new, 0, num_draft_tokens=3 if len(new) == 4 else 0)])
                    tokens += new
                else:
                    refusals += 1
            case "share":
                states[pool.share(state, earlier)] = tokens[:earlier]
            case "truncate":
                pool.truncate(state, earlier)
                del tokens[earlier:]
            case "copy" if tokens and pool.reserve(copy := pool.new_state(), len(tokens)):
                pool.import_state(copy, len(tokens), pool.export_state(state, 0))
                states[copy] = list(tokens)
            case "free" if len(states) > 8:
                pool.free(state)
                del states[state]
        for state, tokens in filter(lambda pair: pair[1], states.items()):
            assert state.buffer.tensors[0][0, 1, : state.length, 0].tolist() == tokens
            assert not recurrent or state.snapshot.tensors[0][0, 0] == sum(tokens[: state.snapshot.length])
        held = sum(buffer.tensors[0].nbytes for buffer in {state.buffer for state in states} if buffer.capacity)
        held += 256 * len({state.snapshot for state in states} - {None})
        assert pool.claimed <= held == pool.allocated <= pool.capabilities.memory
    for state in states:
        pool.free(state)
    assert (pool.claimed, pool.allocated, refusals > 0) == (0, 0, True)


def test_a_conversation_goes_on_in_its_buffer_and_a_second_branch_gets_a_copy():
    pool = Echo(recurrent=False)
    pool.step([Span(turn := pool.new_state(), [1] * 70, 0)])
    cached = pool.share(turn, 64)
    pool.free(turn)
    first, second = pool.share(cached, 64), pool.share(cached, 64)
    assert pool.reserve(first, 96)
    assert pool.claimed == pool.cost(96)
    assert pool.reserve(second, 96)
    assert pool.claimed == 2 * pool.cost(96)
