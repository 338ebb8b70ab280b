"""Speculation on the real model changes no token and no logprob."""

import pytest

import stoker
from tests.checkpoints import write_tiny

REPEATING = "red blue red blue red"
VERSE = " one red owl, two blue jays," * 6


@pytest.fixture(scope="module")
def plain(small_model_path):
    with stoker.load(small_model_path, speculate="off") as model:
        yield model


@pytest.fixture(scope="module", params=["auto", "lookup", "draft"])
def drafting(request, small_model_path):
    mode = f"draft:{small_model_path}" if request.param == "draft" else request.param
    with stoker.load(small_model_path, speculate=mode) as model:
        yield model


@pytest.mark.parametrize("temperature", [0, 0.6])
@pytest.mark.slow
def test_logprobs_are_the_models_own(plain, drafting, temperature):
    options = {"temperature": temperature, "seed": 3, "logprobs": True, "top_logprobs": 3, "max_tokens": 24}
    expected, reply = (model.complete([REPEATING, VERSE], **options).result() for model in (plain, drafting))
    assert (reply.choices, expected.speculation) == (expected.choices, None)
    counts = reply.speculation
    assert counts.drafted >= counts.accepted > 0
    assert counts.accepted == sum(depth * rounds for depth, rounds in enumerate(counts.accepted_by_depth, 1))
    assert counts.rounds >= sum(counts.accepted_by_depth)


@pytest.mark.parametrize("ending", [{"stop": "two bl"}, {"max_tokens": 5}])
def test_a_stop_among_draft_tokens_gives_the_same_reply(plain, drafting, ending):
    options = {"temperature": 0, "logprobs": True, "max_tokens": 24} | ending
    expected, reply = (model.complete(VERSE + " one", **options).result() for model in (plain, drafting))
    assert reply.choices == expected.choices
    assert reply.usage.completion_tokens == expected.usage.completion_tokens < 8
    assert reply.speculation.accepted > 0


def test_a_draft_model_with_another_vocabulary_is_refused(small_model_path, tmp_path):
    (write_tiny(tmp_path) / "tokenizer.json").write_text('{"model": {"vocab": {"owl": 100}}}')
    with pytest.raises(stoker.ModelError, match="vocabularies differ"):
        stoker.load(small_model_path, speculate=f"draft:{tmp_path}")
