"""Links keep their relative accuracy to the ends of their range, and nothing is clipped."""

import mpmath as mp
import numpy as np
import pytest

from gpuaurora import links
from tests.checks import assert_close, assert_equal
from tests.glm.fitting import glm_on
from tests.glm.oracles import LINKS, MEANS

SHARES = [1e-150, 1e-17, 1e-5, 0.2, 0.26, 0.5 - 1e-12, 0.5 + 1e-9, 0.74, 0.9, 1 - 1e-9, 1 - 2**-53]
SIZES = [1e-100, 1e-9, 0.3, 1, 1 + 1e-12, 7, 1e100]
CENTRE = [-5, -1e-9, 0, 0.7, 3]
# The means, and then the linear predictors, at which each link is tried.
POINTS = {
    links.Identity(): ([-3, *SIZES], [-1e300, *CENTRE]),
    links.Log(): (SIZES, [-700, *CENTRE, 700]),
    links.Logit(): (SHARES, [-700, -40, *CENTRE, 36, 800]),
    links.Probit(): (SHARES, [-37, -9, *CENTRE, 8, 40]),
    links.CLogLog(): (SHARES, [-700, -41, -39, *CENTRE, 7]),
    links.Cauchit(): (SHARES, [-1e300, -1e17, *CENTRE, 1e9]),
    links.Inverse(): ([-1, *SIZES], [-1, *SIZES]),
    links.InverseSquared(): (SIZES, SIZES),
    links.Sqrt(): (SIZES, SIZES),
}


def on(backend, method, values):
    return backend.get(method(backend.put(np.array(values, float))))


@pytest.mark.parametrize("link", POINTS, ids=lambda link: link.name)
def test_against_mpmath(backend, link):
    (mu, eta), (inverse, slope) = POINTS[link], MEANS[link.name]
    with mp.workdps(60):
        linked = [LINKS[link.name](mp.mpf(value)) for value in mu]
        derivatives, means = [1 / slope(value) for value in linked], [inverse(mp.mpf(value)) for value in eta]
    rtol = 5e-13 if link.name == "probit" else 4e-15  # the normal tail magnifies rounding by eta^2
    assert_close(on(backend, link.link, mu), linked, 4e-15)
    assert_close(on(backend, link.derivative, mu), derivatives, rtol)
    assert_close(on(backend, link.inverse, eta), means, rtol)


@pytest.mark.parametrize("link", [links.Logit(), links.Probit(), links.CLogLog(), links.Cauchit()], ids=repr)
def test_the_ends_of_a_proportion_are_not_clipped(backend, link):
    assert_equal(on(backend, link.link, [0, 1, -0.1, 1.1]), [-np.inf, np.inf, np.nan, np.nan])
    assert_equal(on(backend, link.derivative, [0, 1]), np.inf)
    assert_equal(on(backend, link.inverse, [-np.inf, np.inf]), [0, 1])


@pytest.mark.parametrize("link", POINTS, ids=lambda link: link.name)
def test_nan_stays_nan(backend, link):
    for method in (link.link, link.inverse, link.derivative):
        assert_equal(on(backend, method, [np.nan]), np.nan)


def test_numbers_and_lists_give_numpys_float64():
    assert isinstance(links.Logit().inverse(0), np.float64)
    assert links.Inverse().link(-1) == -1
    assert_equal(links.Log().link([[0, 1]]), [[-np.inf, 0]])
    assert links.Sqrt().link(np.float32([2])).dtype == np.float64


@pytest.mark.parametrize(
    ("link", "eta"),
    [("logit", [-800, -40, 1, 40, 800]), ("probit", [-45, -9, 1, 9, 45]), ("cloglog", [-800, -39, -1, 1, 6.8])],
)
@pytest.mark.sampled
def test_the_binomial_deviance_far_in_the_tails(backend, link, eta):
    """A column of zeros leaves each model's one mean to the offset."""
    offset = np.array(eta, float)[:, None]
    fit = glm_on(backend, np.zeros((1, 3)), [[[1]], [[0]]], "binomial", link, offset=offset)
    with mp.workdps(500):
        mu = [MEANS[link][0](mp.mpf(value)) for value in eta]
        want = [[-2 * mp.log(value) for value in mu], [-2 * mp.log(1 - value) for value in mu]]
    assert_close(fit.deviance, want, 1e-13, 1e-28)
