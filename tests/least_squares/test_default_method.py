"""The default method against exact answers, across conditions, small terms, gaps and shared designs."""

import numpy as np
import pytest

from gpuaurora import Status
from gpuaurora._linalg.rules import EPS
from tests.checks import assert_close, assert_digits, assert_equal, assert_same_fit, assert_within_ulp
from tests.fitting import assert_matches_lapack, conditioned, fit_on, problem, with_ones
from tests.oracles import exact_fit, fractions, lapack_fit, scaled_condition


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize(("n", "p"), [(5, 2), (40, 3), (48, 13)])
def test_every_figure_keeps_its_digits_as_the_condition_grows(backend, n, p, weighted):
    rng = np.random.default_rng([n, p, weighted])
    X = np.array([conditioned(rng, n, p, c) for c in (2, 4, 5, 7, 1e2, 1e4, 1e5, 3e5, 6e5, 1e6, 3e6)])
    y = (X / np.linalg.norm(X, axis=1, keepdims=True)).sum(axis=2) + 0.01 * rng.normal(size=X.shape[:2])
    weights = 10 ** rng.uniform(-1, 1, y.shape) if weighted else np.ones(y.shape)
    fit = fit_on(backend, X, y, weights if weighted else None)
    assert_equal(fit.status, Status.OK)
    for model, data in enumerate(zip(X, y, weights, strict=True)):
        want, error = exact_fit(*data), 8 * EPS * scaled_condition(data[0] * np.sqrt(data[2])[:, None])
        spread = np.sqrt(want.cov_unscaled.diagonal())
        assert_within_ulp(fit.coef[model], want.coef)
        assert_digits(fit.rss[model], want.rss, 14)
        assert_close(fit.stderr[model], want.stderr, error)
        assert_close(fit.cov_unscaled[model], want.cov_unscaled, 0, error * np.outer(spread, spread))
        assert_close(fit[model].leverage(data[0], data[2]).sum(), p, error)


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("levels", [False, True], ids=["continuous", "repeated values"])
def test_small_coefficients_and_residuals_are_exact(backend, shared, levels):
    rng = np.random.default_rng([shared, levels])
    X = with_ones(*(rng.choice([0.1, 0.7], (2, 200)) if levels else rng.normal(3, 1, (2, 200))))
    noise = rng.normal(size=200)
    noise -= X @ np.linalg.lstsq(X, noise)[0]
    y = [X @ [1.1, 0.3, small] + noise for small in np.geomspace(1e-2, 1e-9, 15)]
    y += [X @ [1.1, 0.3, 2.3] + small * noise for small in np.geomspace(1e-1, 1e-6, 11)]
    fit, want = fit_on(backend, X if shared else np.array([X] * len(y)), y), [exact_fit(X, each) for each in y]
    assert_within_ulp(fit.coef, np.array([model.coef for model in want]))
    assert_digits(fit.rss, [model.rss for model in want], 14.5)


def assert_as_on_complete_rows(fit, X, y, weights=None, kept=slice(None)):
    rows = ~np.isnan(X).any(axis=1) & ~np.isnan(y)
    want = lapack_fit(X[rows][:, kept], y[rows], None if weights is None else weights[rows])
    assert_equal(fit.nobs, rows.sum())
    assert_close(fit.coef[kept], want.coef, 1e-11, 1e-12)
    assert_close(fit.stderr[kept], want.stderr, 1e-11)
    assert_close(fit.rss, want.rss, 1e-11)


def ordinary(kind, n, p):
    X, y, weights = problem((6,), n, p)
    X[..., 1:] += 4
    if kind == "aliased":
        X[::2, :, 2], X[1, :, 1] = X[::2, :, 0] + X[::2, :, 1], 0
    elif kind == "dummies":
        X[..., 0], X[..., 1] = np.arange(n) % 2, 1 - np.arange(n) % 2
    elif kind == "no constant":
        X[..., 0] = X[..., 1] ** 2
    elif kind == "gaps":
        y[::2, ::3], X[1, 5, 2] = np.nan, np.nan
    return X, y, weights if kind == "weights" else None


@pytest.mark.parametrize("kind", ["uncentred", "aliased", "dummies", "no constant", "gaps", "weights"])
@pytest.mark.parametrize(("n", "p"), [(12, 3), (50, 13), (2100, 3)])
def test_ordinary_designs_match_lapack_and_fit_alone_as_in_a_batch(backend, kind, n, p):
    X, y, weights = ordinary(kind, n, p)
    fit = fit_on(backend, X, y, weights, nan_policy="omit")
    for model in (0, 1, 5):
        own = None if weights is None else weights[model]
        aliased = np.arange(p) == {0: 2, 1: 1}.get(model) if kind == "aliased" else np.zeros(p, bool)
        assert_equal(fit.aliased[model], aliased)
        assert_as_on_complete_rows(fit[model], X[model], y[model], own, ~aliased)
        assert_same_fit(fit_on(backend, X[model], y[model], own, nan_policy="omit"), fit[model])


