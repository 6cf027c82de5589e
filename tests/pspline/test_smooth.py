"""`smooth` at a given lambda, and its result, against dense and high-precision fits."""

import pickle

import numpy as np
import pytest
import scipy.linalg
from scipy.interpolate import BSpline

import gpuaurora as ga
from tests import emulator
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.execution.test_memory_and_chunks import limit_scratch
from tests.fitting import REAL_GPU, OnHost
from tests.pspline.helpers import dense_basis, dense_fit, exact_fit, series, smooth_on, uniform_knots

FIELDS = ga.SmoothFit.field_names()
OK, DEFICIENT, TOO_FEW, INVALID = list(ga.Status)[:4]


def assert_matches_dense(fit, x, y, lam, weights=None, **options):
    __tracebackhide__ = True
    x, y, weights = np.broadcast_arrays(x, y, 1.0 if weights is None else weights)
    assert_equal(fit.status, OK)
    options = {"k": fit.coef.shape[-1]} | options
    for i in np.ndindex(y.shape[:-1]):
        want = dense_fit(x[i], y[i], np.broadcast_to(lam, y.shape[:-1])[i], weights[i], **options)
        for name in "coef", "fitted", "edf", "rss", "dispersion", "nobs":
            assert_close(getattr(fit, name)[i], getattr(want, name), 1e-9, 1e-10)


def part(fit, index):
    return OnHost(fit.backend, fit.raw[index])


@pytest.mark.parametrize(("degree", "order"), [(3, 2), (1, 2), (0, 0), (2, 2), (5, 3), (2, 5)])
def test_degrees_and_orders(backend, degree, order):
    x, y, w = series()
    fit = smooth_on(backend, x, y, weights=w, lam=0.7, n_basis=12, degree=degree, order=order)
    assert_matches_dense(fit, x, y, 0.7, w, k=12, degree=degree, order=order)
    assert (fit.degree, fit.order) == (degree, order)
    if degree in (1, 3):
        want, B = dense_fit(x, y[0], 0.7, w[0], 12, degree, order), dense_basis(x, fit.knots[0], degree)
        unscaled_stderr = np.linalg.norm(scipy.linalg.solve_triangular(want.R, B.T, trans="T"), axis=0)
        assert_close(fit.stderr(x)[0], unscaled_stderr * np.sqrt(want.dispersion), 1e-10)


@pytest.mark.parametrize("lam", [1e-12, 1e-4, 1e6, 1e16])
@pytest.mark.parametrize("kind", ["a long gap", "ties", "an offset"])
def test_hard_series_against_80_digits(backend, kind, lam):
    x, y, _ = series((), 24, 0)
    if kind == "a long gap":
        y[5:19] = np.nan
    elif kind == "ties":
        x = np.round(x / 2.5)
    else:
        y += 1e6
    fit, want = smooth_on(backend, x, y, n_basis=10, lam=lam), exact_fit(x, y, lam, 10)
    assert_close(fit.fitted, want.fitted, 1e-12, 1e-9 * abs(want.fitted - np.nanmean(y)).max())
    assert_close([fit.edf, fit.rss], [want.edf, want.rss], 1e-8)
    assert_close(fit.stderr(x), want.stderr, 1e-8)


def test_the_rounding_of_heavy_rows_stays_out_of_the_rss(backend):
    x, y, _ = series((), 60, 0)
    pinned = np.isin(np.arange(60), [0, 30, 31, 59])
    fit = smooth_on(backend, x, y + 1e6 * x, weights=np.where(pinned, 1e20, 1), n_basis=20, lam=1)
    assert_close(fit.rss, dense_fit(x, y, 1, np.where(pinned, 1e10, 1)).rss, 1e-5)


@pytest.mark.parametrize("shape", [(60,), (3, 60), (2, 1, 60), (3, 1500)], ids=str)
def test_points_in_any_order_shared_or_not(backend, shape):
    rng = np.random.default_rng(1)
    x = rng.random(shape) * rng.uniform(1, 9, (*shape[:-1], 1))
    _, y, w = series((2, 3), shape[-1])
    lam = rng.uniform(0.1, 9, 3)
    assert_matches_dense(smooth_on(backend, x, y, weights=w[0], n_basis=20, lam=lam), x, y, lam, w[0])


