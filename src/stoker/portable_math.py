"""Float functions for the Python code whose results reach a reply. They give the same bits on every machine.

IEEE 754 fixes the results of +, -, *, / and sqrt. It leaves exp, log and pow to each libm, and numpy chooses its own
by the processor. `decimal` rounds exp and log correctly, and takes tens of microseconds for each.
"""

import math
from decimal import ROUND_HALF_EVEN, Context
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]  # float32 or float64

# A program's own decimal settings do not apply. Without traps, a result that is out of range is infinity or zero.
_DECIMAL = Context(prec=25, rounding=ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[])
_decimal = _DECIMAL.create_decimal_from_float
_ln = lru_cache(maxsize=8)(_DECIMAL.ln)  # RoPE raises one base to many powers.


def exp(x: float) -> float:
    return float(_DECIMAL.exp(_decimal(x)))


def log(x: float) -> float:
    if x <= 0:
        raise ValueError(f"{x} has no logarithm")
    return float(_ln(_decimal(x)))


def log_each(values: Floats) -> Floats:
    """For many positive numbers, with the precision of float32."""
    mantissas, exponents = np.frexp(values)
    half_root = math.sqrt(0.5)
    ratios = (mantissas - half_root) / (mantissas + half_root)
    squares, series = ratios * ratios, np.full_like(values, 2 / 9)
    for odd in (7, 5, 3, 1):
        series = series * squares + 2 / odd
    logs: Floats = series * ratios + (exponents.astype(values.dtype) - 0.5) * log(2)
    return logs


def cos_turns(turns: float) -> float:
    """Returns the cosine of an angle that is given in whole turns, to within 1e-15."""
    angle, series = math.tau * (turns - round(turns)), 1.0
    for even in range(30, 0, -2):
        series = 1 - series * angle * angle / (even * (even - 1))
    return series


def power(base: float, exponent: float) -> float:
    """`base` must be positive."""
    return float(_DECIMAL.exp(_DECIMAL.multiply(_ln(_decimal(base)), _decimal(exponent))))


def rsqrt(x: float) -> float:
    return 1 / math.sqrt(x)


def sum_rows(rows: Floats) -> Floats:
    """Sums over the first axis, by adding the last half of the rows to the first until one is left."""
    sums, count = rows.copy(), len(rows)
    while half := count // 2:
        sums[:half] += sums[count - half : count]
        count -= half
    total: Floats = sums[0]
    return total


def mean_rows(rows: Floats) -> Floats:
    return sum_rows(rows) / len(rows)
