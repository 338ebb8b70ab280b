"""The sums and elementary functions of docs/numerics.md. They take and return arrays of float32."""

import numpy as np

F = np.float32
_EXP = [F(1) / F(factorial) for factorial in (720, 120, 24, 6, 2, 1, 1)]
EXP2_PRECISE = [1.54035304e-4, 1.33335581e-3, 9.61812911e-3, 5.55041087e-2, 0.240226507, 0.693147181, 1]
EXP2_COARSE = [5.50089e-2, 0.242211, 0.693283, 1]
_LOG = [F(2) / F(odd) for odd in (9, 7, 5, 3, 1)]


def fma(a, b, c):
    """Returns a * b + c, rounded once."""
    exact_product = np.asarray(a, F).astype(np.float64) * np.asarray(b, F)
    product, addend = np.broadcast_arrays(exact_product, np.asarray(c, F))
    total = np.asarray(product + addend)
    # Rounding twice goes wrong only for a double halfway between two float32s. A double has 29 more bits than a
    # float32, so such a double ends in at least 28 zeros.
    maybe_halfway = (total.view(np.int64) & (2**28 - 1) == 0) & (total != total.astype(F))
    if maybe_halfway.any():
        total[maybe_halfway] = _sum_rounded_to_odd(product[maybe_halfway], addend[maybe_halfway])
    return total.astype(F)


def _sum_rounded_to_odd(a, b):
    """Returns the odd one of the two doubles around an inexact sum. It rounds to the same float32 as the sum itself."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    moves = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def sum_of_products(a, b=1):
    """Sums over the last axis, in 16 parts that are then added by halves."""
    a, b = np.broadcast_arrays(np.asarray(a, F), np.asarray(b, F))
    parts = np.zeros((*a.shape[:-1], 16), F)
    for start in range(0, a.shape[-1], 16):
        count = min(16, a.shape[-1] - start)
        parts[..., :count] = fma(a[..., start : start + 16], b[..., start : start + 16], parts[..., :count])
    for half in (8, 4, 2, 1):
        parts = parts[..., :half] + parts[..., half:]
    return parts[..., 0]


def chain(factors, others):
    """Sums the products of two iterables from zero, in their order."""
    total = F(0)
    for a, b in zip(factors, others, strict=True):
        total = fma(a, b, total)
    return total


def polynomial(x, coefficients):
    total = F(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def exp(x):
    x = np.clip(x, F(-60), F(60))
    n = fma(x, 1.44269504, 1.5 * 2**23) - F(1.5 * 2**23)  # the exact product, rounded to an integer
    return np.ldexp(polynomial(fma(n, 2.12194440e-4, fma(n, -0.693359375, x)), _EXP), n.astype(np.int32))


def exp2(x, coefficients=EXP2_PRECISE):
    x = np.maximum(x, F(-60))
    return np.ldexp(polynomial(x - np.rint(x), coefficients), np.rint(x).astype(np.int32))


def log(x):
    n = (np.asarray(x, F).view(np.int32) - 0x3F3504F3) >> 23
    m = np.ldexp(x, -n)
    z = (m - 1) / (m + 1)
    return fma(n, 0.693147181, z * polynomial(z * z, _LOG))


def cos_sin(angle):
    angle = angle.astype(np.float64)
    turns = np.rint(angle * 0.6366197723675814)
    r = (angle - turns * float.fromhex("0x1.921fb5p0")) - turns * 1.5893254773528196e-8
    cosine = sine = 1
    for k in range(12, 0, -2):
        cosine = 1 - r * r * (1 / (k * (k - 1))) * cosine
        sine = 1 - r * r * (1 / (k * (k + 1))) * sine
    cosine, sine, quadrant = cosine.astype(F), (sine * r).astype(F), turns.astype(np.int64) % 4
    return np.choose(quadrant, [cosine, -sine, -cosine, sine]), np.choose(quadrant, [sine, cosine, -sine, -cosine])


def quantize(x, floor):
    """Rounds the last axis to integers up to 127. Returns those, as floats, and their scale."""
    scale = np.maximum(np.abs(x).max(-1, keepdims=True), F(floor)) * (F(1) / F(127))
    return np.rint(x * (1 / scale)), scale


def activate(x, name):
    match name:
        case "silu":
            return x / (1 + exp(-x))
        case "gelu":
            return x / (1 + exp(F(-1.5957691216) * (x + F(0.044715) * x * x * x)))
        case "sigmoid":
            return 1 / (1 + exp(-x))
        case "tanh":
            return 2 / (1 + exp(-2 * x)) - 1
        case "erf_gelu":
            t = 1 / fma(np.abs(x), 0.2316419, 1)
            series = polynomial(t, [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530])
            tail = F(0.3989422804) * t * series * exp(F(-0.5) * x * x)
            return x * np.where(x < 0, tail, 1 - tail)
        case "relu":
            return np.where(x > 0, x, F(0))
        case "clamped_swiglu":
            return np.minimum(x, 7) / (1 + exp(F(-1.702) * np.minimum(x, 7)))
    return x
