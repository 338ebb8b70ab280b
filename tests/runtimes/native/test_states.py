import numpy as np
import pytest

from tests.checkpoints import write_tiny
from tests.oracle import TINY_TOKENS
from tests.runtimes.forward import forward, load

TOKENS = TINY_TOKENS[:100]


@pytest.fixture(params=[8, 16])
def kv_bits(request):
    return request.param


@pytest.fixture
def runtime(tmp_path, kv_bits):
    block_bytes = load(write_tiny(tmp_path), kv_bits=kv_bits).cost(32)
    return load(tmp_path, kv_bits=kv_bits, kv_memory=16 * block_bytes)


@pytest.fixture
def whole(runtime):
    logits = forward(runtime, TOKENS, state := runtime.new_state())
    runtime.free(state)
    return logits


@pytest.mark.parametrize("length", [0, 1, 32, 45, 70])
def test_a_shared_prefix_and_its_source_are_independent(runtime, whole, length):
    forward(runtime, TOKENS[:70], source := runtime.new_state())
    branch, idle = runtime.share(source, length), runtime.share(source, length)
    forward(runtime, [7] * 20, branch, length)
    np.testing.assert_array_equal(forward(runtime, TOKENS[70:], source, 70), whole[70:])
    runtime.truncate(source, length // 2)
    forward(runtime, [8] * 60, source, length // 2)
    np.testing.assert_array_equal(forward(runtime, TOKENS[length:], idle, length), whole[length:])
    for state in (source, branch, idle):
        runtime.free(state)
    assert runtime.pool.free_blocks == 16


def test_a_truncated_state_frees_and_ignores_its_tail(runtime, whole):
    forward(runtime, TOKENS[:40] + [9] * 50, state := runtime.new_state())
    runtime.truncate(state, runtime.resumable_length(state, 40))
    assert runtime.pool.free_blocks == 14
    np.testing.assert_array_equal(forward(runtime, TOKENS[40:], state, 40), whole[40:])


def test_an_export_continues_in_another_runtime(runtime, whole, tmp_path, kv_bits):
    forward(runtime, TOKENS[:80], source := runtime.new_state())
    other = load(tmp_path, kv_bits=kv_bits)
    forward(other, TOKENS[:32], state := other.new_state())
    assert other.reserve(state, 80)
    other.import_state(state, 80, runtime.export_state(source, 32))
    np.testing.assert_array_equal(forward(other, TOKENS[80:], state, 80), whole[80:])


def test_a_failed_reservation_takes_nothing(runtime):
    assert not runtime.reserve(runtime.new_state(), 16 * 32 + 1)
    assert runtime.pool.free_blocks == 16
