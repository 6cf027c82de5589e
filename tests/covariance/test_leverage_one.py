"""HC2 and HC3 where a row is fitted by force: NaN for the terms that it moves, and the usual value for the others."""

import numpy as np
import pytest
import statsmodels.api as sm

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.dask.helpers import cut

POWERS = {"HC2": 1, "HC3": 2}


def sandwich(X, scores, weights, power):
    """By NumPy, for a design that has no row of leverage 1."""
    bread = np.linalg.inv(X.T @ (X * weights[:, None]))
    leverage = weights * np.einsum("ij,jk,ik->i", X, bread, X)
    return bread @ (X.T * (scores**2 / (1 - leverage) ** power)) @ X @ bread


def wanted_cov(family, X, y, weights, power):
    if family is None:
        return sandwich(X, weights * sm.WLS(y, X, weights).fit().resid, weights, power)
    mu = sm.GLM(y, X, sm.families.Poisson(), var_weights=weights).fit(tol=1e-13).mu
    return sandwich(X, weights * (y - mu), weights * mu, power)


def robust(backend, family, X, y, **options):
    options = {name: backend.put(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}
    X, y = backend.put(X), backend.put(y)
    return ga.glm(X, y, family, **options) if family else ga.lstsq(X, y, **options)


@pytest.mark.parametrize("family", [None, "poisson"])
@pytest.mark.parametrize("cov_type", POWERS)
@pytest.mark.sampled
def test_a_cubic_in_years_with_a_dummy_for_one(backend, family, cov_type):
    rng = np.random.default_rng(0)
    year, y = np.arange(1990.0, 2021), rng.poisson(30, 31).astype(float)
    X = np.concatenate([np.broadcast_to(np.vander(year, 4), (31, 31, 4)), np.eye(31)[..., None]], axis=2)
    stderr = backend.get(robust(backend, family, X, y, cov_type=cov_type).stderr)
    assert_equal(np.isnan(stderr), np.broadcast_to([0, 0, 0, 0, 1], (31, 5)))
    centred = np.vander(year - 2005, 4)  # has the same leading coefficient
    for b, rest in enumerate(~np.eye(31, dtype=bool)):
        cov = wanted_cov(family, centred[rest], y[rest], np.ones(30), POWERS[cov_type])
        assert_close(stderr[b, 0], np.sqrt(cov[0, 0]), 1e-5)


@pytest.mark.parametrize("family", [None, "poisson"])
def test_a_level_with_one_row(backend, family):
    """Alone in the baseline, a row moves the intercept and every contrast with it, but not the slope."""
    rng = np.random.default_rng(1)
    level = np.array([[0, *[1, 2] * 10], [1, *[0, 2] * 10], [0, 1, 2] * 7])
    X = np.stack([np.ones((3, 21)), rng.normal(size=(3, 21)), level == 1, level == 2], axis=-1)
    y, weights = rng.poisson(9, (3, 21)) + 1.0, rng.uniform(0.5, 2, 21)
    y[:, 5], weights[8] = np.nan, 0
    fit = robust(backend, family, X, y, weights=weights, cov_type="HC3", nan_policy="omit")
    assert_equal(np.isnan(backend.get(fit.pvalue)), [[1, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0]])
    rows, kept = np.setdiff1d(np.arange(1, 21), [5, 8]), [0, 1, 3]
    for b in range(2):
        cov = wanted_cov(family, X[b][np.ix_(rows, kept)], y[b, rows], weights[rows], 2)
        assert_close(backend.get(fit.wald_test([0, 2, 0, 0]).stderr)[b], 2 * np.sqrt(cov[1, 1]), 1e-7)
    assert_close(backend.get(fit.cov)[1][np.ix_(kept, kept)], cov, 1e-6)
    assert_equal(np.isnan(backend.get(fit.wald_test(np.eye(4)[[1, 3]]).pvalue)), [1, 0, 0])


@pytest.mark.parametrize("call", [ga.lstsq, ga.glm])
def test_a_shared_design_groups_and_blocks_of_rows(call):
    rng = np.random.default_rng(2)
    X, y = np.column_stack([np.ones(200), rng.normal(size=200), np.arange(200) == 7]), rng.normal(size=(2, 200))
    rest = np.arange(200) != 7
    cov = [wanted_cov(None, X[rest, :2], each[rest], np.ones(199), 2) for each in y]
    want = np.pad(np.sqrt(np.diagonal(cov, 0, 1, 2)), ((0, 0), (0, 1)), constant_values=np.nan)
    assert_close(call(X, y, cov_type="HC3").stderr, want, 1e-9)
    assert_close(call(cut(X, 120), cut(y, 2, 120), cov_type="HC3").stderr, want, 1e-9)
    grouped = call(np.tile(X, (2, 1)), y.ravel(), over=ga.Groups(np.arange(400) // 200), cov_type="HC3", keep="stderr")
    assert_close(grouped.stderr, want, 1e-9)


@pytest.mark.parametrize("cov_type", ["HC0", "HC2", "HC3"])
def test_small_variances_keep_their_digits(backend, cov_type):
    rng = np.random.default_rng(0)
    group = np.arange(40) % 2
    y = rng.normal(size=40) * np.where(group, np.geomspace(1, 1e-12, 13)[:, None], 1)
    fit = robust(backend, None, np.eye(2)[group], y, cov_type=cov_type)
    inflation = (20 / 19) ** POWERS.get(cov_type, 0)
    assert_close(backend.get(fit.stderr)[:, 1], np.sqrt(y[:, 1::2].var(axis=1) / 20 * inflation), 1e-12)
