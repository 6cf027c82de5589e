"""The methods and the indexing of a lazy fit, and an ordinary fit's methods given lazy rows."""

import dataclasses

import dask
import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.dask.helpers import NothingRuns, assert_lazy, assert_same, cut, troubled
from tests.fitting import problem

QUIET = {"on_status": "ignore"}


def assert_same_test(got, want, *backend):
    assert type(got) is type(want)
    for field in dataclasses.fields(want):
        assert_lazy(getattr(got, field.name), getattr(want, field.name), *backend)


def test_the_methods_of_a_linear_fit(backend):
    X, y, weights = troubled()
    fit = ga.lstsq(cut(X, 3, backend=backend), y, weights=weights)
    want = ga.lstsq(backend.put(X), y, weights=weights, **QUIET)
    with NothingRuns():
        predicted, residuals = fit.predict(X[0]), fit.residuals(cut(X, 2, 15), cut(y, 4, 30))
        leverage, intervals = fit.leverage(X, weights=cut(weights, 5)), fit.conf_int(0.9)
        test = fit.wald_test([0, 1, -1], 0.5)
    assert_lazy(predicted, want.predict(X[0]), backend)
    assert_lazy(residuals, want.residuals(X, y), backend)
    assert_lazy(leverage, want.leverage(X, weights), backend)
    assert_lazy(intervals, want.conf_int(0.9), backend)
    assert_same_test(test, want.wald_test([0, 1, -1], 0.5), backend)


def test_arguments_broadcast_beyond_the_batch():
    X, y, _ = problem((4, 5))
    fit, want = ga.lstsq(cut(X[:, :1], 3), y[:, :1]), ga.lstsq(X[:, :1], y[:, :1])
    assert_lazy(fit.predict(cut(X[0], 2)), want.predict(X[0]))
    assert_lazy(fit.predict(X[None, :, :2, :0]), want.predict(X[None, :, :2, :0]))
    L, value = X[0, :, :2], y[:, :, :2]
    assert_same_test(fit.wald_test(cut(L, 2, 1), cut(value, 1, 3)), want.wald_test(L, value))
    assert_same_test(fit.wald_test(L[0]), want.wald_test(L[0]))


def test_the_methods_of_a_glm():
    X, y, weights = problem()
    y, offset = np.round(abs(y)), np.linspace(0, 1, 40)
    fit, want = (ga.glm(X, counts, "poisson", weights=weights, offset=offset) for counts in (cut(y, 2), y))
    assert_lazy(fit.predict(X, offset, "linear"), want.predict(X, offset, "linear"))
    rest = {"weights": weights, "offset": offset}
    assert_lazy(fit.residuals(cut(X, 3, 9), y, "deviance", **rest), want.residuals(X, y, "deviance", **rest))
    assert_lazy(fit.leverage(X, **rest), want.leverage(X, **rest))


def test_the_methods_of_a_spline():
    X, y, _ = troubled()
    x = X[0, :, 1]
    fit, want = ga.smooth(x, cut(y, 3), n_basis=8), ga.smooth(x, y, n_basis=8, **QUIET)
    assert (fit.degree, fit.order) == (3, 2)
    for points in (0.3, x, X[..., 2]):
        lazy = cut(points, *[3] * np.ndim(points))
        assert_lazy(fit.predict(points, derivative=1), want.predict(points, 1))
        assert_lazy(fit.stderr(lazy), want.stderr(points))
        assert_lazy(want.predict(lazy), want.predict(points))
    assert_lazy(ga.smooth(x, cut(y, 3), n_basis=8, keep=("coef", "knots")).predict(x), want.predict(x))