@pytest.mark.parametrize(("n", "p"), [(9, 2), (48, 13), (2100, 3)])
def test_a_response_to_a_shared_design_does_not_depend_on_its_place(backend, n, p):
    X, y, _ = problem((29,), n, p)
    whole = fit_on(backend, X[0], y)
    assert_same_fit(whole, fit_on(backend, np.array([X[0]] * 29), y), ["coef", "stderr", "rss"], 1e-14)
    for some in (np.s_[1:3], np.s_[3:20], np.s_[::-1]):
        fit = fit_on(backend, X[0], y[some])
        assert_same_fit(fit, whole[some])
        assert_equal(fit.residuals(X[0], y[some]), whole[some].residuals(X[0], y[some]))


def test_a_tall_model_whose_column_changes_scale(backend):
    X, y, weights = problem((2,), 50_000)
    X[:, :25_000, 1] *= 1e-20
    assert_matches_lapack(fit_on(backend, X, y, weights), X, y, weights)


@pytest.mark.parametrize(("n", "p"), [(40, 3), (150, 13)])
def test_responses_with_their_own_gaps_in_a_shared_design(backend, n, p):
    X, y, _ = problem((12,), n, p)
    X = X[0] + (np.arange(p) > 0) * 3
    y[np.random.default_rng(0).random(y.shape) < np.linspace(0, 0.6, 12)[:, None]] = np.nan
    X[3, 1], X[4, -1], y[:, 4], y[5, 4] = np.nan, 30, 1, np.nan
    fit = fit_on(backend, X, y, nan_policy="omit")
    assert_equal(fit.status, Status.OK)
    for model, response in enumerate(y):
        assert_as_on_complete_rows(fit[model], X, response)
    assert_same_fit(fit_on(backend, X, y[[7, 0]], nan_policy="omit"), fit[[7, 0]])


@pytest.mark.parametrize(("cov_type", "power"), [("HC0", 0), ("HC2", 1), ("HC3", 2)])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_a_sandwich_keeps_small_variances(backend, cov_type, power, weighted):
    """The second group's residuals shrink from those of the first to far below their rounding."""
    rng = np.random.default_rng(0)
    group, sizes = np.arange(40) % 2, np.geomspace(1, 1e-12, 13)[:, None]
    X, y = with_ones(group), 5 + rng.normal(size=40) * np.where(group, sizes, 1)
    weights = rng.uniform(0.5, 2, 40) if weighted else np.ones(40)

    def variance_of_mean(level):
        leverage, values = fractions(weights[group == level]), fractions(y[:, group == level])
        leverage /= leverage.sum()
        residuals = values - (values @ leverage)[:, None]
        return (residuals**2 @ (leverage**2 / (1 - leverage) ** power)).astype(float)

    first, second = variance_of_mean(0), variance_of_mean(1)
    fit = fit_on(backend, X, y, weights if weighted else None, cov_type=cov_type)
    assert_close(fit.stderr, np.sqrt([first, first + second]).T, 1e-14)
    assert_close(fit.wald_test([1, 1]).stderr, np.sqrt(second), 1e-14, 1e-15)
    assert_same_fit(fit_on(backend, X, y[[9, 0]], weights if weighted else None, cov_type=cov_type), fit[[9, 0]])


@pytest.mark.parametrize("unit", [1e-300, 1e-95, 1e160])
@pytest.mark.parametrize("weight", [1, 1e150])
def test_a_shared_design_near_the_ends_of_the_range(backend, unit, weight):
    X, y, _ = problem()
    y[1, 3] = np.nan
    want = fit_on(backend, X[0], y, nan_policy="omit")
    weights = None if weight == 1 else np.full(40, weight)
    fit = fit_on(backend, X[0] * [1, unit, 1], y, weights, nan_policy="omit")
    assert_equal(fit.status, Status.OK)
    assert_close(fit.coef * [1, unit, 1], want.coef, 1e-14)
    assert_close(fit.stderr * [1, unit, 1], want.stderr, 1e-14)


def test_a_design_of_zeros_is_the_same_beside_a_bad_model(backend):
    X, y, _ = problem((8,), p=1)
    X[1:], y[0, 0], X[0, 0] = 0, 1, np.nan
    assert_same_fit(fit_on(backend, X, y)[1:], fit_on(backend, X[1:], y[1:]))


def test_many_empty_and_aliased_columns_in_any_place(backend):
    X, y, _ = problem((3,), 48, 13)
    aliased = np.zeros((3, 13), bool)
    aliased[0, 1::2] = aliased[1, [0, 3, 4, 5, 12]] = aliased[2, 1:-1] = True
    for model, j in np.argwhere(aliased):
        X[model, :, j] = 0 if j % 3 == 0 else X[model, :, :j].sum(axis=1)
    fit = fit_on(backend, X, y)
    assert_equal(fit.aliased, aliased)
    for model in range(3):
        assert_as_on_complete_rows(fit[model], X[model], y[model], kept=~aliased[model])
        assert_same_fit(fit_on(backend, X[model], y[model]), fit[model])