def test_one_series_with_many_weights_or_lambdas(backend):
    x, y, w = series()
    assert_matches_dense(smooth_on(backend, x, y[0], weights=w, lam=2), x, y[0], 2, w)
    lam = np.array([0.1, 1, 10])
    assert_matches_dense(smooth_on(backend, x, y[0], lam=lam), x, np.tile(y[0], (3, 1)), lam)


@pytest.mark.parametrize("noise", [0.1, 1e-6])
def test_long_series_with_clumps_and_gaps(backend, noise):
    rng = np.random.default_rng(2)
    x = np.concatenate([rng.random(39_000) * 0.01, rng.random(600) * 0.5, 0.8 + 0.2 * rng.random(500)])
    y = x**2 + noise * rng.normal(size=(2, len(x)))
    y[1, 100:20_000] = np.nan
    assert_matches_dense(smooth_on(backend, x, y, n_basis=20, lam=1e-3), x, y, 1e-3)


def test_given_knots_and_data_beyond_them(backend):
    x, y, _ = series()
    knots = np.array([0, 0, 0, 0, 1, 1.5, 4, 4, 8, 10, 10, 10, 10])
    fit = smooth_on(backend, x, y, knots=knots, lam=1)
    assert_matches_dense(fit, x, y, 1, knots=knots)
    assert_equal(fit.knots, np.tile(knots, (4, 1)))
    assert_close(smooth_on(backend, x, 1 + 2 * x, knots=np.arange(11.0), lam=1).fitted, 1 + 2 * x)


def test_dtypes_and_strides(backend):
    x, y, w = series()
    x, y, w = np.arange(60), y.astype(np.float32), w > 1
    wide = backend.put(np.asfortranarray(np.repeat(y[::-1, ::-1], 2, axis=1)))
    fit = OnHost(backend, ga.smooth(x, wide[::-1, ::-2], weights=w, lam=1))
    assert_matches_dense(fit, x, y.astype(float), 1, w.astype(float))
    assert_equal(backend.get(wide)[::-1, ::-2], y)


def test_predictions_and_their_derivatives(backend):
    x, y, _ = series()
    fit = smooth_on(backend, x, y, lam=1)
    assert_close(fit.knots[0], uniform_knots(x, 60), 0, 1e-13)
    spline = BSpline(fit.knots[0], fit.coef.T, 3)
    inside, ends = np.linspace(x[0], x[-1], 8), x[[0, -1]]
    for derivative in range(5):
        assert_close(fit.predict(inside, derivative), spline(inside, derivative).T, 1e-9, 1e-11)
    beyond = np.array([-3.0, 14])
    assert_close(fit.predict(beyond), (spline(ends) + (beyond - ends)[:, None] * spline(ends, 1)).T, 1e-10)
    assert_close(fit.predict(beyond, 1), spline(ends, 1).T, 1e-10)
    assert_equal(fit.predict(beyond, 2), 0)
    assert_close(fit.predict(x), fit.fitted)
    assert_close(fit.predict(5), spline(5), 1e-11)
    assert_close(fit.predict(inside.reshape(4, 2)), [spline(inside)[2 * i : 2 * i + 2, i] for i in range(4)], 1e-10)
    assert_close(fit.stderr(inside.reshape(2, 1, 4)), fit.stderr(inside).reshape(4, 2, 4).swapaxes(0, 1))
    assert fit.predict([]).shape == (4, 0)
    assert_equal(fit.predict([np.nan, 1], 2)[:, 0], np.nan)
    with pytest.raises(ValueError, match=r"x_new \(3, 2\), fit \(4,\)"):
        fit.predict(np.ones((3, 2)))
    with pytest.raises(ValueError, match="derivative"):
        fit.predict(1, -1)


