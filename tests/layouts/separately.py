"""The oracle for a layout: one plain call for each model, on copies of its rows."""

import numpy as np
from scipy.linalg import null_space

import gpuaurora as ga
from tests.checks import assert_close, assert_equal

COUNTS = ("status", "nobs", "rank", "aliased")
LINEAR = ("coef", "stderr", "rss", "r2", "loglik")
GENERALISED = ("coef", "stderr", "deviance", "null_deviance", "loglik")


def table(n, seed=0, p=3):
    """An intercept, a dummy and normal columns; a normal response; counts; weights, some of them 0."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    X[:, 0], X[:, 1] = 1, rng.random(n) < 0.4
    weights = rng.uniform(0.2, 3, n) * (rng.random(n) > 0.1)
    return X, X.sum(axis=1) + rng.standard_normal(n), rng.poisson(np.exp(1.5 + 0.3 * X[:, -1])).astype(float), weights


def with_gaps(X, y, seed=1):
    rng = np.random.default_rng(seed)
    X, y = X.copy(), y.copy()
    X[rng.random(len(X)) < 0.03, -1] = y[rng.random(len(y)) < 0.1] = np.nan
    return X, y


def fit_over(backend, call, X, y, over, **options):
    on_device = {
        name: backend.put(value) if isinstance(value, np.ndarray) else value for name, value in options.items()
    }
    return call(backend.put(X), backend.put(y), over=over, on_status="ignore", **on_device)


def inestimable(X, used, table):
    """The terms that the `used` rows cannot tell apart, if the `table` has independent columns. By NumPy's SVD."""
    table = table[np.isfinite(table).all(axis=1)]
    norms = np.linalg.norm(table, axis=0)
    if not norms.all() or np.linalg.matrix_rank(table / norms) < X.shape[1]:
        return np.zeros(X.shape[1], bool)
    return np.linalg.norm(null_space(X[used] / norms, 1e-12), axis=1) > 1e-7


def assert_as_separate(backend, fit, call, models, rtol=1e-9, **options):
    """`models` yields ``(index, X, y, rows)``, where `rows` picks the model's share of each array in `options`."""
    names = LINEAR if call is ga.lstsq else GENERALISED
    got = {name: backend.get(getattr(fit, name)) for name in COUNTS + names}
    compared, models = 0, list(models)
    ragged = fit._matching.takes != "columns"
    table = np.concatenate([X for _, X, _, _ in models]) if ragged else None
    for index, X, y, rows in models:
        own = {name: value[rows] if isinstance(value, np.ndarray) else value for name, value in options.items()}
        want = call(X, y, on_status="ignore", device="numpy", **own)
        for name in COUNTS:
            assert_equal(got[name][index], getattr(want, name))
        masked = np.zeros(X.shape[1], bool)
        if ragged and want.status == ga.Status.RANK_DEFICIENT and options.get("method") != "svd":
            used = np.isfinite(X).all(axis=1) & np.isfinite(y) & (own.get("weights", 1) > 0)
            masked = inestimable(X, used, table)
        for name in names if want.status < ga.Status.NOT_CONVERGED else ():
            tolerance = 1e-14 if call is ga.lstsq and name == "coef" and options.get("method") is None else rtol
            wanted = (
                np.where(masked, np.nan, getattr(want, name)) if name in ("coef", "stderr") else getattr(want, name)
            )
            assert_close(got[name][index], wanted, tolerance, 1e-12 if call is ga.lstsq else 1e-7)
        compared += 1
    assert compared
