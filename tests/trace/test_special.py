"""The special functions of the likelihoods, against mpmath, on both sides of each change of formula."""

import mpmath as mp
import numpy as np

from gpuaurora._trace import special
from tests.checks import assert_close, assert_equal
from tests.mapping import map_on

SIZES = np.r_[np.geomspace(1e-12, 1e15, 55), 9.999, 10, 13.999, 14, 1e100]


def exactly(function, *arrays):
    with mp.workdps(350):
        return [float(function(*map(mp.mpf, values))) for values in zip(*arrays, strict=True)]


def test_stirling_error(backend):
    want = exactly(lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2, SIZES)
    assert_close(map_on(backend, special.stirling_error, SIZES), want, 2e-15, 2e-14 * (SIZES < 14))


def test_digamma_error(backend):
    want = exactly(lambda x: mp.digamma(x) - mp.log(x) + 1 / (2 * x), SIZES)
    assert_close(map_on(backend, special.digamma_error, SIZES), want, 1e-14, 1e-15 * (SIZES <= 14))


def test_log1p_remainder(backend):
    z = np.r_[-1 + 2.0**-40, -0.5, -0.1501, -0.1499, -1e-9, 1e-100, 0.1499, 0.1501, SIZES]
    want = exactly(lambda z: (mp.log1p(z) - z) / z**2, z)
    assert_close(map_on(backend, special.log1p_remainder, z, 1 + z), want, 3e-14)
    assert_equal(map_on(backend, special.log1p_remainder, np.zeros(1), np.ones(1)), -0.5)


def test_divergence(backend):
    ratios = [0, 1e-30, 0.5, 0.81, 0.82, 1 - 1e-9, 1, 1 + 1e-15, 1.22, 1.23, 1e30]
    m, x = np.repeat([1e-9, 3, 1e15], len(ratios)), np.outer([1e-9, 3, 1e15], ratios).ravel()
    want = exactly(lambda x, m: (x * mp.log(x / m) if x else 0) - x + m, x, m)
    assert_close(map_on(backend, special.divergence, x, m, x - m, np.log(m)), want, 1e-12)


def test_a_weight_of_zero_cancels_infinity(backend):
    got = map_on(backend, special.times, np.array([0, 0, 2, 2]), np.array([-np.inf, np.nan, 3, np.inf]))
    assert_equal(got, [0, 0, 6, np.inf])
