"""The sampler of docs/numerics.md, with full sorts and plain loops. It takes the types of stoker.runtimes.sampling."""

import math

import numpy as np

from stoker.runtimes.sampling import NOT_FINITE, Sample
from tests.kernels.reference.arithmetic import F, exp, log, polynomial

UNIT = 2**40
MAX_FACTOR = 1e9
GREEDY_BELOW = 1e-6


def fixed(values):
    return np.rint(values * F(UNIT)).astype(np.int64)


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def hash_ids(ids, first_key, second_key):
    h = (ids.astype(np.uint32) ^ np.uint32(first_key)) * np.uint32(0x9E3779B1)
    h = ((h ^ h >> 16) + np.uint32(second_key)) * np.uint32(0x21F0AAAD)
    return (h ^ h >> 15) * np.uint32(0x735A2D97)


def gumbel_noise(ids, key):
    high, low = divmod(key, 2**32)
    fraction = (hash_ids(ids, high, low) >> 8 | 1).astype(F) * F(2**-24)
    v = np.minimum(((hash_ids(ids, low, high) >> 1).astype(F) + fraction) * F(2**-31), F(1 - 2**-24))
    return -log(np.where(v < 2**-6, v * polynomial(v, [1 / 4, 1 / 3, 1 / 2, 1]), -log(1 - v)))


def unpacked(bitmask, size):
    return np.unpackbits(bitmask, count=size, bitorder="little").astype(bool)


def last(tokens, count):
    return tokens if count < 0 else tokens[max(0, len(tokens) - count) :]


def power(base, exponent):
    result = 1.0
    for bit in reversed(f"{exponent:b}"):
        result *= base if bit == "1" else 1
        base *= base
    return result


def dry_lengths(window, limit, allowed_length):
    """Returns, for each token, the longest repetition that it would extend."""
    lengths = {}
    for index in range(1, len(window)):
        length = 0
        while length < min(index, limit) and window[index - 1 - length] == window[-1 - length]:
            length += 1
        if length >= allowed_length and len(window) > allowed_length:
            lengths[window[index]] = max(length, lengths.get(window[index], 0))
    return lengths


def adjusted(draw):
    params, x = draw.params, draw.logits.copy()
    history = [] if draw.history is None else draw.history.tolist()
    window = last(history, params["repeat_last_n"])
    output = last(window, draw.output_length)
    factor = F(max(params["repetition_penalty"], 1 / MAX_FACTOR))
    for token in set(window):
        x[token] = x[token] / factor if x[token] > 0 else x[token] * factor
    for token in set(output):
        x[token] -= F(params["presence_penalty"] + params["frequency_penalty"] * output.count(token))
    if params["dry_multiplier"]:
        allowed_length, window = params["dry_allowed_length"], last(history, params["dry_penalty_last_n"])
        for token, length in dry_lengths(window, draw.since_breaker, allowed_length).items():
            if draw.breakers is None or not unpacked(draw.breakers, len(x))[token]:
                x[token] -= F(min(params["dry_multiplier"] * power(params["dry_base"], length - allowed_length), 1e9))
    if draw.bias_ids is not None:
        x[draw.bias_ids] += draw.bias_values
    if draw.allowed is not None:
        x[~unpacked(draw.allowed, len(x))] -= np.inf
    without_ban = x.copy()
    if draw.banned is not None:
        x[draw.banned] -= np.inf
    x = without_ban if x.max() == -np.inf else x
    text, timestamps = np.split(x, [draw.first_timestamp])
    if len(text) and np.isfinite(timestamps.max()) and timestamps.max() + log_total(timestamps) > text.max():
        text -= np.inf
    return x


def log_total(x):
    return log(F(fixed(exp(x - x.max())).sum() / UNIT))


# Each filter takes the candidates' logits in ranked order, and returns what selects those that it keeps.


def scaled(x, temperature):
    return np.maximum((x - x[0]) * F(1 / temperature), F(-60))


def masses(x, temperature):
    return fixed(exp(scaled(x, temperature)))


def expected_distance(x, temperature):
    z = scaled(x, temperature)
    return F(float(fixed(exp(z) * -z).sum()) / float(masses(x, temperature).sum()))


def top_n_sigma(x, n):
    distances = np.minimum((x[0] - x) / 256, 1)
    mean, mean_square = (float(fixed(values).sum()) / UNIT / len(x) for values in (distances, distances * distances))
    return x >= x[0] - F(n * (256 * math.sqrt(max(0, mean_square - mean * mean))))


