"""A model with bad data, or too few, gets a status and does not stop the batch."""

import numpy as np
import pytest

from gpuaurora import FitWarning, Status
from tests.checks import assert_close, assert_digits, assert_equal, assert_same_fit
from tests.fitting import METHODS, fit_on, with_ones


def test_good_deficient_and_invalid_models_together(backend):
    X, y = with_ones([[0, 1, 2], [5, 5, 5], [0, 1, 2]]), [[1, 3, 5], [1, 2, 3], [1, np.nan, 5]]
    with pytest.warns(FitWarning) as caught:
        fit = fit_on(backend, X, y, on_status="warn")
    assert len(caught) == 1
    assert_equal(fit.status, [Status.OK, Status.RANK_DEFICIENT, Status.INVALID_DATA])
    assert_equal(fit.coef, [[1, 2], [2, 0], [np.nan, np.nan]])


def test_short_and_empty_groups(backend):
    fit = fit_on(backend, with_ones([1, 2, 3]), [2, 4, 7], [[1, 0, 0], [0, 0, 0], [1, 1, 1]])
    assert_equal(fit.status, [Status.RANK_DEFICIENT, Status.TOO_FEW_ROWS, Status.OK])
    assert_digits(fit.coef, [[2, 0], [np.nan, np.nan], [-2 / 3, 2.5]])
    assert_equal(fit.nobs, [1, 0, 3])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("y", [[1, 2, 3], [[1, 2, 3], [3, 1, 2]]], ids=["alone", "shared"])
def test_nan_in_the_design(backend, method, y):
    fit = fit_on(backend, with_ones([0, np.nan, 2]), y, method=method)
    assert_equal(fit.status, Status.INVALID_DATA)
    assert_equal(fit.coef, np.nan)


@pytest.mark.parametrize("options", [{}, {"method": "cholesky"}, {"method": "svd"}, {"pivoting": "norm"}], ids=str)
@pytest.mark.parametrize(("designs", "batch"), [((), ()), ((3,), (3,)), ((), (3,))], ids=["one", "batch", "shared"])
def test_no_rows(backend, options, designs, batch):
    fit = fit_on(backend, np.empty((*designs, 0, 2)), np.empty((*batch, 0)), **options)
    assert_equal(fit.status, np.full(batch, Status.TOO_FEW_ROWS))
    assert_equal(fit.coef, np.full((*batch, 2), np.nan))
    assert_equal(fit.nobs, 0)


@pytest.mark.parametrize(("x", "y"), [(4, 99), (np.nan, np.inf), (-np.inf, np.nan), (1e308, 1e308)])
def test_a_row_of_weight_zero_is_ignored(backend, x, y):
    fit = fit_on(backend, with_ones([0, 1, 2, 3, x]), [1, 2, 2, 4, y], [1, 1, 1, 1, 0])
    assert (fit.status, fit.df_resid) == (Status.OK, 2)
    assert_digits(fit.coef, [0.9, 0.9])
    assert_close(fit.stderr, np.sqrt([0.245, 0.07]))
    assert_same_fit(fit, fit_on(backend, with_ones([0, 1, 2, 3]), [1, 2, 2, 4]), rtol=1e-12)
