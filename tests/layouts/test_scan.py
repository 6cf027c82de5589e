"""`Scan` gives the fits of separate calls on ``[X, column]``."""

import tracemalloc

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.layouts.separately import assert_as_separate, fit_over, table, with_gaps


def genotypes(n, X):
    """Ordinary variants, then one with gaps, two constants, one that repeats a covariate, and one of only gaps."""
    columns = np.random.default_rng(3).integers(0, 3, (11, n)).astype(np.int8)
    columns[6, ::9], columns[7], columns[8], columns[9], columns[10] = -1, 0, 2, X[:, 1], -1
    return columns


def each_column(X, y, columns):
    for b, column in enumerate(columns):
        yield b, np.c_[X, np.where(column == -1, np.nan, column)], y, slice(None)


@pytest.mark.parametrize("n", [5, 150, 1300])
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_least_squares_on_genotypes(backend, n, nan_policy):
    X, y, _, _ = table(n)
    columns = genotypes(n, X)
    fit = fit_over(backend, ga.lstsq, X, y, ga.Scan(backend.put(columns), missing=-1), nan_policy=nan_policy)
    assert_as_separate(backend, fit, ga.lstsq, each_column(X, y, columns), nan_policy=nan_policy)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"method": "svd"}, {"pivoting": "norm"}], ids=str)
def test_with_weights_and_gaps_in_the_covariates(backend, options):
    X, y, _, weights = table(150)
    columns = genotypes(150, X)
    columns[0, weights == 0] = -1
    X, y = with_gaps(X, y)
    options = {"weights": weights, "nan_policy": "omit", **options}
    fit = fit_over(backend, ga.lstsq, X, y, ga.Scan(columns, missing=-1), **options)
    assert_as_separate(backend, fit, ga.lstsq, each_column(X, y, columns), **options)


@pytest.mark.parametrize("p", [3, 31])
def test_hard_columns_are_as_exact_as_alone(backend, p):
    X, y, _, _ = table(150, p=p)
    t = np.arange(150.0)
    columns = np.stack([1.7e9 + t, 1e-170 * t, 1e160 * t, 2 * y, y + 1e-12 * np.sin(t), X[:, 2] + 1e-7 * np.cos(t), t])
    fit = fit_over(backend, ga.lstsq, X, y, ga.Scan(np.asfortranarray(columns)))
    assert_as_separate(backend, fit, ga.lstsq, each_column(X, y, columns), 1e-6)


@pytest.mark.parametrize("p", [3, 11])
@pytest.mark.sampled
def test_generalised_models(backend, p):
    X, _, y, weights = table(150, p=p)
    columns = genotypes(150, X)
    options = {"family": "poisson", "offset": weights / 9, "nan_policy": "omit"}
    fit = fit_over(backend, ga.glm, X, y, ga.Scan(columns, missing=-1), start=[0.0] * (p + 1), **options)
    assert_as_separate(backend, fit, ga.glm, each_column(X, y, columns), 1e-6, **options)


def test_methods_take_the_scanned_columns(backend):
    X, y, _, _ = table(150)
    columns = genotypes(150, X)[:7]
    fit = fit_over(backend, ga.lstsq, X, y, ga.Scan(columns, missing=-1), nan_policy="omit")
    designs = np.stack([design for _, design, _, _ in each_column(X, y, columns)])
    want = (designs @ backend.get(fit.coef)[..., None])[..., 0]
    assert_close(backend.get(fit.predict(X, columns=columns)), want, 1e-12, 1e-14)
    assert_close(backend.get(fit[2].residuals(X, y, columns=columns[2])), y - want[2], 1e-9)
    assert_close(backend.get(fit.predict(designs)), want, 1e-12, 1e-14)
    with pytest.raises(ValueError, match="columns="):
        fit.predict(X)


def test_bytes_are_not_widened_all_at_once():
    X, y, _, _ = table(1000)
    peaks = []
    for count in (2000, 8000):
        columns = np.random.default_rng(0).integers(0, 3, (count, 1000), np.int8)
        tracemalloc.start()
        assert_equal(ga.lstsq(X, y, over=ga.Scan(columns), keep=("coef",), device="cpu").status, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 6000 * 1000 * 2


def test_empty_scans_and_bad_arguments(backend):
    X, y, _, _ = table(6)
    assert ga.lstsq(X, y, over=ga.Scan(np.zeros((0, 6)))).coef.shape == (0, 4)
    with pytest.raises(ValueError, match=r"columns\.T"):
        ga.lstsq(X, y, over=ga.Scan(np.zeros((6, 9))))
    with pytest.raises(ValueError, match="one X"):
        ga.lstsq([X, X], y, over=ga.Scan(np.zeros((2, 6))))


@pytest.mark.parametrize("nan_policy", ["omit", "propagate"])
@pytest.mark.parametrize("fault", ["infinity", "weight", "few"])
def test_a_columns_gaps_count_where_the_covariates_alone_would_fail(backend, fault, nan_policy):
    X, y, _, _ = table(30)
    weights, columns = np.ones(30), np.random.default_rng(2).standard_normal((3, 30))
    columns[1, 4] = columns[2, 5] = np.nan
    X[4, 2], weights[4] = np.inf if fault == "infinity" else 1, -1 if fault == "weight" else 1
    options = {"weights": weights, "nan_policy": nan_policy, "min_rows": 31 if fault == "few" else 1}
    fit = fit_over(backend, ga.lstsq, X, y, ga.Scan(columns), **options)
    models = ((b, np.c_[X, column], y, slice(None)) for b, column in enumerate(columns))
    assert_as_separate(backend, fit, ga.lstsq, models, **options)


@pytest.mark.parametrize(("dtype", "missing"), [("uint8", -1), ("int8", 255), ("int8", 0.5)])
def test_a_missing_value_that_the_columns_cannot_hold_is_refused(dtype, missing):
    with pytest.raises(ValueError, match=f"columns of {dtype} cannot hold"):
        ga.Scan(np.zeros((2, 3), dtype), missing=missing)
