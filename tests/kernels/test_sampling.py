"""The sampler equals its reference on every instruction set, and draws from the right distribution."""

import random
from functools import cache

import numpy as np
import pytest

from stoker.protocol.sampling import SAMPLER_DEFAULTS
from stoker.runtimes.sampling import NOT_FINITE, Draw, SampleRequest, Scoring
from tests.devices import DEVICE, TARGETS, backend_for
from tests.kernels.reference import sampling as reference

CHOICES = {
    "temperature": [0, 1e-5, 0.3, 0.8, 1.7, 1e300],
    "top_k": [1, 2, 5, 40, 3000],
    "top_p": [1e-9, 0.1, 0.5, 0.95],
    "min_p": [1e-40, 0.01, 0.3, 1],
    "typical_p": [0, 0.2, 0.9],
    "tfs_z": [0, 0.5, 0.97],
    "top_n_sigma": [0.2, 1, 3],
    "xtc_probability": [0.5, 1],
    "xtc_threshold": [0, 0.01, 0.6],
    "dynatemp_range": [0.5, 2],
    "dynatemp_exponent": [0, 0.4, 30],
    "repetition_penalty": [1e-20, 0.7, 1.3],
    "frequency_penalty": [-0.5, 0.7],
    "presence_penalty": [-2, 0.4],
    "repeat_last_n": [0, 3, 25],
    "dry_multiplier": [0.8, 5],
    "dry_base": [1, 1e6],
    "dry_allowed_length": [0, 1, 4],
    "dry_penalty_last_n": [0, 2, 20],
}


