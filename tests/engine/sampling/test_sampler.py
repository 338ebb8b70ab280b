from types import SimpleNamespace

import numpy as np
import pytest

from stoker.engine.sampling.logprobs import score
from stoker.engine.sampling.sampler import LogitBias, Sampler, uniform
from stoker.protocol.sampling import SAMPLER_DEFAULTS


def reference_probabilities(logits, params, prompt, output):
    """Applies each sampling rule in its textbook form, with a full sort."""
    logits = logits.astype(np.float64)
    for token in {*prompt, *output}:
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
    for token in set(output):
        logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)
    for token, bias in params.logit_bias.items():
        logits[token] += bias
    order = np.argsort(-logits, kind="stable")[: params.top_k if params.top_k > 0 else None]
    weights = np.exp((logits[order] - logits.max()) / params.temperature)
    kept = ((weights.cumsum() - weights) / weights.sum() < params.top_p) & (weights >= params.min_p)
    probabilities = np.zeros_like(logits)
    probabilities[order[kept]] = weights[kept] / weights[kept].sum()
    return probabilities


@pytest.mark.parametrize("spread", [0, 0.01, 1, 4])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 40},
        {"top_p": 0.9001},
        {"top_p": 0.3001, "temperature": 1.7},
        {"min_p": 0.05},
        {"top_k": 300, "top_p": 0.801, "min_p": 0.01, "temperature": 0.8},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -0.4, "logit_bias": {3: 6.0}},
    ],
)
def test_each_sample_matches_the_reference_distribution(spread, settings):
    logits = (np.random.default_rng(0).standard_normal(5000) * spread).astype(np.float32)
    best = np.argsort(-logits)[:3].tolist()
    params = SimpleNamespace(**{"logit_bias": {}} | SAMPLER_DEFAULTS | settings)
    prompt = [best[0], 8]
    output = [best[1], 3, best[1], best[2]]
    sampler = Sampler(settings, LogitBias(params.logit_bias, len(logits)), 5, len(logits), prompt)
    for token in output:
        sampler.record(token)
    probabilities = reference_probabilities(logits, params, prompt, output)
    edges = probabilities.cumsum()
    untouched = logits.copy()
    for position in range(150):
        token = sampler.sample(logits, position)
        assert probabilities[token] > 0
        assert edges[token] - probabilities[token] - 1e-5 <= uniform(5, position) <= edges[token] + 1e-5
    np.testing.assert_array_equal(logits, untouched)


def test_random_numbers_are_uniform_and_differ_by_seed():
    draws = np.array([[uniform(seed, position) for position in range(4000)] for seed in (0, 1)])
    assert np.histogram(draws, bins=10, range=(0, 1))[0] == pytest.approx([800] * 10, rel=0.12)
    assert abs(np.corrcoef(draws[0, 1:], draws[1, :-1])[0, 1]) < 0.05


def test_scores_are_log_softmax_with_alternatives_in_descending_order():
    logits = np.log(np.float32([0.1, 0.3, 0.2, 0.1, 0.3])) + 7
    _, logprob, top_ids, top_logprobs = score(logits, 2, 4)
    assert top_ids == [1, 4, 2, 0]
    assert np.exp(top_logprobs) == pytest.approx([0.3, 0.3, 0.2, 0.1])
    assert logprob == top_logprobs[2]
