from types import SimpleNamespace

import pytest

from stoker.generation.frames import Timing
from stoker.generation.output import timing
from stoker.protocol.output import EngineOutput


def timed(monkeypatch, choices, *outputs):
    """The request is submitted at 100, and each output is a time with its fields."""
    now = 100
    monkeypatch.setattr(timing, "time", SimpleNamespace(time=lambda: now))
    timer = timing.Timer(choices)
    for now, fields in outputs:  # noqa: B007 (The clock reads it.)
        timer.observe(EngineOutput(**{"rid": "a"} | fields))
    return timer.timing


def test_the_earliest_choice_begins_each_phase_and_the_last_ends_the_request(monkeypatch):
    result = timed(
        monkeypatch,
        2,
        (101, {}),
        (105, {"token_ids": [1]}),
        (107, {"rid": "b", "token_ids": [1], "finish_reason": "stop", "prefill_seconds": 1}),
        (109, {"token_ids": [2], "finish_reason": "stop", "prefill_seconds": 2}),
    )
    assert result == Timing(submitted=100, scheduled=103, first_token=105, finished=109)


@pytest.mark.parametrize(("seconds", "scheduled"), [(2, 103), (None, None), (9, 100), (float("nan"), 100)])
def test_a_request_without_tokens_is_prefilled_until_its_end(monkeypatch, seconds, scheduled):
    result = timed(monkeypatch, 1, (105, {"finish_reason": "length", "prefill_seconds": seconds}))
    assert result == Timing(submitted=100, scheduled=scheduled, finished=105)
