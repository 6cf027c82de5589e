"""Every team shape and launch sequence gives statsmodels' answer, whatever order the lanes run in."""

import numpy as np
import pytest
import statsmodels.api as sm

from gpuaurora import Status
from tests import emulator
from tests.checks import assert_close, assert_equal
from tests.glm.fitting import assert_is_maximum, glm_on, problem
from tests.least_squares.test_shapes import in_every_lane_order

REPEATED = ("coef", "stderr", "deviance", "null_deviance", "n_iter", "status")
SHIFT = 2.0**17


def assert_fits_hold(gpu, n, p, weights_and_offset=False, cov_type="nonrobust"):
    """A plain model beside ill-conditioned, aliased, separated and invalid versions of it."""
    X, y, weights = problem(batch=(), n=n, p=p)
    X, cell = np.round(X * 1024) / 1024, np.arange(n) % 5 == 4
    offset = np.linspace(0, 1, n) if weights_and_offset else np.zeros(n)
    weights = weights if weights_and_offset else np.ones(n)
    designs, responses = np.array([X] * 5), np.array([y] * 5)
    designs[1, :, 1] += SHIFT
    designs[2, :, -1], designs[3, :, -1], responses[3, cell], responses[4, -1] = 2 * X[:, 1], cell, 0, -1
    options, used = {"cov_type": cov_type}, np.ones(n, bool)
    if weights_and_offset:
        designs[:, 3, 1], used[3] = np.nan, False
        options |= {"weights": weights, "offset": offset, "nan_policy": "omit"}
    # One step runs every phase by the normal equations, and preconditioned by R.
    in_every_lane_order(lambda: glm_on(gpu, designs[:2], responses[:2], "poisson", max_iter=1, **options), REPEATED)
    fit = glm_on(gpu, designs, responses, "poisson", **options)
    assert_equal(fit.status, [Status.OK, Status.OK, Status.RANK_DEFICIENT, Status.SEPARATED, Status.INVALID_DATA])

    def reference(rows, columns):
        model = sm.GLM(y[rows], X[rows, :columns], sm.families.Poisson(), offset[rows], var_weights=weights[rows])
        return model.fit(tol=1e-12, tol_criterion="params", cov_type=cov_type)

    whole = reference(used, p)
    for i, want, checked in [
        (0, whole, np.s_[:]),
        (1, whole, np.s_[1:]),
        (2, reference(used, p - 1), np.s_[: p - 1]),
        (3, reference(used & ~cell, p - 1), np.s_[: p - 1]),
    ]:
        assert_close(fit.coef[i, checked], want.params[checked], 0, 1e-6 * want.bse[checked])
        assert_close(fit.stderr[i, checked], want.bse[checked], 1e-6)
        assert_close(fit.deviance[i], want.deviance, 1e-8)
    assert_equal(fit.stderr[2:, -1], np.nan)
    assert_close(fit.null_deviance[:3], reference(used, 1).deviance, 1e-9)


@pytest.mark.parametrize("p", [3, 10, 11, 17, 33, 40, 70])
@pytest.mark.sampled
def test_each_width(gpu, p):
    assert_fits_hold(gpu, p + 37, p)


@pytest.mark.parametrize("n", [15, 64, 65, 256, 257, 1024, 1025, 2049])
def test_lengths_around_teams_and_segments(gpu, n):
    assert_fits_hold(gpu, n, 3)


@pytest.mark.parametrize(("n", "p"), [(59, 11), (1100, 3), (1025, 11)])
@pytest.mark.sampled
def test_weights_offsets_and_missing_values(gpu, n, p):
    assert_fits_hold(gpu, n, p, weights_and_offset=True)


@pytest.mark.parametrize(("n", "p"), [(59, 11), (77, 40), (1100, 3)])
def test_the_sandwich(gpu, n, p):
    assert_fits_hold(gpu, n, p, cov_type="HC0")


@pytest.mark.parametrize("models", [1, 7, 8, 9, 67])
def test_batches_that_leave_a_block_partly_idle(gpu, models):
    X, y, _ = problem("negative_binomial", batch=(models,))
    fit = in_every_lane_order(lambda: glm_on(gpu, X, y, "negative_binomial", dispersion=1), (*REPEATED, "theta"))
    assert_equal(fit.status, Status.OK)
    assert_is_maximum(fit[-1], X[-1], y[-1], "negative_binomial", theta=fit.theta[-1])


def test_segments_with_no_usable_rows(backend):
    X, y, weights = problem(batch=(), n=3000)
    weights[:1500] = weights[1540:] = 0
    fit, used = glm_on(backend, X, y, "poisson", weights=weights), weights > 0
    assert_is_maximum(fit, X[used], y[used], "poisson", weights=weights[used])


def test_fused_multiply_adds_keep_the_compensated_sums(gpu):
    """NVRTC always contracts; the emulator does on request."""
    X, y = np.vander(np.arange(1981.0, 2021), 4, increasing=True), problem(batch=())[1]
    with emulator.configured(fused=True):
        assert_is_maximum(glm_on(gpu, X, y, "poisson"), X, y, "poisson", rtol=1e-6, error=1e-6)