@pytest.mark.parametrize("lam", [1.0, "reml", "gcv"])
def test_one_series_never_harms_another(backend, lam):
    x, y, w = series((9,), gaps=0)
    x = np.tile(x, (9, 1))
    y[0], y[1, 3], w[2, 3], w[3, 3], x[4, 3] = np.nan, np.inf, -1, np.inf, np.inf
    y[5, 1:], y[6] = np.nan, y[6] * 1e200
    y[7, 3], w[7, 3], x[7, 9], w[7, 20] = np.inf, 0, np.nan, np.nan
    with pytest.warns(ga.FitWarning, match="6 of 9") as caught:
        fit = smooth_on(backend, x, y, weights=w, lam=lam, on_status="warn")
    assert len(caught) == 1
    assert fit.status.tolist() == [TOO_FEW, INVALID, INVALID, INVALID, INVALID, DEFICIENT, OK, OK, OK]
    for name in "coef", "fitted", "lam", "edf", "dispersion":
        assert_equal(getattr(fit, name)[:5], np.nan)
    assert_equal(fit.stderr([1])[:6], np.nan)
    assert_same_fit(part(fit, 8), smooth_on(backend, x[8], y[8], weights=w[8], lam=lam), FIELDS)
    used = np.delete(np.arange(60), [3, 9, 20])
    assert_close(fit.coef[7], smooth_on(backend, x[7, used], y[7, used], weights=w[7, used], lam=lam).coef, 0, 1e-7)
    assert (fit.nobs[7], np.flatnonzero(np.isnan(fit.fitted[7])).tolist()) == (57, [9])


@pytest.mark.parametrize("weighted", [False, True])
def test_nan_policies_and_min_rows(backend, weighted):
    x, y, w = series((3,), gaps=0)
    y[1, :30], y[2, 7] = np.nan, -np.inf
    options = {"lam": 1, "weights": w if weighted else None}
    assert smooth_on(backend, x, y, nan_policy="propagate", **options).status.tolist() == [OK, INVALID, INVALID]
    assert smooth_on(backend, x, y, min_rows=31, **options).status.tolist() == [OK, TOO_FEW, INVALID]
    with pytest.raises(ga.FitError, match="INVALID_DATA"):
        smooth_on(backend, x, y, on_status="raise", **options)
    if not weighted:
        with pytest.raises(ValueError, match="contain NaN"):
            smooth_on(backend, x, y, nan_policy="raise", **options)
        assert smooth_on(backend, x, y[0], lam=np.array([np.nan, 1])).status.tolist() == [INVALID, OK]


def test_without_a_penalty_it_is_least_squares(backend):
    rng = np.random.default_rng(4)
    x = np.round(np.linspace(0, 10, 60), 0) + np.linspace(0, 0.5, 60) * (np.arange(60) > 30)
    y = np.sin(x) + rng.normal(size=(20, 60))
    y[rng.random(y.shape) < np.linspace(0, 0.9, 20)[:, None]] = np.nan
    y[1, 15:50] = np.nan
    fit, B = smooth_on(backend, x, y, lam=0, n_basis=12), dense_basis(x, uniform_knots(x, 12))
    want = ga.lstsq(B, y, nan_policy="omit", on_status="ignore", device="cpu")
    assert {OK, DEFICIENT} == set(want.status)
    assert_equal(fit.status, want.status)
    assert_close(fit.edf, want.rank, 1e-9)
    assert_equal(fit.aliased, want.aliased)
    assert_equal(fit.coef[fit.aliased], 0)
    assert_close(fit.rss, want.rss, 1e-7, 1e-12)


@pytest.mark.parametrize("lam", [1e-6, 1e9, "reml", "gcv"])
def test_too_few_distinct_points(backend, lam):
    x = np.array([0, 0.37, 0.37, 0.37, 0.9, 1])
    y = np.full((2, 6), np.nan)
    y[:, 1:4], y[1, 4] = [1, 2, 6], 5
    fit = smooth_on(backend, x, y, lam=lam)
    assert fit.status.tolist() == [DEFICIENT, OK]
    assert_close(fit.fitted[:, 1], 3, 1e-9)
    assert_close(fit.fitted[1], 3 + (x - 0.37) * 2 / 0.53, 1e-9)
    assert_close([fit.edf, fit.rss], [[1, 2], [14, 14]], 1e-9)
    assert smooth_on(backend, np.ones(3), [1, 2, 6], lam=lam).status == DEFICIENT


@pytest.mark.parametrize("lam", [1.0, "reml"])
@pytest.mark.parametrize(("x_shape", "y_shape"), [((5,), (0, 5)), ((0, 5), (0, 5)), ((0,), (2, 0)), ((2, 0), (0,))])
def test_empty_inputs(backend, x_shape, y_shape, lam):
    fit = smooth_on(backend, np.ones(x_shape), np.ones(y_shape), lam=lam)
    shape = np.broadcast_shapes(x_shape, y_shape)
    assert (fit.fitted.shape, fit.coef.shape, fit.stderr([1, 2]).shape) == (shape, (shape[0], 20), (shape[0], 2))
    assert fit.status.tolist() == [TOO_FEW] * shape[0]


