"""Checks the interface of `runtimes/base.py` on every runtime."""

import random

import numpy as np
import pytest

from stoker.block_files import BLOCK_TOKENS as BLOCK
from stoker.runtimes.base import Span
from tests import oracle
from tests.runtimes.native.families import oracle as families

TOKENS = oracle.TINY_TOKENS[:120]


def feed(runtime, state, start, tokens):
    """Returns the logits after each of `tokens`, which follow the state's `start` tokens."""
    assert runtime.reserve(state, start + len(tokens))
    size = runtime.capabilities.max_span_tokens
    parts = [tokens[at : at + size] for at in range(0, len(tokens), size)]
    return np.concatenate([runtime.step([Span(state, part, len(part))]).copy() for part in parts])


def logits_alone(runtime, tokens):
    logits = feed(runtime, state := runtime.new_state(), 0, tokens)
    runtime.free(state)
    return logits


def fill(runtime):
    """Reserves states of 128 tokens until memory runs out."""
    states = []
    while runtime.reserve(state := runtime.new_state(), 128):
        states.append(state)
        assert len(states) < 100
    runtime.free(state)
    return states


def free_capacity(runtime):
    states = fill(runtime)
    for state in states:
        runtime.free(state)
    return len(states)


@pytest.fixture(scope="session")
def expected_logits(roomy):
    return logits_alone(roomy, TOKENS)


def test_capabilities_are_consistent(model, roomy):
    capabilities = roomy.capabilities
    assert (capabilities.runtime, capabilities.block_tokens, capabilities.context) == (model.runtime, BLOCK, 512)
    assert capabilities.exact == (model.subject.drift == 0)
    assert len(capabilities.fingerprint) == 32
    assert 0 <= roomy.cost(0) < roomy.cost(BLOCK) < roomy.cost(512) <= capabilities.memory


def test_logits_match_transformers(model, roomy):
    if (name := model.subject.reference) in oracle.TINY_VARIANTS:
        ours, expected = logits_alone(roomy, oracle.TINY_TOKENS)[oracle.TINY_POSITIONS], np.load(oracle.EXPECTED)[name]
    else:
        ours = logits_alone(roomy, families.TOKENS)[families.POSITIONS, : families.COLUMNS]
        expected = families.recorded(name)["logits"]
    assert np.abs(ours - expected).mean() < model.subject.tolerance


def test_a_batch_gives_what_each_sequence_gets_alone(model, roomy):
    rng = random.Random(0)
    texts = [rng.choices(range(3, 200), k=70) for _ in range(4)]
    expected = [logits_alone(roomy, text) for text in texts]
    states, lengths = [roomy.new_state() for _ in texts], [0] * len(texts)
    for sizes in [(30, 1, 7, 33), (1, 40, 1, 1), (1, 1, 1, 1), (1, 1, 0, 1), (5, 1, 20, 2), (1, 1, 1, 1)]:
        spans, wanted = [], []
        for index in rng.sample(range(4), 4):
            if size := sizes[index]:
                end = lengths[index] = lengths[index] + size
                rows = 1 if size == 1 else rng.choice([0, 1, size])
                assert roomy.reserve(states[index], end)
                spans.append(Span(states[index], texts[index][end - size : end], rows))
                wanted.append(expected[index][end - rows : end])
        model.assert_close(roomy.step(spans), np.concatenate(wanted))
    for state in states:
        roomy.free(state)


def test_a_step_may_request_no_logits(model, roomy, expected_logits):
    state = roomy.new_state()
    assert roomy.reserve(state, 40)
    assert len(roomy.step([Span(state, TOKENS[:40], 0)])) == 0
    model.assert_close(feed(roomy, state, 40, TOKENS[40:]), expected_logits[40:])
    roomy.free(state)