def test_windows_and_scans_match_rows_as_in_memory():
    X, y, _ = problem((3,))
    fit, want = (ga.lstsq(design, y, over=ga.Rolling(8)) for design in (cut(X, 2), X))
    assert_lazy(fit.residuals(cut(X, 1, 11), y), want.residuals(X, y))
    assert_lazy(fit[1, 20:].predict(X[1, 20:]), want[1, 20:].predict(X[1, 20:]))
    assert_lazy(fit[..., -1].predict(X[:, :5]), want[..., -1].predict(X[:, :5]))
    np.testing.assert_array_equal(fit.compute().predict(X), want.predict(X))
    with pytest.raises(ValueError, match="each row goes with its own window"):
        fit.predict(X[:, :5])

    columns = X[:, :, 1].astype(np.int8)
    fit, want = (ga.lstsq(X[0, :, ::2], y[0], over=ga.Scan(given)) for given in (cut(columns, 2), columns))
    assert_lazy(fit.predict(X[0, :, ::2], columns=cut(columns, 1, 9)), want.predict(X[0, :, ::2], columns=columns))
    assert_lazy(fit.predict(X), want.predict(X))
    with pytest.raises(ValueError, match="pass the scanned terms"):
        fit.predict(X[0, :, ::2])
    with pytest.raises(ValueError, match="a scan takes"):
        fit.predict(X[0, :, ::2], columns=columns[:2])


@pytest.mark.parametrize("groups", [None, np.arange(40) % 2])
def test_a_lag_matches_rows_as_in_memory(backend, groups):
    X, y, _ = problem((3,))
    lazy, over = cut(X, 2, 11, backend=backend), ga.Rolling(8, groups=groups)
    fit, want = ga.lstsq(lazy, y, over=over), ga.lstsq(backend.put(X), y, over=over)
    for each in (fit, want):
        got = each.residuals(lazy, y, lag=2).compute()
        np.testing.assert_array_equal(backend.get(got), backend.get(want.residuals(X, y, lag=2)))
    np.testing.assert_array_equal(backend.get(fit.compute().predict(X, lag=1)), backend.get(want.predict(X, lag=1)))


def test_an_ordinary_fit_keeps_lazy_rows_lazy(backend):
    X, y, _ = problem(())
    labels = np.array(list("abc") * 14)[:40]
    plain, grouped = (ga.lstsq(backend.put(X), y, over=over) for over in (None, ga.Groups(labels)))
    tall, others = cut(X, 15, backend=backend), np.array(list("cax") * 14)[:40]
    with NothingRuns():
        got = [plain.residuals(tall, y), grouped.residuals(tall, cut(y, 7)), grouped[1].predict(tall)]
        got += [grouped.predict(tall, groups=others), grouped[2].predict(tall, groups=others)]
    want = [plain.residuals(X, y), grouped.residuals(X, y), grouped[1].predict(X)]
    want += [grouped.predict(X, groups=others), grouped[2].predict(X, groups=others)]
    for lazy, values in zip(got, want, strict=True):
        assert_lazy(lazy, values, backend)


def test_lr_test_of_fits_that_are_cut_differently_or_not_at_all():
    X, y, _ = troubled()
    full, reduced = (ga.lstsq(design, y, **QUIET) for design in (X, X[..., :1]))
    with NothingRuns():
        lazy = ga.lstsq(cut(X, 3), y), ga.lstsq(X[..., :1], cut(y, 2))
        tests = ga.lr_test(*lazy), ga.lr_test(lazy[0], reduced), ga.lr_test(reduced=lazy[1], full=full)
    for test in tests:
        assert_same_test(test, ga.lr_test(full, reduced))


