"""Statuses, how a call reports them, missing values, and the independence of models."""

import numpy as np
import pytest

from gpuaurora import FitError, FitWarning, Status
from tests.checks import FIELDS, assert_close, assert_equal, assert_same_fit
from tests.fitting import fit_on, problem
from tests.oracles import exact_fit

METHOD_OPTIONS = [
    {},
    {"method": "cholesky"},
    {"method": "svd"},
    {"pivoting": "norm"},
    {"cov_type": "HC3"},
    {"refine": False},
]
ESTIMATES = ("coef", "stderr", "statistic", "pvalue", "cov", "cov_unscaled", "rss", "r2", "dispersion", "loglik", "aic")


def test_status_codes_rise_with_precedence():
    names = ["OK", "RANK_DEFICIENT", "TOO_FEW_ROWS", "INVALID_DATA", "NOT_CONVERGED", "SEPARATED"]
    assert [Status(code).name for code in range(len(Status))] == names


@pytest.mark.parametrize("options", METHOD_OPTIONS, ids=str)
def test_invalid_data_give_nan_throughout(backend, options):
    X, y, weights = problem((8,))
    X[0, 3, 1], X[1, 39, 2], y[2, 0], y[3, 20] = np.nan, np.inf, np.nan, -np.inf
    weights[4:7, 9] = -1e-300, np.nan, np.inf
    fit = fit_on(backend, X, y, weights, **options)
    assert_equal(fit.status, [Status.INVALID_DATA] * 7 + [Status.OK])
    for name in (*ESTIMATES, "condition"):
        assert_equal(getattr(fit, name)[:7], np.nan)
    assert_equal(fit.predict(X[7])[:7], np.nan)


@pytest.mark.parametrize("options", METHOD_OPTIONS, ids=str)
def test_neighbours_never_change_a_models_bits(backend, options):
    X, y, weights = problem((16,))
    X[2, :, 2] = X[2, :, 1] + 1e-9 * X[2, :, 2]
    clean = fit_on(backend, X, y, weights, **options)
    X[1, 0, 1], y[3, 5], weights[5], weights[7, 0], X[9, :, 2] = np.nan, np.inf, 0, -1, 1
    X[11] *= 1e200
    X[13, :, 2] = X[13, :, 1] + 1e-10 * X[13, :, 2]
    y[15] = X[15, :, 1]
    assert_same_fit(fit_on(backend, X, y, weights, **options)[::2], clean[::2])
    for i in (0, 2):
        assert_same_fit(fit_on(backend, X[i], y[i], weights[i], **options), clean[i], ["coef", "stderr", "rss"])


@pytest.mark.parametrize("options", [*METHOD_OPTIONS, {"method": "svd", "pivoting": "norm"}], ids=str)
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_responses_of_a_shared_design_do_not_disturb_each_other(backend, options, nan_policy):
    X, y, _ = problem((6, 1))
    clean = fit_on(backend, X[0], y, nan_policy=nan_policy, **options)
    y[1, 0, 0], y[3, 0, 0], y[5] = np.nan, np.inf, 1e200 * y[5]
    fit = fit_on(backend, X[0], y, nan_policy=nan_policy, **options)
    gap = Status.OK if nan_policy == "omit" else Status.INVALID_DATA
    assert_equal(fit.status[1::2, 0], [gap, Status.INVALID_DATA, Status.OK])
    assert_same_fit(fit[::2], clean[::2])


def test_min_rows_counts_usable_rows_and_the_later_status_wins(backend):
    X, y, weights = problem((4,))
    weights[0, 10:] = weights[1:, 9:] = 0
    X[2, :, 2], y[3, 0] = 1, np.nan
    fit = fit_on(backend, X, y, weights, min_rows=10)
    assert_equal(fit.status, [Status.OK, Status.TOO_FEW_ROWS, Status.TOO_FEW_ROWS, Status.INVALID_DATA])
    for name in ESTIMATES:
        assert_equal(getattr(fit, name)[1:], np.nan)
    assert_equal(fit_on(backend, X[0], y[:3], min_rows=41).status, Status.TOO_FEW_ROWS)