def tail_free(x, temperature, z):
    mass = masses(x, temperature)
    curvature = np.abs(np.diff(mass, 2))
    if curvature.sum() <= 1e-6 * mass.sum():
        curvature = np.ones_like(curvature)
    beyond = [i for i in np.flatnonzero(curvature.cumsum() > z * curvature.sum()) if i > 0]
    return slice(beyond[0] if beyond else None)


def typical(x, temperature, p):
    offsets = scaled(x, temperature) + expected_distance(x, temperature)
    ranks = np.arange(len(x))
    order = np.lexsort((np.where(offsets > 0, -ranks, ranks), offsets > 0, np.abs(offsets)))
    mass = masses(x, temperature)[order]
    return np.sort(order[mass.cumsum() - mass <= p * mass.sum()])


def top_p(x, temperature, p):
    mass = masses(x, temperature)
    return mass.cumsum() - mass < max(1, math.ceil(p * mass.sum()))


def min_p(x, temperature, p):
    return x >= x[0] + F(temperature) * log(F(p))


def exclude_top_choices(x, temperature, threshold):
    mass = masses(x, temperature)
    leading = np.logical_and.accumulate(mass >= threshold * mass.sum()).sum()
    return slice(max(0, leading - 1), None)


def dynamic_temperature(x, params):
    entropy = (log(F(masses(x, 1).sum() / UNIT)) + expected_distance(x, 1)) / log(F(len(x)))
    share = float(exp(F(params["dynatemp_exponent"]) * log(np.clip(entropy, F(1e-30), F(1)))))
    middle = min(params["temperature"], MAX_FACTOR)
    low = max(0, middle - params["dynatemp_range"])
    return low + (middle + params["dynatemp_range"] - low) * share


def candidates(x, params, key):
    """Returns the ids that the filters keep, in ranked order, and the temperature of the draw."""
    temperature = 1 if params["dynatemp_range"] else min(params["temperature"], MAX_FACTOR)
    ids = np.argsort(-x, kind="stable")[: np.isfinite(x).sum()]
    if temperature < GREEDY_BELOW:
        return ids[:1], 1
    if params["top_n_sigma"] > 0:
        ids = ids[top_n_sigma(x[ids], params["top_n_sigma"])]
    if params["top_k"] > 0:
        ids = ids[: params["top_k"]]
    for name, keep in (("tfs_z", tail_free), ("typical_p", typical), ("top_p", top_p)):
        if params[name] < 1:
            ids = ids[keep(x[ids], temperature, params[name])]
    if params["min_p"] >= 1e-30:
        ids = ids[min_p(x[ids], temperature, params["min_p"])]
    if params["xtc_threshold"] <= 0.5 and (mix(key) >> 11) / 2**53 < params["xtc_probability"]:
        ids = ids[exclude_top_choices(x[ids], temperature, params["xtc_threshold"])]
    if params["dynatemp_range"] and len(ids) > 1:
        temperature = dynamic_temperature(x[ids], params)
    return (ids[:1], 1) if temperature < GREEDY_BELOW else (ids, temperature)


def draw_token(draw):
    x, key = adjusted(draw), mix(mix(draw.seed) ^ draw.position)
    if not np.isfinite(x.max()):
        return NOT_FINITE
    ids, temperature = candidates(x, draw.params, key)
    ids = np.sort(ids)
    return int(ids[np.argmax((x[ids] - x[ids].max()) * F(1 / temperature) + gumbel_noise(ids, key))])


def sample(request):
    draw, scoring = request
    token = draw_token(draw) if draw else scoring.token if scoring else 0
    if scoring is None or token == NOT_FINITE:
        return Sample(token, 0, [], [], [])
    x = scoring.logits
    if not np.isfinite(x.max()):
        return Sample(NOT_FINITE, 0, [], [], [])
    logprobs = x - x.max() - log_total(x)
    top = np.argsort(-x, kind="stable")[: scoring.top]
    of_ids = [] if scoring.ids is None else logprobs[scoring.ids].tolist()
    x = adjusted(draw) if draw and draw.first_timestamp else x
    return Sample(token, float(x[token] - x.max() - log_total(x)), top.tolist(), logprobs[top].tolist(), of_ids)
