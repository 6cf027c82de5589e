"""Inputs that must cost no more than their size asks for. Work is counted in rows read, so nothing is timed."""

import mpmath
import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.work import watch_passes


@pytest.fixture
def rows_read(backend, monkeypatch):
    """The rows that the passes of least squares have taken, over all models, since this was last called."""
    passes = watch_passes(backend, monkeypatch, ignoring=("span_cross", "windows"))

    def length(rows):
        if rows.height is None:
            return rows.count * rows.n
        return int(backend.get(rows.per_model(backend.xp, rows.end) - rows.per_model(backend.xp, rows.begin)).sum())

    return lambda: sum(length(passes.pop()) for _ in range(len(passes)))


def exactly(X, y, weights):
    with mpmath.workdps(80):
        A, w = mpmath.matrix(np.c_[X, y].tolist()), weights.tolist()
        p = X.shape[1]
        G = mpmath.matrix(
            [[mpmath.fsum(w[k] * A[k, i] * A[k, j] for k in range(len(y))) for j in range(p + 1)] for i in range(p + 1)]
        )
        inverse = mpmath.inverse(G[:p, :p])
        coef = inverse * G[:p, p]
        rss = abs(G[p, p] - (G[p, :p] * coef)[0])
        return (
            np.array(coef.tolist(), float).ravel(),
            float(rss),
            [float(mpmath.sqrt(inverse[j, j] * rss / (len(y) - p))) for j in range(p)],
        )


@pytest.mark.parametrize("case", ["large mean", "epoch seconds", "weighted", "exact"])
@pytest.mark.sampled
def test_expanding_windows_far_from_zero_do_not_go_back_to_their_rows(backend, rows_read, case):
    rng, n = np.random.default_rng(0), 1300
    noise, seconds = rng.normal(size=n), 1.7e9 + np.arange(n) / 100
    X = np.c_[np.ones(n), rng.normal(size=n) if case == "large mean" else seconds]
    y = {"large mean": 1.7e9 + noise, "epoch seconds": noise, "weighted": seconds + noise, "exact": seconds - 1.7e9}[
        case
    ]
    weights = rng.random(n) if case == "weighted" else None
    reads = []
    for end in (1024, n):  # the shorter windows may read their rows, as their number does not grow
        own = None if weights is None else weights[:end]
        fit = ga.lstsq(backend.put(X[:end]), y[:end], weights=own, over=ga.Rolling(None, 1000), on_status="ignore")
        reads.append(rows_read())
    assert reads[1] <= reads[0]
    for end in (1100, n):
        coef, rss, stderr = exactly(X[:end], y[:end], np.ones(end) if weights is None else weights[:end])
        assert_close(backend.get(fit.coef[end - 1]), coef, 2.3e-16)
        assert_close(backend.get(fit.rss[end - 1]), rss, 1e-14, 1e-40)
        assert_close(backend.get(fit.stderr[end - 1]), stderr, 1e-6, 1e-20)


def test_a_cube_with_gaps_takes_no_more_passes_if_they_propagate(backend, rows_read):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(30, 3)), rng.normal(size=(50, 30))
    y[::2, 7] = np.nan
    ga.lstsq(X, y, nan_policy="omit")
    omitting = rows_read()
    assert_equal(ga.lstsq(X, y, on_status="ignore").status, [3, 0] * 25)
    assert 0 < rows_read() <= omitting


@pytest.mark.parametrize("p", [40, 90])
def test_many_aliased_and_empty_columns(backend, p):
    """The first of each kind stays, and the models of a batch lose different ones."""
    rng = np.random.default_rng(2)
    base, source = rng.normal(size=(3, 50, 13)), rng.integers(0, 13, (3, p))
    base[..., 0], y = 0, rng.normal(size=(3, 50))
    fit = ga.lstsq(backend.put(np.take_along_axis(base, source[:, None], axis=2)), y, on_status="ignore")
    for model in range(3):
        kinds, first = np.unique(source[model], return_index=True)
        kinds, first = kinds[kinds > 0], first[kinds > 0]
        want = np.zeros(p)
        want[first] = np.linalg.lstsq(base[model][:, kinds], y[model])[0]
        assert_close(backend.get(fit.coef[model]), want, 1e-11)
