import random
from collections import defaultdict

import pytest

from stoker.engine.serving.output import COALESCE_SECONDS, OutputCoalescer
from stoker.protocol.output import aborted
from tests.engine.driving import Outcome, request, run
from tests.engine.fake_runtime import fake_engine, prompt


def batches(requests, seconds):
    """What is sent if each step takes `seconds()`."""
    sent, engine = [], fake_engine()
    coalescer = OutputCoalescer(sent.append)
    for one in requests:
        coalescer.expect(one)
        coalescer.send(engine.add(one))
    while not engine.idle:
        coalescer.add(engine.step(), seconds())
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
def test_quick_steps_share_an_output_unless_the_request_sets_the_pace(share, interval, sizes):
    one = request("a", [1], 9, ignore_eos=True, stream_interval=interval)
    _accepted, *sent = batches([one], lambda: share * COALESCE_SECONDS)
    assert [len(output.token_ids) for (output,) in sent] == sizes


@pytest.mark.parametrize("seed", range(10))
def test_coalescing_changes_no_outcome(seed):
    chance = random.Random(seed)
    requests = [
        request(f"r{index}", prompt(index, chance.randint(1, 20)), chance.randint(0, 20), score_from=0, ignore_eos=True)
        for index in range(4)
    ]
    outcomes = defaultdict(Outcome)
    for batch in batches(requests, lambda: chance.random() * COALESCE_SECONDS / 3):
        assert len({output.rid for output in batch}) == len(batch)
        for output in batch:
            outcomes[output.rid].add(output)
            assert output.completion_tokens == len(outcomes[output.rid].tokens)
            assert [score.token_id for score in output.scores] == output.token_ids
    assert outcomes == run(fake_engine(), requests)


@pytest.mark.parametrize("outputs", [[], [aborted("a", "gone")]], ids=["nothing to say", "an abort"])
def test_any_other_step_sends_what_was_held_back(outputs):
    sent, engine = [], fake_engine()
    coalescer = OutputCoalescer(sent.extend)
    engine.add(request("a", [1], ignore_eos=True))
    for _ in range(3):
        coalescer.add(engine.step(), 0)
    assert len(sent) == 1
    coalescer.add(outputs, 0)
    assert (len(sent[1].token_ids), sent[2:]) == (2, outputs)