def test_summaries_and_frames_compute():
    X, y, _ = troubled()
    fit, want = ga.lstsq(cut(X, 3), y), ga.lstsq(X, y, **QUIET)
    assert (fit.summary(), fit[3].summary(list("abc"))) == (want.summary(), want[3].summary(list("abc")))
    assert fit.to_frame(wide=True).equals(want.to_frame(wide=True))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda fit, X, y: fit.predict(X[..., :2]), ValueError, r"X_new must have shape \(\.\.\., n, 3\)"),
        (lambda fit, X, y: fit.predict(X[:3]), ValueError, "do not broadcast"),
        (lambda fit, X, y: fit.predict(X, groups=[1]), ValueError, "groups= is for"),
        (lambda fit, X, y: fit.residuals(X, y.T), ValueError, r"y\.T"),
        (lambda fit, X, y: fit.residuals(X), TypeError, "y"),
        (lambda fit, X, y: fit.leverage(X), ValueError, "the fit had weights"),
        (lambda fit, X, y: fit.conf_int(95), ValueError, "level must be"),
        (lambda fit, X, y: fit.wald_test([1, 2]), ValueError, "L must have shape"),
        (lambda fit, X, y: fit.wald_test([1, 2, 3], y.T), ValueError, "value must be"),
        (lambda fit, X, y: ga.lr_test(fit, y), TypeError, "compares two fits"),
        (lambda fit, X, y: ga.lr_test(fit, fit[:2]), ValueError, "do not broadcast"),
        (lambda fit, X, y: fit[5], IndexError, "out of bounds"),
        (lambda fit, X, y: fit[0, 0], IndexError, "too many indices"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, error, words):
    X, y, weights = (cut(array, 2) for array in problem())
    with NothingRuns(), pytest.raises(error, match=words):
        call(ga.lstsq(X, y, weights=weights), X, y)


MASK = np.random.default_rng(0).random((7, 4, 3)) < 0.4
INDICES = [
    *np.s_[-1, (2, 3, 1), 2:6, ::-2, 5:0:-3, 3:3, ..., None],
    *np.s_[[6, 0, -1, 3], [], MASK, MASK[:, :, 0], np.array([[0, 5], [6, 1], [2, 2]])],
    *(np.s_[..., 1], np.s_[1::3, None, -2], np.s_[:, [3, 0], 1:], np.s_[:, [3, 0], [1, 2]], np.s_[[1, 5], :, [2, 0]]),
    *(np.s_[4, :, [0, 2]], np.s_[None, ::-1, MASK[0]], np.s_[[[0], [6]], [1, 3, 2]], np.s_[:0, [1, 3]]),
]


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_indexing_is_numpys(index):
    X, y, _ = problem((7, 4, 3), 6)
    fit, want = ga.lstsq(X[0, 0, 0], cut(y, (2, 1, 4), 3, 2)), ga.lstsq(X[0, 0, 0], y)
    with NothingRuns():
        chosen = fit[index]
    assert_lazy(chosen.coef, want.coef[(*np.index_exp[index], slice(None))])
    assert_lazy(chosen.cov, want[index].cov)
    np.testing.assert_array_equal(chosen.compute().pvalue, want[index].pvalue)


def test_a_lazy_mask_and_iteration(backend):
    X, y, _ = troubled()
    fit, want = ga.lstsq(cut(X, 3, backend=backend), y), ga.lstsq(backend.put(X), y, **QUIET)
    assert_same(fit[fit.status == 0], want[[0, 3, 5, 6]])
    assert [int(status) for status in dask.compute(*(one.status for one in fit))] == want.status.tolist()


def test_only_the_blocks_that_are_chosen_are_read():
    X, y, _ = problem((6,))
    read = []
    lazy = cut(y, 2).map_blocks(lambda block, block_id: read.append(block_id[0]) or block, meta=y[:0])
    ga.lstsq(X, lazy)[[5, 0]].compute()
    assert sorted(read) == [0, 2]


def test_a_formula_scans_lazy_columns_at_once_and_predicts_for_lazy_rows():
    X, y, _ = problem(())
    frame, columns = pd.DataFrame({"x": X[:, 1], "y": y}), np.stack([X[:, 2], X[:, 1], y**2])
    with pytest.warns(ga.FitWarning, match="1 RANK_DEFICIENT"):
        fit = ga.fit("y ~ x", frame, over=ga.Scan(cut(columns, 2)))
    assert fit.names == ["Intercept", "x", "(scanned)"]
    assert_same(fit, ga.fit("y ~ x", frame, over=ga.Scan(columns), **QUIET))
    assert_lazy(fit.predict(cut(X, 15)), fit.predict(X))
