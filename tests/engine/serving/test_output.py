import random
from collections import defaultdict

import pytest

from stoker.engine.serving.output import GATHER_SECONDS, OutputCoalescer
from stoker.wire.rows import abort_row
from tests.engine.driving import Outcome, request, run
from tests.engine.fake_runtime import fake_engine, prompt


def batches(requests, seconds):
    """What is sent if each step takes `seconds()`."""
    sent, engine = [], fake_engine()
    outbox = OutputCoalescer(sent.append)
    for one in requests:
        outbox.expect(one)
        outbox.send(engine.add(one))
    while not engine.idle:
        outbox.gather(engine.step(), seconds())
    return sent


@pytest.mark.parametrize(
    ("share", "interval", "sizes"),
    [
        (0.3, None, [1, 3, 3, 1, 1]),
        (0.6, None, [1] * 9),
        (0.01, None, [1, 7, 1]),
        (0.01, 1, [1] * 9),
        (0.01, 4, [4, 4, 1]),
    ],
)
def test_quick_steps_share_a_row_unless_the_request_sets_the_pace(share, interval, sizes):
    one = request("a", [1], 9, ignore_eos=True, stream_interval=interval)
    _accepted, *sent = batches([one], lambda: share * GATHER_SECONDS)
    assert [len(row.token_ids) for (row,) in sent] == sizes


@pytest.mark.parametrize("seed", range(10))
def test_gathering_changes_no_outcome(seed):
    chance = random.Random(seed)
    requests = [
        request(f"r{index}", prompt(index, chance.randint(1, 20)), chance.randint(0, 20), score_from=0, ignore_eos=True)
        for index in range(4)
    ]
    outcomes = defaultdict(Outcome)
    for batch in batches(requests, lambda: chance.random() * GATHER_SECONDS / 3):
        assert len({row.rid for row in batch}) == len(batch)
        for row in batch:
            outcomes[row.rid].add(row)
            assert (row.completion_tokens, row.logprob_ids) == (len(outcomes[row.rid].tokens), row.token_ids)
    assert outcomes == run(fake_engine(), requests)


@pytest.mark.parametrize("rows", [[], [abort_row("a", "gone")]], ids=["nothing to say", "an abort"])
def test_any_other_step_lets_out_what_was_gathered(rows):
    sent, engine = [], fake_engine()
    outbox = OutputCoalescer(sent.extend)
    engine.add(request("a", [1], ignore_eos=True))
    for _ in range(3):
        outbox.gather(engine.step(), 0)
    assert len(sent) == 1
    outbox.gather(rows, 0)
    assert (len(sent[1].token_ids), sent[2:]) == (2, rows)