def random_request(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    size = choose.choice([1, 2, 3, 17, 128, 129, 1000, 6001])
    logits = np.float32(rng.standard_normal(size) * choose.choice([0, 0.01, 1, 3, 40]) + choose.choice([0, -7, 20]))
    if choose.random() < 0.3:
        logits = logits.round()  # This makes ties, and zeros of both signs.
    share = choose.choice([0.1, 0.3])
    params = {name: choose.choice(values) for name, values in CHOICES.items() if choose.random() < share}
    likely = np.argsort(-logits)[:3].astype(np.int32)

    def sometimes(value):
        return value if choose.random() < 0.3 else None

    def bitmask():
        return sometimes(np.packbits(rng.random(size) < choose.choice([0.01, 0.5]), bitorder="little"))

    bias = sometimes((likely, np.float32(rng.uniform(-5, 5, len(likely))))) or (None, None)
    history = np.resize(rng.choice(likely, choose.choice([2, 7, 60])), choose.randrange(60))
    draw = Draw(
        logits, SAMPLER_DEFAULTS | params, choose.getrandbits(64), choose.randrange(10**6), history,
        choose.randint(0, len(history)), *bias, sometimes(likely[:2]), bitmask(), bitmask(), choose.choice([1, 5, 99]),
    )  # fmt: skip
    scoring = Scoring(logits, choose.randrange(size), choose.choice([0, 1, 20]), sometimes(likely))
    return SampleRequest(draw if choose.random() < 0.95 else None, sometimes(scoring))


@cache
def cases():
    requests = list(map(random_request, range(1000)))
    return requests, list(map(reference.sample, requests))


@pytest.fixture(scope="module")
def sample():
    return backend_for().sample


def draws(sample, logits, count, **params):
    params = SAMPLER_DEFAULTS | params
    return np.array([one.token for one in sample([SampleRequest(Draw(logits, params, 7, at)) for at in range(count)])])


def assert_fits(counts, probabilities):
    """A chi-squared test, which a right distribution fails less than once in a thousand times."""
    assert not counts[probabilities == 0].any()
    expected = counts.sum() * probabilities[probabilities > 0]
    freedom = len(expected) - 1
    assert ((counts[probabilities > 0] - expected) ** 2 / expected).sum() < freedom + 4 * (2 * freedom) ** 0.5 + 5


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("target", TARGETS)
def test_tokens_and_logprobs_equal_the_reference(target, threads):
    requests, expected = cases()
    assert backend_for(target, threads).sample(requests) == expected


@pytest.mark.skipif(DEVICE != "cpu", reason="speech models run on the CPU")
@pytest.mark.parametrize("target", TARGETS)
def test_so_do_those_with_timestamps(target):
    requests = [
        SampleRequest(draw._replace(first_timestamp=len(draw.logits) * (1 + index % 9) // 10), Scoring(draw.logits))
        for index, (draw, _) in enumerate(cases()[0][:150])
        if draw
    ]
    assert backend_for(target).sample(requests) == list(map(reference.sample, requests))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("spread", [0, 1])
def test_so_do_those_of_a_large_vocabulary(target, spread):
    logits = np.float32(np.random.default_rng(0).standard_normal(40_000) * spread)
    fields = [{"top_p": 0.4}, {"top_k": 50}, {"top_n_sigma": 2}, {"typical_p": 0.5}]
    requests = [SampleRequest(Draw(logits, SAMPLER_DEFAULTS | one, 1, 2)) for one in fields]
    requests.append(SampleRequest(scoring=Scoring(logits, top=20)))
    assert backend_for(target, 1).sample(requests) == list(map(reference.sample, requests))


@pytest.mark.parametrize(
    "params", [{}, {"top_p": 0.6, "temperature": 1.7}, {"top_k": 30, "top_p": 0.9, "min_p": 0.1, "temperature": 0.8}]
)
def test_tokens_follow_the_textbook_distribution(sample, params):
    logits = np.float32(np.random.default_rng(0).standard_normal(200))
    given = {"top_k": None, "top_p": 1, "min_p": 0, "temperature": 1} | params
    order = np.argsort(-logits)[: given["top_k"]]
    weights = np.exp((np.float64(logits[order]) - logits.max()) / given["temperature"])
    kept = ((weights.cumsum() - weights) / weights.sum() < given["top_p"]) & (weights >= given["min_p"])
    probabilities = np.zeros(len(logits))
    probabilities[order[kept]] = weights[kept] / weights[kept].sum()
    assert_fits(np.bincount(draws(sample, logits, 20_000, **params), minlength=len(logits)), probabilities)


@pytest.mark.parametrize("count", [1500, pytest.param(40_000, marks=pytest.mark.slow)])
def test_very_many_unlikely_tokens_get_their_share(sample, count):
    """With the usual 24 bits of a random float, these tokens would be drawn too seldom, or never."""
    logits = np.full(250_000, np.log(0.02 / 250_000), np.float32)
    logits[0] = np.log(0.98)
    tokens = draws(sample, logits, count)
    assert_fits(np.bincount(np.where(tokens, 1 + tokens % 2, 0)), np.array([0.98, 0.01, 0.01]))


def test_draws_are_independent_across_positions_and_seeds(sample):
    logits = np.zeros(8, np.float32)
    requests = [SampleRequest(Draw(logits, SAMPLER_DEFAULTS, seed, at)) for seed in range(100) for at in range(100)]
    tokens = np.array([one.token for one in sample(requests)]).reshape(100, 100)
    for first, second in [(tokens[::2], tokens[1::2]), (tokens[:, ::2], tokens[:, 1::2])]:
        assert_fits(np.bincount((8 * first + second).ravel()), np.full(64, 1 / 64))


def test_similar_distributions_mostly_draw_the_same_token(sample):
    rng = np.random.default_rng(0)
    target = np.float32(rng.standard_normal(1000) * 2)
    drafter = np.float32(target + rng.standard_normal(1000) * 0.3)
    assert (draws(sample, target, 1000) == draws(sample, drafter, 1000)).mean() > 0.75


def test_logprobs_are_the_log_softmax(sample):
    logits = np.float32(np.random.default_rng(0).standard_normal(250_000) * 3)
    exact = logits - np.log(np.exp(np.float64(logits)).sum())
    (scored,) = sample([SampleRequest(scoring=Scoring(logits, 5, 20))])
    assert scored.top_ids == np.argsort(-logits)[:20].tolist()
    assert [scored.logprob, *scored.top_logprobs] == pytest.approx(exact[[5, *scored.top_ids]], abs=2e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("token", [0, 199])
def test_no_mask_or_ban_hides_a_logit_that_is_not_finite(target, value, token):
    logits = np.zeros(200, np.float32)
    logits[token] = value
    draw = Draw(logits, SAMPLER_DEFAULTS, 0, 0)
    hidden = [draw._replace(banned=np.int32([token])), draw._replace(allowed=np.full(25, 2, np.uint8))]
    requests = [*map(SampleRequest, [draw, *hidden]), SampleRequest(scoring=Scoring(logits))]
    assert [one.token for one in backend_for(target, 1).sample(requests)] == [NOT_FINITE] * 4


def test_a_draw_ignores_ids_beyond_its_logits_and_wrong_sizes_are_refused(sample):
    logits, beyond = np.float32(np.arange(20)), np.int32([20, 20, 20, 20, -1])
    params = SAMPLER_DEFAULTS | {"temperature": 0, "presence_penalty": 1, "dry_multiplier": 1, "dry_allowed_length": 0}
    draw = Draw(logits, params, 0, 0, beyond, 5, beyond, np.ones(5, np.float32), beyond, since_breaker=5)
    assert sample([SampleRequest(draw)])[0].token == 19
    for request, message in [
        (SampleRequest(draw._replace(allowed=np.ones(2, np.uint8))), "too short"),
        (SampleRequest(draw._replace(bias_values=None)), "one value"),
        (SampleRequest(draw._replace(logits=logits[:0])), "size"),
        (SampleRequest(draw, Scoring(logits[:5])), "differ in size"),
        (SampleRequest(scoring=Scoring(logits, ids=beyond)), "outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            sample([request])


@pytest.mark.parametrize(("z", "kept"), [(0.25, 1), (0.7, 1), (0.75, 2), (0.9, 3)])
def test_tail_free_cuts_where_the_curvature_has_added_up(sample, z, kept):
    """The second differences are 0.18, 0.03, 0.04 and 0.04, so their shares add up to 0.62, 0.72, 0.86 and 1."""
    logits = np.log(np.float32([0.5, 0.23, 0.14, 0.08, 0.06, 0.0001]))
    assert set(draws(sample, logits, 300, tfs_z=z)) == set(range(kept))
