"""The sandwich against mpmath, at extreme scales, and in the shapes that a GPU's teams take."""

from types import SimpleNamespace
from unittest import mock

import mpmath
import numpy as np
import pytest
import statsmodels.api as sm

import gpuaurora as ga
from gpuaurora._batch.arguments import MOST_COLUMNS
from gpuaurora._covariance import kernels
from gpuaurora._covariance.scores import least_squares_score
from gpuaurora._device import choice
from gpuaurora._device.cuda import launch
from gpuaurora._least_squares.kernels.binding import FLOAT64, Form
from tests import emulator
from tests.checks import assert_close, assert_equal
from tests.fitting import fit_on, problem, with_ones
from tests.gpu.test_limits import CARDS, assert_compiles_within, imposed
from tests.nvrtc import compile_report


def exact_hc3(X, y, weights, contrasts):
    """The standard errors of these contrasts."""
    with mpmath.workdps(80):
        X, y, weights, contrasts = (np.vectorize(mpmath.mpf)(a) for a in (X, y, weights, contrasts))
        bread = np.array((mpmath.matrix(X.T * weights @ X) ** -1).tolist())
        influence = bread @ (X.T * weights)
        residuals = (y - X @ (influence @ y)) / (1 - (X.T * influence).sum(axis=0))
        return np.sqrt(((contrasts @ influence * residuals) ** 2).sum(axis=1).astype(float))


def test_residuals_near_the_rounding_of_y_keep_their_digits(backend):
    X, noise, weights = problem(())
    y = X @ [1e14, 3e13, -7e13] + noise
    assert_close(fit_on(backend, X, y, weights, cov_type="HC3").stderr, exact_hc3(X, y, weights, np.eye(3)), 1e-14)


def test_an_ill_conditioned_design_loses_only_the_digits_of_its_condition_number(backend):
    _, y, weights = problem(())
    X = np.vander(np.arange(1990.0, 2030), 3)
    fit = fit_on(backend, X, y, weights, cov_type="HC3")
    assert_close(fit.stderr, exact_hc3(X, y, weights, np.eye(3)), 1e-15 * fit.condition)


@pytest.mark.parametrize("n", [42, 1032], ids=["one segment", "two"])
def test_a_contrast_with_a_small_variance(backend, n):
    """The mean of the last level is a sum of two coefficients. Summed outer products would lose twice the digits."""
    rng, level = np.random.default_rng(0), np.arange(n) % 3
    X, weights, sizes = with_ones(level == 1, level == 2), rng.uniform(0.5, 2, n), np.array([1, 0.1, 1e-2, 1e-4, 1e-7])
    y = rng.normal(size=n) * np.where(level == 2, sizes[:, None], 1)
    got = fit_on(backend, X, y, weights, cov_type="HC3").wald_test([1, 0, 1]).stderr
    want = [exact_hc3(np.ones((n // 3, 1)), each[2::3], weights[2::3], np.eye(1))[0] for each in y]
    assert_close(got, want, 5e-14, 2e-16)


@pytest.mark.parametrize("cov_type", ["HC0", "HC3"])
def test_columns_responses_and_weights_of_any_scale(backend, cov_type):
    X, y, weights = problem(())
    columns = 2.0 ** np.array([[0, 0, 0], [0, 600, -600], [0, 0, 0], [0, 0, 0], [0, 0, 0], [-400, 0, 400], [0, 0, 0]])
    response, weight = 2.0 ** np.array([[0, 0, 900, -900, 0, 0, 0], [0, 0, 0, 0, 1020, -1000, -1000]])[..., None]
    fit = fit_on(backend, X * columns[:, None], y * response, weights * weight, cov_type=cov_type)
    assert_close(fit.stderr, fit.stderr[0] * response / columns, 1e-13)


def test_an_exact_fit_has_no_variance_and_a_saturated_one_has_no_estimate_of_it(backend):
    X, weights = with_ones(np.arange(40.0), np.arange(40.0) ** 2), np.arange(40) < [[40], [3]]
    fit = fit_on(backend, X, X @ [1.0, 2, 3], weights.astype(float), cov_type="HC3")
    assert_equal(fit.stderr, [[0] * 3, [np.nan] * 3])


@pytest.mark.parametrize(("n", "p"), [(37, 3), (1030, 3), (83, 39)])
def test_every_order_of_lanes_gives_the_same_bits(gpu, n, p):
    """The last model has a row of leverage 1. From 39 columns, a team is a whole block."""
    X, y, _ = problem((2,), n, p)
    X[1, :, -1] = np.arange(n) == 5
    results = []
    for order in emulator.LANE_ORDERS:
        with emulator.configured(lane_order=order):
            results.append(fit_on(gpu, X, y, cov_type="HC3").stderr)
        assert_equal(results[-1], results[0])
    rest = np.arange(n) != 5
    want = sm.OLS(y[0], X[0]).fit().HC3_se, [*sm.OLS(y[1, rest], X[1, rest, :-1]).fit().HC3_se, np.nan]
    assert_close(results[0], want)


def test_more_columns_than_a_pack_takes(host):
    X, y, _ = problem((), 300, 129)
    assert_close(ga.lstsq(X, y, cov_type="HC3").stderr, sm.OLS(y, X).fit().HC3_se)


def kernels_for(p, triangular):
    """Built anew, and not cached."""
    form = Form(choice.gpu(), p, 0, 1, FLOAT64, FLOAT64, FLOAT64, None, True, True, False)
    names, build = ("sandwich", "row_scores"), kernels._rows_kernel.__wrapped__
    finish = kernels._finish_kernel.__wrapped__(form.backend, p, triangular)
    dependent = [build("sandwich", form, least_squares_score, triangular, ring) for ring in (0, 16, 4096)]
    plain = [build(name, form, least_squares_score, triangular, None) for name in names]
    return [*plain, finish, *dependent, kernels._ar1_kernel.__wrapped__(form, 64)]


@pytest.mark.parametrize("arch", ["sm_75", "sm_86"])
def test_the_launches_of_any_width_are_within_a_cards_limits(arch):
    """Nothing is compiled. From 131 columns, no scratch is in shared memory."""
    limit, resident = CARDS[arch]

    def planned(*_):
        return SimpleNamespace(max_dynamic_shared_size_bytes=48 * 1024 - launch.STATIC_SHARED)

    with imposed(arch), mock.patch.object(launch, "assemble"), mock.patch.object(launch.cupy, "RawKernel", planned):
        for p in [*range(1, 131), *range(MOST_COLUMNS, 131, -61)]:
            for kernel in kernels_for(p, True) + kernels_for(p, False):
                assert kernel.threads % 32 == 0 and kernel.threads <= resident, p
                assert kernel.shared <= kernel.raw.max_dynamic_shared_size_bytes <= limit - launch.STATIC_SHARED, p


def test_the_largest_block_compiles_within_the_limits():
    with imposed("sm_75"):
        assert_compiles_within(kernels_for(510, True)[0], "sm_75")


@pytest.mark.parametrize("p", [5, 7])
def test_weights_and_gaps_spill_no_registers(p):
    with imposed("sm_75"):
        raw = kernels_for(p, True)[0].raw
    assert compile_report(raw.code, raw.name, tuple(raw.options), "sm_90").spill_bytes == 0