@pytest.mark.parametrize("length", [32, 45, 64])
def test_a_shared_prefix_and_its_source_are_independent(model, roomy, expected_logits, length):
    feed(roomy, source := roomy.new_state(), 0, TOKENS[:length])
    assert roomy.resumable_length(source, length) == length
    branch, untouched = roomy.share(source, length), roomy.share(source, length)
    feed(roomy, branch, length, [7] * 20)
    model.assert_close(feed(roomy, source, length, TOKENS[length:]), expected_logits[length:])
    back = roomy.resumable_length(source, length // 2)
    roomy.truncate(source, back)
    feed(roomy, source, back, [8] * 60)
    roomy.free(source)
    roomy.free(branch)
    model.assert_close(feed(roomy, untouched, length, TOKENS[length:]), expected_logits[length:])
    roomy.free(untouched)


@pytest.mark.parametrize(("start", "accepted"), [(20, 0), (62, 1), (94, 2)])
def test_a_rejected_draft_does_not_affect_later_logits(model, roomy, expected_logits, start, accepted):
    assert roomy.capabilities.max_draft_tokens >= 3
    feed(roomy, state := roomy.new_state(), 0, TOKENS[:start])
    end = start + 1 + accepted
    assert roomy.reserve(state, start + 4)
    logits = roomy.step([Span(state, TOKENS[start:end] + [9] * (3 - accepted), 4, num_draft_tokens=3)])
    model.assert_close(logits[: end - start], expected_logits[start:end])
    roomy.truncate(state, end)
    model.assert_close(feed(roomy, state, end, TOKENS[end:]), expected_logits[end:])
    roomy.free(state)


def test_blocks_exported_one_by_one_continue_in_another_runtime(model, roomy, tight, expected_logits):
    feed(roomy, source := roomy.new_state(), 0, TOKENS[:96])
    blocks = [roomy.share(source, end, snapshot=end == 96) for end in (32, 64, 96)]
    feed(roomy, source, 96, [5] * 10)
    roomy.free(source)
    state = tight.new_state()
    assert tight.reserve(state, len(TOKENS))
    for index, block in enumerate(blocks):
        tight.import_state(state, (index + 1) * BLOCK, memoryview(roomy.export_state(block, index * BLOCK)))
        roomy.free(block)
    assert tight.resumable_length(state, 96) == 96
    model.assert_close(feed(tight, state, 96, TOKENS[96:]), expected_logits[96:])


def test_an_export_of_the_wrong_size_is_refused_and_changes_nothing(model, roomy, tight, expected_logits):
    feed(roomy, source := roomy.new_state(), 0, TOKENS[:BLOCK])
    data = roomy.export_state(source, 0)
    roomy.free(source)
    state = tight.new_state()
    assert tight.reserve(state, len(TOKENS))
    for size in (1, 20) if model.runtime == "llamacpp" else (1, 20, len(data) - 1):  # it alone knows a snapshot's size
        with pytest.raises(ValueError, match=r"size|short"):
            tight.import_state(state, BLOCK, data[:size])
    tight.import_state(state, BLOCK, data)
    model.assert_close(feed(tight, state, BLOCK, TOKENS[BLOCK:]), expected_logits[BLOCK:])
    tight.free(state)


def test_shares_take_no_memory_and_free_releases_all(model, tight, expected_logits):
    initially = free_capacity(tight)
    feed(tight, source := tight.new_state(), 0, TOKENS[:96])
    before = free_capacity(tight)
    shares = [tight.share(source, BLOCK * (1 + index % 3), snapshot=False) for index in range(1000)]
    assert free_capacity(tight) == before <= initially
    for state in [source, *shares]:
        tight.free(state)
    assert free_capacity(tight) == initially > 0


def test_a_refused_reservation_changes_nothing(model, tight, expected_logits):
    initially = free_capacity(tight)
    feed(tight, state := tight.new_state(), 0, TOKENS[:40])
    assert tight.reserve(state, len(TOKENS))
    others = fill(tight)
    late = tight.new_state()
    assert not tight.reserve(late, 128)
    model.assert_close(feed(tight, state, 40, TOKENS[40:]), expected_logits[40:])
    tight.free(state)
    model.assert_close(feed(tight, late, 0, TOKENS), expected_logits)
    for state in [late, *others]:
        tight.free(state)
    assert free_capacity(tight) == initially
