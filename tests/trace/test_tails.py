"""Log tail probabilities against mpmath, from the centre to far beyond underflow."""

from functools import cache

import mpmath
import numpy as np
import pytest

from gpuaurora._trace.tails import KNOWN_DISPERSION, log_f_tail, log_normal_tails, log_t_tails
from tests.checks import assert_close, assert_equal
from tests.mapping import map_on


def log_beta_tail(a, b, x):
    """``log I_x(a, b)``, from the series of positive terms ``2F1(a + b, 1; a + 1; x)``."""
    series = mpmath.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)
    return a * mpmath.log(x) + b * mpmath.log1p(-x) - mpmath.log(a * mpmath.beta(a, b) / series)


@cache
def exact_log_f_tail(statistic, df, df_resid):
    """Takes the series that converges quickly, with digits enough to subtract it from 1."""
    with mpmath.workdps(500):
        a, b = mpmath.mpf(df_resid) / 2, mpmath.mpf(df) / 2
        x = a / (a + b * mpmath.mpf(statistic))
        if x < 0.7:
            return float(log_beta_tail(a, b, x))
        return float(mpmath.log1p(-mpmath.exp(log_beta_tail(b, a, 1 - x))))


@pytest.mark.parametrize("df", [1, 2, 5, 27, 28, 1000, 10**5, 10**7])
def test_t(backend, df):
    t = np.array([1e-12, 0.01, -0.7, 1.5, 1.8, 2.5, -6, 40, 1e4, 1e100])
    want = [exact_log_f_tail(mpmath.fmul(value, value, exact=True), 1, df) for value in t]
    assert_close(map_on(backend, log_t_tails, t, float(df)), want, 1e-12)


@pytest.mark.parametrize("df", [2, 7, 60])
@pytest.mark.parametrize("df_resid", [1, 12, 1000, 10**7])
def test_f(backend, df, df_resid):
    F = np.array([1e-4, 0.3, 1, 1.1, 2, 25, 1e8, 1e200])
    want = [exact_log_f_tail(value, df, df_resid) for value in F]
    assert_close(map_on(backend, log_f_tail, F, float(df), float(df_resid)), want, 1e-12)


@pytest.mark.parametrize("df", [1, 4, 51])
def test_chi_squared(backend, df):
    x = np.array([0.01, 1, df, 2 * df + 9, 1e4, 1e9])
    with mpmath.workdps(150):
        want = [float(mpmath.log(mpmath.gammainc(df / 2, value / 2, regularized=True))) for value in x]
    assert_close(map_on(backend, log_f_tail, x / df, float(df), KNOWN_DISPERSION), want, 1e-11)


def test_normal(backend):
    z = np.concatenate([[0, 1e-30, -0.5, -40, 1e100], np.linspace(0, 12, 300), np.geomspace(1e-9, 1e9, 200)])
    with mpmath.workdps(60):
        want = [float(mpmath.log(mpmath.erfc(abs(value) / mpmath.sqrt(2)))) for value in z]
    assert_close(map_on(backend, log_normal_tails, z), want, 1e-15)


def test_ends_of_the_range(backend):
    ends, want = np.array([0, np.inf, np.nan]), [0, -np.inf, np.nan]
    assert_equal(map_on(backend, log_t_tails, -ends, 5.0), want)
    assert_equal(map_on(backend, log_normal_tails, ends), want)
    assert_equal(map_on(backend, log_f_tail, ends, 3.0, 5.0), want)
    assert_equal(map_on(backend, log_t_tails, ends + 1, 0.0), np.nan)
    assert_equal(map_on(backend, log_f_tail, ends + 1, 0.0, 5.0), np.nan)
