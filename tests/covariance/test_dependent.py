"""Clustered and Newey-West covariances, against R's sandwich and against their definitions."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.covariance.dependence import DESIGN, FROM_R, GAPS, PANEL, dense_stderr, series
from tests.execution.helpers import capped
from tests.fitting import with_ones

KINDS = ("cluster", "HAC")


def option(kind, cluster, lags=5):
    return {"cluster": cluster} if kind == "cluster" else {"lags": lags}


def stderr_of(backend, X, y, weights, own, **more):
    kind, put = "cluster" if "cluster" in own else "HAC", backend.put
    return backend.get(ga.lstsq(put(X), put(y), weights=put(weights), cov_type=kind, **own, **GAPS, **more).stderr)


def test_covariances_and_tests_are_those_of_r(backend):
    X, y, ones = backend.put(DESIGN), backend.put(PANEL["y"]), backend.put(np.ones(90))
    for kind in KINDS:
        options = {"cov_type": kind, **option(kind, backend.put(PANEL["firm"])), **GAPS}
        fits = {
            "plain": ga.lstsq(X, y, weights=ones, **options),
            "weighted": ga.lstsq(X, y, weights=backend.put(PANEL["w"]), **options),
            "poisson": ga.glm(
                X, backend.put(PANEL["count"]), "poisson", tol=1e-12, cov_type=kind, **option(kind, PANEL["firm"])
            ),
        }
        if kind == "cluster":
            fits["gappy"] = ga.lstsq(X, backend.put(PANEL["gappy"]), weights=ones, **options)
        for name, fit in fits.items():
            cov, coef = FROM_R[f"{name} {kind}"].reshape(3, 3), backend.get(fit.coef)
            firms = PANEL["firm"][~np.isnan(PANEL["gappy" if name == "gappy" else "y"])]
            stderr, df = cov.diagonal() ** 0.5, len(set(firms)) - 1 if kind == "cluster" else 87
            assert_close(backend.get(fit.cov), cov, 1e-10)
            assert_close(backend.get(fit.pvalue), 2 * stats.t.sf(abs(coef) / stderr, df), 1e-8)
            assert_close(backend.get(fit.conf_int())[:, 1], coef + stats.t.isf(0.025, df) * stderr, 1e-9)
            F = coef[1:] @ np.linalg.solve(cov[1:, 1:], coef[1:]) / 2
            assert_close(backend.get(fit.wald_test(np.eye(3)[1:]).pvalue), stats.f.sf(F, 2, df), 1e-8)


def test_every_layout(backend):
    n, rng = 70, np.random.default_rng(1)
    X, y, weights = series((3,), n)
    groups, columns, shuffled = rng.integers(0, 2, n), rng.standard_normal((2, n)), rng.integers(0, 9, n)
    for own in ({"lags": 3}, {"cluster": shuffled}):

        def want(rows, y=y[0], X=X, own=own):
            return dense_stderr(
                X[rows], y[rows], weights[rows], **{k: v[rows] if np.ndim(v) else v for k, v in own.items()}
            )

        assert_close(stderr_of(backend, X, y, weights, own), [want(..., each) for each in y], 1e-11)
        got = stderr_of(backend, X, y[0], weights, own, over=ga.Groups(groups))
        assert_close(got, [want(groups == group) for group in (0, 1)], 1e-11)
        got = stderr_of(backend, X, y[:2], weights, own, over=ga.Rolling(20, 5))
        assert_close(got[:, 19:], [[want(slice(t - 20, t), each) for t in range(20, n + 1)] for each in y[:2]], 1e-10)
        got = stderr_of(backend, X[:, :2], y[0], weights, own, over=ga.Scan(backend.put(columns)))
        assert_close(got, [want(..., X=np.column_stack([X[:, :2], column])) for column in columns], 1e-11)


def tall_stderr(X, y, weights, cluster=None, lags=None):
    """`dense_stderr` in linear memory."""
    used = ~np.isnan(y) & (weights > 0)
    y, weights, n = np.where(used, y, 0), weights * used, used.sum()
    influence = np.linalg.pinv(X * weights[:, None] ** 0.5) * weights**0.5
    terms = influence * (y - X @ (influence @ y))
    if lags is None:
        count = len(set(cluster[used]))
        squares = [(np.bincount(cluster, each) ** 2).sum() * count / (count - 1) * (n - 1) for each in terms]
    else:
        bartlett = 1 - abs(np.arange(-lags, lags + 1)) / (lags + 1)
        squares = [each @ np.convolve(each, bartlett)[lags:-lags] * n for each in terms]
    return np.sqrt(np.array(squares) / (n - 3))


def tall_options(n):
    """Clusters that are short, longer than a segment and shuffled; and lags."""
    uneven = np.searchsorted([1, 2, 1024, 1025, n // 2, n - 1], np.arange(n), side="right")
    shuffled = np.random.default_rng(0).integers(0, 500, n)
    return [{"cluster": np.arange(n) // 7}, {"cluster": uneven}, {"cluster": shuffled}, {"lags": 1}, {"lags": 15}]


def test_totals_that_cross_segments(backend):
    X, y, weights = series((2,), n := 8200)
    y[1, 1000:3000] = np.nan
    for own in tall_options(n):
        assert_close(
            stderr_of(backend, X, y, weights, own), [tall_stderr(X, each, weights, **own) for each in y], 1e-10
        )


def test_lags_that_are_longer_than_a_segment(host):
    X, y, weights = series((), 8200)
    assert_close(stderr_of(host, X, y, weights, {"lags": 1500}), tall_stderr(X, y, weights, lags=1500), 1e-10)


def test_a_model_that_is_read_in_row_chunks(host):
    X, y, weights = series((), n := 220_000)
    for own in tall_options(n)[1:4]:
        assert_close(stderr_of(host, X, y, weights, own), tall_stderr(X, y, weights, **own), 1e-9)


def test_rows_that_do_not_fit_on_the_gpu(gpu):
    X, y, weights = series((), n := 12_000)
    for own in tall_options(n)[2:4]:
        with capped(gpu, 500_000):
            fit = ga.lstsq(X, y, weights=weights, cov_type=KINDS["lags" in own], **own, **GAPS)
        assert_close(fit.stderr, tall_stderr(X, y, weights, **own), 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_dask_blocks_of_any_size(host, kind):
    X, y, weights = series((2,), n := 400)
    rng, chunks = np.random.default_rng(2), (150, 1, 0, 2, 3, 1, 100, 4, 50, 39, 50)
    groups, lazy_X = rng.integers(0, 3, n), da.from_array(X, (chunks, 3))
    for cluster in (np.arange(n) // 30, rng.integers(0, 20, n)):
        options = {"cov_type": kind, **option(kind, cluster), **GAPS, "weights": weights}
        for lazy, responses, over in (
            (lazy_X, y[0], None),
            (lazy_X, y[0], ga.Groups(groups)),
            (X, da.from_array(y, (1, n)), None),
        ):
            got, want = (
                ga.lstsq(lazy, responses, over=over, **options),
                ga.lstsq(X, np.asarray(responses), over=over, **options),
            )
            assert_close(got.pvalue, want.pvalue, 1e-9)
            assert_equal(got.n_clusters, want.n_clusters)


def test_a_model_does_not_depend_on_its_neighbours(kernels):
    X, y, weights = series((), n := 120)
    groups = np.repeat([0, 1, 2], [17, 70, 33])
    for own in ({"lags": 3}, {"cluster": np.arange(n) % 9}):
        first = {name: value[:17] if np.ndim(value) else value for name, value in own.items()}
        alone = stderr_of(kernels, X[:17], y[:17], weights[:17], first, over=ga.Groups(groups[:17]))
        assert_equal(stderr_of(kernels, X, y, weights, own, over=ga.Groups(groups))[:1], alone)


def test_the_limiting_cases_are_hc1(host):
    X, y, weights = series((2,), 40)
    want = ga.lstsq(X, y, weights=weights, cov_type="HC1", **GAPS).stderr
    assert_close(stderr_of(host, X, y, weights, {"lags": 0}), want)
    assert_close(stderr_of(host, X, y, weights, {"cluster": np.arange(40)}), want)


def test_what_the_clusters_cannot_tell_is_nan(host):
    """Each cluster has its own mean, so the mean of one has no clustered variance, while the slope has."""
    X, y, weights = series((2,), 40, missing=0)
    cluster = np.arange(40) // 20
    x = X[:, 2] - np.repeat([np.average(X[cluster == c, 2], weights=weights[cluster == c]) for c in (0, 1)], 20)
    y[1, 20:] = np.nan
    fit = ga.lstsq(with_ones(cluster, x), y, weights=weights, cov_type="cluster", cluster=cluster, **GAPS)
    assert fit.n_clusters.tolist() == [2, 1]
    assert np.isfinite(fit.pvalue).tolist() == [[False, False, True], [False] * 3]
    assert np.isnan(fit.wald_test([1, 1, 0]).pvalue).all()
    assert np.isnan(fit.wald_test([[1, 0, 1], [0, 0, 1]]).pvalue).all()
    assert_close(fit.wald_test([[0, 0, 1]]).pvalue, fit.pvalue[:, 2], 1e-9)


def test_labels_of_any_kind_and_kept_fields(host):
    X, y, weights = series((), 40)
    cluster = np.arange(40) % 6
    want = ga.lstsq(X, y, weights=weights, cov_type="cluster", cluster=cluster, **GAPS)
    names = pd.Series([f"firm {each}" for each in cluster])
    for labels in (
        names,
        names.astype("category"),
        cluster / 2,
        cluster.astype("M8[D]"),
        names.sample(frac=1, random_state=0),
    ):
        fit = ga.lstsq(
            pd.DataFrame(X), y, weights=weights, cov_type="cluster", cluster=labels, keep=("coef", "stderr"), **GAPS
        )
        assert_close(fit.conf_int(), want.conf_int(), 1e-10)
    assert "n_clusters 6" in want.summary()


def test_a_model_needs_more_rows_than_lags(host):
    X, y, weights = series((), 40, missing=0)
    fit = ga.lstsq(X, y, weights=weights, over=ga.Groups(np.arange(40) < 6), cov_type="HAC", lags=6, **GAPS)
    assert fit.status.tolist() == [ga.Status.OK, ga.Status.TOO_FEW_ROWS]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "cluster"}, "needs cluster="),
        ({"cov_type": "HAC"}, "needs lags="),
        ({"cluster": np.arange(40)}, "needs cov_type='cluster'"),
        ({"cov_type": "HC1", "lags": 2}, "needs cov_type='HAC'"),
        ({"cov_type": "cluster", "cluster": ["a"] * 40}, "at least two clusters"),
        ({"cov_type": "cluster", "cluster": [1, 2]}, "has 2 labels"),
        ({"cov_type": "cluster", "cluster": [1, 2, np.nan, 3] * 10}, "no label for row 2"),
        ({"cov_type": "cluster", "cluster": ["a", None] * 20}, "no label for row 1"),
        ({"cov_type": "cluster", "cluster": np.ones((40, 2))}, "one label for each row"),
        ({"cov_type": "HAC", "lags": 40}, "at most 40 rows"),
        ({"cov_type": "HAC", "lags": 12, "over": ga.Rolling(10)}, "at most 10 rows"),
        ({"cov_type": "HAC", "lags": -1}, "whole number"),
        ({"cov_type": "HAC", "lags": 2.5}, "whole number"),
    ],
)
def test_slips_are_named(options, message):
    X, y, _ = series((), 40)
    for call in (ga.lstsq, ga.glm):
        with pytest.raises(ValueError, match=message):
            call(X, y, **options)