def mixed_batch():
    X, y, _ = problem((2, 3))
    X[0, 2, :, 2], y[1, :2, 0] = 1, np.nan
    return X, y


def test_one_warning_has_the_counts_the_first_model_and_the_remedy(backend):
    with pytest.warns(FitWarning) as caught:
        fit_on(backend, *mixed_batch(), on_status="warn")
    (warning,) = caught
    for part in ("3 of 6", "1 RANK_DEFICIENT", "2 INVALID_DATA", "fit[0, 2]", 'nan_policy="omit"', "on_status"):
        assert part in str(warning.message)
    assert warning.filename == fit_on.__code__.co_filename


def test_on_status_raises_only_for_a_model_that_is_not_ok(backend):
    with pytest.raises(FitError, match="3 of 6 models"):
        fit_on(backend, *mixed_batch(), on_status="raise")
    assert_equal(fit_on(backend, *problem(), on_status="raise", method="svd", tol=1e-9).status, Status.OK)


@pytest.mark.parametrize("options", METHOD_OPTIONS, ids=str)
def test_omit_drops_each_models_own_rows(backend, options):
    X, y, weights = problem()
    X[0, :7, 1], y[1, 30:], weights[2, ::3], X[3, 4, 2], y[3, 9] = [np.nan] * 5
    fit = fit_on(backend, X, y, weights, nan_policy="omit", **options)
    assert_equal(fit.nobs, [33, 30, 26, 38, 40])
    for i, used in enumerate(~np.isnan(X.sum(axis=2) + y + weights)):
        want = fit_on(backend, X[i, used], y[i, used], weights[i, used], **options)
        assert_same_fit(fit[i], want, FIELDS, 1e-10)


@pytest.mark.parametrize("options", METHOD_OPTIONS[:4], ids=str)
def test_omit_with_a_shared_design(backend, options):
    X, y, _ = problem((4,))
    X[0, 0, 1], y[1, 5:9], y[2, 0], y[3] = [np.nan] * 4
    fit = fit_on(backend, X[0], y, nan_policy="omit", **options)
    assert_equal(fit.status, [Status.OK] * 3 + [Status.TOO_FEW_ROWS])
    assert_equal(fit.nobs, [39, 35, 39, 0])
    for i, used in enumerate(~np.isnan(y[:3] + X[0, :, 1])):
        assert_same_fit(fit[i], exact_fit(X[0, used], y[i, used]), ["coef", "stderr", "rss", "cov_unscaled"], 1e-12)


def test_omit_does_not_excuse_infinity_or_a_negative_weight(backend):
    X, y, weights = problem((3,))
    X[0, 0, 1], y[1, 0], weights[2, 0] = np.inf, -np.inf, -1
    assert_equal(fit_on(backend, X, y, weights, nan_policy="omit").status, Status.INVALID_DATA)


@pytest.mark.parametrize("which", range(3), ids=["X", "y", "weights"])
def test_raise_refuses_a_nan(backend, which):
    arrays = problem()
    arrays[which][3, 17] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*nan_policy"):
        fit_on(backend, *arrays, nan_policy="raise")


def test_raise_passes_over_infinity_and_rows_of_weight_zero(backend):
    X, y, weights = problem((2,))
    y[:, 0], weights[0, 0] = (np.nan, np.inf), 0
    fit = fit_on(backend, X, y, weights, nan_policy="raise")
    assert_close(fit.coef, [exact_fit(X[0, 1:], y[0, 1:], weights[0, 1:]).coef, [np.nan] * 3])


def test_refinement_that_stalls_is_not_converged(backend):
    """With tol=0 a column that differs from another only by rounding is kept, and no digit of the answer is right."""
    X, y, _ = problem((4,))
    X[:3, :, 2] = 3.3 * X[:3, :, 1] + 1e-16 * X[:3, :, 2]
    with pytest.warns(FitWarning, match="NOT_CONVERGED"):
        fit = fit_on(backend, X, y, tol=0, method="qr", on_status="warn")
    assert_equal(fit.status, [Status.NOT_CONVERGED] * 3 + [Status.OK])
    assert np.isfinite(fit.coef).all()