def test_indexing_pickling_and_keep(backend):
    x, y, _ = series((2, 3))
    fit = smooth_on(backend, x, y)
    one, copy = part(fit, (1, 2)), OnHost(backend, pickle.loads(pickle.dumps(fit.raw)))
    assert_same_fit(one, smooth_on(backend, x, y[1, 2]), FIELDS)
    assert_same_fit(copy, fit, FIELDS)
    assert_close(one.stderr(x), fit.stderr(x)[1, 2])
    assert repr(one.raw).startswith("<SmoothFit of shape (): 60 B-splines of degree 3")
    kept = smooth_on(backend, x, y, keep=("edf", "knots"))
    assert_same_fit(kept, fit, ("edf", "knots", "status"))
    for ask in lambda: kept.fitted, lambda: kept.predict(x), lambda: kept.stderr(x):
        with pytest.raises(AttributeError, match="keep="):
            ask()


@pytest.mark.parametrize("knots", [None, np.linspace(-3, 14, 12)], ids=["even", "given"])
def test_kept_coefficients_and_knots_predict(backend, knots):
    x, y, _ = series((2, 3))
    x, beyond = x * np.array([[1], [0.9], [0.5]]), np.linspace(-2, 12, 9)
    fit, kept = (smooth_on(backend, x, y, lam=1, knots=knots, keep=keep) for keep in (None, ("coef", "knots")))
    assert_close(kept.predict(beyond), fit.predict(beyond), 1e-12, 1e-12)
    assert_close(part(kept, (1, 2)).predict(beyond, 1), fit.predict(beyond, 1)[1, 2], 1e-12, 1e-12)
    with pytest.raises(AttributeError, match="coef and knots"):
        smooth_on(backend, x, y, lam=1, keep="coef").predict(beyond)


def test_a_range_that_overflows_is_invalid(backend):
    x = np.linspace(-1, 1, 9) * np.array([[1.5e308], [5e307]])
    assert smooth_on(backend, x, np.arange(9), lam=1).status.tolist() == [INVALID, OK]


@pytest.mark.parametrize("own_x", [False, True])
def test_batch_chunks_and_host_arrays_give_the_same(backend, own_x, monkeypatch):
    x, y, _ = series((2, 5))
    x = x * np.arange(1, 6)[:, None] if own_x else x
    want = smooth_on(backend, x, y, lam=1)
    stderr = want.stderr(x)
    limit_scratch(monkeypatch, backend, 100)
    fit = ga.smooth(x, y, lam=1)
    assert (fit.device, type(fit.coef)) == (want.device, np.ndarray)
    assert_same_fit(fit, want, FIELDS)
    assert_close(fit.stderr(x), stderr)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones((9, 2))}, r"y has shape \(9, 2\) and x has shape \(9,\).*y\.T"),
        ({"y": np.ones((9, 1))}, r"y\.ravel"),
        ({"x": np.ones((9, 1))}, r"x\.ravel"),
        ({"x": 1.0}, "single number"),
        ({"weights": np.ones(8)}, "weights has shape"),
        ({"y": np.ones((2, 9)), "lam": [1, 2, 3]}, r"lam \(3,\)"),
        ({"lam": "aic"}, "'reml', 'gcv'"),
        ({"lam": -1}, "at least 0"),
        ({"lam": np.nan}, "at least 0"),
        ({"lam": [1, -1]}, "negative entry"),
        ({"n_basis": 3}, "n_basis must be a whole number of at least 4"),
        ({"n_basis": 10**9}, "at most 100,000"),
        ({"n_basis": 1001, "order": 4}, "at most 1,000 functions"),
        ({"degree": 6}, "at most 5"),
        ({"order": 4, "n_basis": 4}, "raise n_basis"),
        ({"knots": np.arange(7)}, "at least 8"),
        ({"knots": np.arange(9)[::-1]}, "rising"),
        ({"keep": "pvalue"}, "each name in keep"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        ga.smooth(**{"x": np.arange(9), "y": np.ones(9)} | change)


if not REAL_GPU:

    def test_fused_arithmetic(gpu):
        x, y, _ = series()
        y[0, 10:50] = np.nan
        with emulator.configured(fused=True):
            assert_matches_dense(smooth_on(gpu, x, y, lam=0.01, n_basis=60), x, y, 0.01)
