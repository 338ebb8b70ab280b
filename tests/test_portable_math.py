import ast
import decimal
import math
import re
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.portable_math import cos_turns, exp, log, log_each, mean_rows, power, sum_rows

# The code whose floats reach a reply.
EXACT_CODE = (
    "graph",
    "images",
    "models",
    "runtimes/native",
    "tasks",
    "audio/windows.py",
    "engine/multimodal.py",
    "engine/pooling.py",
)
FUNCTIONS = (
    r"exp\w?|expm1|log\d*|log1p|logaddexp2?|pow|(float_)?power|cbrt|hypot|a?(rc)?(sin|cos|tan)[h2]?|erfc?|interp"
)
SUMS = r"(nan)?(sum|mean|std|var)|average|v?dot|matmul|einsum|inner|tensordot|convolve|linalg|fft|(log|geom)space"


def unportable(source):
    """Yields the expressions whose bits depend on libm, BLAS or the processor. Squares are taken to be of integers."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.BinOp(left=ast.Constant(int()), right=ast.Constant(int())) | ast.BinOp(right=ast.Constant(2)):
                pass
            case (
                ast.BinOp(op=ast.Pow() | ast.MatMult())
                | ast.AugAssign(op=ast.Pow() | ast.MatMult())
                | ast.Name("pow")
                | ast.ImportFrom("math" | "numpy")
            ):
                yield ast.unparse(node)
            case ast.Attribute(ast.Name("math" | "np"), name) if re.fullmatch(f"{FUNCTIONS}|{SUMS}", name):
                yield ast.unparse(node)
            case ast.Call(ast.Attribute(owner, name)) if re.fullmatch(SUMS, name) and ast.unparse(owner) != "np":
                yield ast.unparse(node)


@pytest.mark.parametrize("part", EXACT_CODE)
def test_exact_code_uses_only_portable_arithmetic(part):
    path = Path(stoker.__file__).parent / part
    files = [path] if path.is_file() else list(path.rglob("*.py"))
    assert files
    assert [(file.name, found) for file in files for found in unportable(file.read_text())] == []


def test_the_check_finds_each_kind():
    bad = ["x ** (-0.5)", "2 ** x", "a @ b", "np.exp", "math.log", "np.linalg", "np.tanh", "x.mean(axis=0)", "np.sum"]
    assert list(unportable("\n".join([*bad, "2**63", "side**2", "math.sqrt(x)", "np.square(x)"]))) == bad


def test_the_functions_are_within_one_unit_of_libm():
    for x, y in np.random.default_rng(0).uniform([0, -3], [50, 3], (100, 2)).tolist():
        for ours, theirs in [(exp(x * y), math.exp(x * y)), (log(x), math.log(x)), (power(x, y), x**y)]:
            assert abs(ours - theirs) <= math.ulp(theirs)


def test_cosines_and_the_logarithms_of_an_array_are_near_those_of_libm():
    assert max(abs(cos_turns(turns) - math.cos(math.tau * turns)) for turns in np.linspace(-1, 1, 801)) < 2e-15
    values = np.geomspace(1e-10, 1e10, 5000).astype(np.float32)
    assert log_each(values).dtype == np.float32
    np.testing.assert_allclose(log_each(values), np.log(values.astype(float)), rtol=2e-7, atol=2e-7)


def test_exact_and_extreme_values_ignore_the_programs_decimal_settings():
    with decimal.localcontext(prec=2, traps=[decimal.FloatOperation, decimal.Inexact]):
        assert (exp(1), power(10_000, -0.5), power(7.5, 0), log(1)) == (math.e, 0.01, 1, 0)
        assert (exp(3e38), exp(-3e38), exp(-math.inf)) == (math.inf, 0, 0)
        assert math.isnan(exp(math.nan))
    with pytest.raises(ValueError, match="no logarithm"):
        log(0)


def test_rows_are_summed_in_one_order_whatever_their_layout():
    rows = np.random.default_rng(0).normal(size=(5, 300)).astype(np.float32)
    a, b, c, d, e = rows.copy()
    for layout in (rows, np.asfortranarray(rows)):
        np.testing.assert_array_equal(sum_rows(layout), ((a + d) + c) + (b + e), strict=True)
    np.testing.assert_array_equal(mean_rows(rows[:2]), (a + b) / 2, strict=True)
    assert sum_rows(rows[:1, 0]) == a[0]
