import pytest

import stoker
from stoker.errors import RequestError
from stoker.generation.output import budget
from tests.servers import COMPLETIONS, serving_here

IDS = list(range(3, 103)) * 10


@pytest.fixture(scope="module")
def model(tiny):
    with stoker.load(tiny) as loaded:
        loaded._pipeline.bounds_requests = True
        yield loaded


@pytest.mark.parametrize(
    ("keywords", "param"),
    [
        ({"echo": True, "logprobs": True, "top_logprobs": 20, "n": 13}, "top_logprobs"),
        ({"return_hidden_states": True, "n": 40}, "return_hidden_states"),
        ({"echo": True, "token_ids_logprob": IDS * 3}, "token_ids_logprob"),
        ({"token_ids_logprob": IDS * 5}, "token_ids_logprob"),
        ({"n": 1024, "min_tokens": 600}, "n"),
    ],
)
def test_a_reply_that_cannot_fit_is_refused_at_once(model, keywords, param):
    with pytest.raises(RequestError) as refusal:
        model.complete(IDS, **keywords)
    assert refusal.value.param == param


def test_a_reply_that_may_fit_is_started_and_fails_only_at_the_limit(model, monkeypatch):
    monkeypatch.setattr(budget, "MAX_REPLY_SIZE", 4 * 6)
    keywords = {"n": 2, "logit_bias": {100: 100}}
    assert model.complete([5], max_tokens=3, **keywords).result().usage.completion_tokens == 6
    completion = model.complete([5], max_tokens=4, **keywords)
    with pytest.raises(RequestError, match="size limit of 24"):
        completion.result()


def test_only_a_server_limits_replies(model, monkeypatch):
    monkeypatch.setattr(budget, "MAX_REPLY_SIZE", 4)
    monkeypatch.setattr(model._pipeline, "bounds_requests", False)
    assert len(model.complete([5], min_tokens=2, max_tokens=2).result().token_ids) == 2
    with serving_here(model._pipeline) as clients:
        assert clients.post(COMPLETIONS, prompt=[5], min_tokens=2).json()["error"]["code"] == "reply_too_large"


def test_each_choice_of_each_prompt_equals_its_solo_run(model):
    keywords = {"max_tokens": 4, "logit_bias": {100: 5}, "regex": "[a-z ]+", "stop": ["e", "th"]}
    together = model.complete([[5, 6], [7]], n=2, seed=1, **keywords).result()
    alone = [model.complete(ids, seed=seed, **keywords).result().choices[0] for ids in ([5, 6], [7]) for seed in (1, 2)]
    assert (together.choices, together.usage.prompt_tokens) == (alone, 3)
