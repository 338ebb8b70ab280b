"""The choices of one request share their large fields, on the wire and in the engine."""

import tracemalloc
from dataclasses import replace as replace_fields

import pytest
from msgspec.structs import replace

from stoker import wire
from stoker.wire.choices import PreviousChoice
from stoker.wire.requests import from_message, to_message
from tests.engine.driving import request, run, run_one
from tests.engine.fake_runtime import fake_engine
from tests.wire.frontend import Frontend
from tests.wire.test_conversion import FULL


def choices(first, count):
    return [replace(first, rid=f"r{n}", seed=n, more_choices=n < count - 1) for n in range(count)]


def messages(requests):
    previous = PreviousChoice()
    return [to_message(one, previous) for one in requests]


def received(requests):
    previous = PreviousChoice()
    return [from_message(wire.decode_input(wire.encode_input(one)), previous) for one in messages(requests)]


@pytest.mark.parametrize(
    "changes", [{}, {"output_ids": [4, 5]}, {"output_ids": []}, {"prompt_ids": [2, 9, 9]}, {"images": []}]
)
def test_choices_round_trip_and_hold_the_same_objects(changes):
    sent = choices(FULL, 3)
    sent[1] = replace(sent[1], **changes)
    first, second, _ = got = received([*sent])
    assert got == sent
    assert first.logit_bias is second.logit_bias
    assert first.grammar is second.grammar


def test_a_sampler_with_lists_of_words_is_sent_once():
    sent = choices(replace(FULL, sampler=FULL.sampler | {"bad_words": ["owl"]}), 2)
    first, second = received(sent)
    assert (first.sampler is second.sampler, second.sampler["bad_words"]) == (True, ["owl"])
    assert "sampler_fields" not in messages(sent)[1].sampling_params.custom_params


def test_nothing_is_kept_after_the_last_choice():
    last = replace(FULL, more_choices=False)
    assert messages([last, last]) == [to_message(last)] * 2


def test_a_choice_whose_predecessor_was_not_read_is_refused():
    _, second = messages(choices(request("", [1], logit_bias={2: 1.0}), 2))
    (row,) = Frontend(fake_engine()).send(second)
    assert row.finish_details["param"] == "custom_params.repeated_fields"


def test_sharing_does_not_change_a_reply():
    fields = {"logit_bias": {5: 2.0}, "frequency_penalty": 0.5, "stop_token_ids": [9], "min_tokens": 20}
    sent = choices(request("", [1, 2, 3] * 15, 40, **fields), 5)
    sent[2].output_ids = [7, 5]
    together = run(fake_engine(max_running=2), received(sent))
    assert together == {one.rid: run_one(fake_engine(), one) for one in sent}


def test_a_waiting_choice_takes_little_memory_and_few_bytes():
    ids = list(range(20_000))
    fields = {"logit_bias": dict.fromkeys(ids, 1.0), "stop_token_ids": ids, "repetition_penalty": 1.5}
    first, *others = messages(choices(request("", ids, presence_penalty=1, **fields), 101))
    assert max(len(wire.encode_input(one)[1]) for one in others) < 400
    engine = fake_engine(context=30_000)
    engine._runtime.capabilities = replace_fields(engine._runtime.capabilities, vocab_size=30_000)
    previous = PreviousChoice()
    engine.add(from_message(first, previous))
    tracemalloc.start()
    try:
        for one in others:
            engine.add(from_message(one, previous))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(engine.scheduler.waiting) == 101
    assert used < 100 * 20_000
