"""The vector functions are within 2 ulps of mpmath, over the whole range of doubles."""

import mpmath
import numpy as np
import pytest
from scipy import special

from gpuaurora._device.cpu.backend import CPU
from gpuaurora._device.elementwise import elementwise
from tests.checks import assert_close, assert_equal

EDGES = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -1.0, -2.0, 710.0, -746.0, 1e308, -1e308, 5e-324])


def arguments(lowest, highest):
    """Every binade of either sign; evenly over the range; and about the places where the reductions change."""
    rng = np.random.default_rng(0)
    binades = np.ldexp(rng.uniform(1, 2, 2098), np.arange(-1074, 1024))
    seams = np.concatenate([np.arange(-8, 9) * np.log(2) / 2, np.sqrt(2.0) ** np.arange(-4, 5), np.sqrt([0.5, 2]) - 1])
    near = np.concatenate([seams, [-1, 709.78, -708.4, -745, 37, -37]])[:, None] + 2.0 ** -rng.uniform(1, 52, 40) * [
        [[1]],
        [[-1]],
    ]
    x = np.concatenate([binades, -binades, rng.uniform(-750, 750, 2000), rng.uniform(-3, 3, 4000), near.ravel()])
    return x[(x > lowest) & (x < highest)]


@pytest.mark.parametrize(
    ("name", "lowest", "highest"),
    [("exp", -800, 709.7827), ("expm1", -800, 709.7827), ("log", 0, np.inf), ("log1p", -1, np.inf)],
)
def test_within_two_ulps(name, lowest, highest):
    function, x = getattr(np, name), arguments(lowest, highest)
    with mpmath.workprec(120):
        exact = [getattr(mpmath, name)(mpmath.mpf(value)) for value in x]
        found = elementwise(CPU, function, x)
        errors = [abs(got - want) / np.spacing(abs(float(want))) for got, want in zip(found, exact, strict=True)]
    assert np.isfinite(found).all()
    assert max(errors) <= 2
    with np.errstate(all="ignore"):
        at_edges, wanted = elementwise(CPU, function, EDGES), function(EDGES)
    np.testing.assert_array_max_ulp(at_edges[np.isfinite(wanted)], wanted[np.isfinite(wanted)], 1)
    assert_equal(at_edges[~np.isfinite(wanted)], wanted[~np.isfinite(wanted)])
    assert_equal(np.signbit(at_edges[:2]), np.signbit(wanted[:2]))


@pytest.mark.parametrize("function", [special.gammaln, special.erfcx, special.ndtri, np.tan])
def test_rarer_functions_are_the_libraries_own(function):
    x = np.random.default_rng(0).random(99).repeat([1, 2, 9] * 33)
    assert_close(elementwise(CPU, function, x), function(x), 3e-16)
