import random
from collections import defaultdict

import pytest

from stoker.engine.loop import COALESCE_SECONDS, OutputCoalescer
from stoker.protocol.output import aborted
from tests.engine.driving import Outcome, request, run
from tests.engine.fake_runtime import fake_engine, prompt


def batches(requests, seconds):
    """Returns the batches that are sent if each step takes `seconds()`."""
    sent = []
    engine = fake_engine()
    coalescer = OutputCoalescer(sent.append)
    for one in requests:
        coalescer.register(one)
        coalescer.send(engine.add(one))
    while not engine.idle:
        coalescer.add(engine.step(), seconds())
    return sent


@pytest.mark.parametrize(
    ("step_fraction", "interval", "sizes"),
    [
        (0.3, None, [1, 3, 3, 1, 1]),
        (0.6, None, [1] * 9),
        (0.01, None, [1, 7, 1]),
        (0.01, 1, [1] * 9),
        (0.01, 4, [4, 4, 1]),
    ],
)
def test_quick_steps_are_coalesced_unless_there_is_a_stream_interval(step_fraction, interval, sizes):
    one = request("a", [1], 9, ignore_eos=True, stream_interval=interval)
    _accepted, *sent = batches([one], lambda: step_fraction * COALESCE_SECONDS)
    assert [len(output.token_ids) for (output,) in sent] == sizes


@pytest.mark.parametrize("seed", range(10))
def test_coalescing_changes_no_outcome(seed):
    rng = random.Random(seed)
    requests = [
        request(f"r{index}", prompt(index, rng.randint(1, 20)), rng.randint(0, 20), score_from=0, ignore_eos=True)
        for index in range(4)
    ]
    outcomes = defaultdict(Outcome)
    for batch in batches(requests, lambda: rng.random() * COALESCE_SECONDS / 3):
        assert len({output.rid for output in batch}) == len(batch)
        for output in batch:
            outcomes[output.rid].add(output)
            assert output.completion_tokens == len(outcomes[output.rid].tokens)
            assert [score.token_id for score in output.scores] == output.token_ids
    assert outcomes == run(fake_engine(), requests)


@pytest.mark.parametrize("outputs", [[], [aborted("a", "gone")]], ids=["no output", "an abort"])
def test_an_empty_or_final_step_flushes_the_pending_outputs(outputs):
    sent = []
    engine = fake_engine()
    coalescer = OutputCoalescer(sent.extend)
    engine.add(request("a", [1], ignore_eos=True))
    for _ in range(3):
        coalescer.add(engine.step(), 0)
    assert len(sent) == 1
    coalescer.add(outputs, 0)
    assert (len(sent[1].token_ids), sent[2:]) == (2, outputs)
