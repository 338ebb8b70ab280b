"""What `runtimes/base.py` promises, asked of every runtime."""

import random

import numpy as np
import pytest

from stoker.block_files import BLOCK_TOKENS as BLOCK
from stoker.runtimes.base import Span
from tests import oracle
from tests.runtimes.native.families import oracle as families

TOKENS = oracle.TINY_TOKENS[:120]


def feed(runtime, state, start, tokens):
    """The logits after each of `tokens`, which follow the state's `start` tokens."""
    assert runtime.reserve(state, start + len(tokens))
    size = runtime.capabilities.max_span_tokens
    parts = [tokens[at : at + size] for at in range(0, len(tokens), size)]
    return np.concatenate([runtime.step([Span(state, part, len(part))]).copy() for part in parts])


def solo(runtime, tokens):
    logits = feed(runtime, state := runtime.new_state(), 0, tokens)
    runtime.free(state)
    return logits


def fill(runtime):
    """States of 128 tokens' room, until there is none."""
    states = []
    while runtime.reserve(state := runtime.new_state(), 128):
        states.append(state)
        assert len(states) < 100
    runtime.free(state)
    return states


def room(runtime):
    states = fill(runtime)
    for state in states:
        runtime.free(state)
    return len(states)


@pytest.fixture(scope="session")
def whole(roomy):
    return solo(roomy, TOKENS)


def test_it_describes_itself(model, roomy):
    capabilities = roomy.capabilities
    assert (capabilities.runtime, capabilities.block_tokens, capabilities.context) == (model.runtime, BLOCK, 512)
    assert capabilities.exact == (model.subject.drift == 0)
    assert len(capabilities.fingerprint) == 32
    assert 0 <= roomy.cost(0) < roomy.cost(BLOCK) < roomy.cost(512) <= capabilities.memory


def test_logits_are_those_of_transformers(model, roomy):
    if (name := model.subject.reference) in oracle.TINY_VARIANTS:
        ours, expected = solo(roomy, oracle.TINY_TOKENS)[oracle.TINY_POSITIONS], np.load(oracle.EXPECTED)[name]
    else:
        ours = solo(roomy, families.TOKENS)[families.POSITIONS, : families.COLUMNS]
        expected = np.load(families.EXPECTED)[name]
    assert np.abs(ours - expected).mean() < model.subject.tolerance


def test_a_batch_gives_what_each_sequence_gets_alone(model, roomy):
    chance = random.Random(0)
    texts = [chance.choices(range(3, 200), k=70) for _ in range(4)]
    expected = [solo(roomy, text) for text in texts]
    states, lengths = [roomy.new_state() for _ in texts], [0] * len(texts)
    for sizes in [(30, 1, 7, 33), (1, 40, 1, 1), (1, 1, 1, 1), (1, 1, 0, 1), (5, 1, 20, 2), (1, 1, 1, 1)]:
        spans, wanted = [], []
        for index in chance.sample(range(4), 4):
            if size := sizes[index]:
                end = lengths[index] = lengths[index] + size
                rows = 1 if size == 1 else chance.choice([0, 1, size])
                assert roomy.reserve(states[index], end)
                spans.append(Span(states[index], texts[index][end - size : end], rows))
                wanted.append(expected[index][end - rows : end])
        model.assert_close(roomy.step(spans), np.concatenate(wanted))
    for state in states:
        roomy.free(state)


def test_a_step_may_want_no_logits(model, roomy, whole):
    state = roomy.new_state()
    assert roomy.reserve(state, 40)
    assert len(roomy.step([Span(state, TOKENS[:40], 0)])) == 0
    model.assert_close(feed(roomy, state, 40, TOKENS[40:]), whole[40:])
    roomy.free(state)


@pytest.mark.parametrize("length", [32, 45, 64])
def test_a_shared_prefix_and_its_source_go_their_own_ways(model, roomy, whole, length):
    feed(roomy, source := roomy.new_state(), 0, TOKENS[:length])
    assert roomy.resumable(source, length) == length
    branch, bystander = roomy.share(source, length), roomy.share(source, length)
    feed(roomy, branch, length, [7] * 20)
    model.assert_close(feed(roomy, source, length, TOKENS[length:]), whole[length:])
    back = roomy.resumable(source, length // 2)
    roomy.truncate(source, back)
    feed(roomy, source, back, [8] * 60)
    roomy.free(source)
    roomy.free(branch)
    model.assert_close(feed(roomy, bystander, length, TOKENS[length:]), whole[length:])
    roomy.free(bystander)


@pytest.mark.parametrize(("start", "accepted"), [(20, 0), (62, 1), (94, 2)])
def test_a_rejected_draft_leaves_no_trace(model, roomy, whole, start, accepted):
    assert roomy.capabilities.max_draft_tokens >= 3
    feed(roomy, state := roomy.new_state(), 0, TOKENS[:start])
    end = start + 1 + accepted
    assert roomy.reserve(state, start + 4)
    logits = roomy.step([Span(state, TOKENS[start:end] + [9] * (3 - accepted), 4, num_draft_tokens=3)])
    model.assert_close(logits[: end - start], whole[start:end])
    roomy.truncate(state, end)
    model.assert_close(feed(roomy, state, end, TOKENS[end:]), whole[end:])
    roomy.free(state)


def test_blocks_exported_one_by_one_continue_in_another_runtime(model, roomy, tight, whole):
    feed(roomy, source := roomy.new_state(), 0, TOKENS[:96])
    blocks = [roomy.share(source, end, snapshot=end == 96) for end in (32, 64, 96)]
    feed(roomy, source, 96, [5] * 10)
    roomy.free(source)
    state = tight.new_state()
    assert tight.reserve(state, len(TOKENS))
    for index, block in enumerate(blocks):
        tight.import_state(state, (index + 1) * BLOCK, memoryview(roomy.export_state(block, index * BLOCK)))
        roomy.free(block)
    assert tight.resumable(state, 96) == 96
    model.assert_close(feed(tight, state, 96, TOKENS[96:]), whole[96:])


def test_shares_take_no_memory_and_free_gives_all_back(model, tight, whole):
    at_first = room(tight)
    feed(tight, source := tight.new_state(), 0, TOKENS[:96])
    before = room(tight)
    shares = [tight.share(source, BLOCK * (1 + index % 3), snapshot=False) for index in range(1000)]
    assert room(tight) == before <= at_first
    for state in [source, *shares]:
        tight.free(state)
    assert room(tight) == at_first > 0


def test_a_refused_reservation_harms_nothing(model, tight, whole):
    at_first = room(tight)
    feed(tight, state := tight.new_state(), 0, TOKENS[:40])
    assert tight.reserve(state, len(TOKENS))
    others = fill(tight)
    late = tight.new_state()
    assert not tight.reserve(late, 128)
    model.assert_close(feed(tight, state, 40, TOKENS[40:]), whole[40:])
    tight.free(state)
    model.assert_close(feed(tight, late, 0, TOKENS), whole)
    for state in [late, *others]:
        tight.free(state)
    assert room(tight) == at_first
