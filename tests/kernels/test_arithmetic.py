"""The reference's elementary functions are accurate. Other tests show that the kernels have the reference's bits."""

from fractions import Fraction

import numpy as np
import pytest

from tests.kernels.reference import arithmetic


@pytest.mark.parametrize(
    ("ours", "exact", "x", "error"),
    [
        (arithmetic.exp, np.exp, np.linspace(-60, 60, 20_001), 3e-7),
        (arithmetic.exp2, np.exp2, np.linspace(-60, 0, 20_001), 3e-7),
        (lambda x: arithmetic.exp2(x, arithmetic.EXP2_COARSE), np.exp2, np.linspace(-60, 0, 20_001), 1.1e-4),
        (arithmetic.log, np.log, np.append(np.geomspace(1e-37, 1e38, 10_000), np.linspace(0.5, 2, 10_000)), 3e-7),
        (lambda x: arithmetic.cos_sin(x)[0], np.cos, np.geomspace(1e-9, 2**24, 20_000), 7e-8),
        (lambda x: arithmetic.cos_sin(x)[1], np.sin, np.geomspace(1e-9, 2**24, 20_000), 7e-8),
    ],
)
def test_relative_error(ours, exact, x, error):
    x = x.astype(np.float32)
    assert ours(x).dtype == np.float32
    np.testing.assert_allclose(ours(x), exact(x.astype(np.float64)), rtol=error)


def test_fma_rounds_once_where_a_double_would_round_twice():
    a, b, c = np.float32([1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23])
    assert 0 < Fraction(1 + 3 * 2**-24) - (Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))) < 2**-60
    assert arithmetic.fma(a, b, c) == c != np.float32(float(a) * float(b) + float(c))
