"""The default method takes the Gram route only where every figure stays as accurate as by QR."""

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora import Status
from gpuaurora import _dispatch as dispatch
from gpuaurora._backend.numpy import exact_gram
from gpuaurora._rows import Rows
from gpuaurora._rules import EPS, gram_precision
from tests.checks import assert_close, assert_digits, assert_equal, assert_same_fit, assert_within_ulp
from tests.fitting import conditioned, fit_on, problem, with_ones
from tests.oracles import exact_fit, fractions, scaled_condition

DISCRETE = ("status", "rank", "aliased", "nobs")


def on_cpu(X, y, weights=None, **options):
    return ga.lstsq(X, y, weights=weights, device="cpu", on_status="ignore", **options)


def models_through(monkeypatch, device, primitive):
    """A list that gains the number of models in each call of a primitive."""
    counts, original = [], getattr(device, primitive)

    def counted(rows, *arguments):
        counts.append(rows.count)
        return original(rows, *arguments)

    monkeypatch.setattr(device, primitive, counted)
    return counts


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize(("n", "p"), [(5, 2), (30, 5), (40, 11), (48, 13)])
def test_both_sides_of_each_threshold(n, p, weighted):
    """The factor is corrected from a condition number of about 4, twice from 1e4, and left to QR from 3e5."""
    rng = np.random.default_rng([n, p, weighted])
    X = np.array([conditioned(rng, n, p, c) for c in (2, 4, 5, 7, 1e2, 1e4, 1e5, 3e5, 6e5, 1e6, 3e6)])
    y = (X / np.linalg.norm(X, axis=1, keepdims=True)).sum(axis=2) + 0.01 * rng.normal(size=X.shape[:2])
    weights = 10 ** rng.uniform(-1, 1, y.shape) if weighted else np.ones(y.shape)
    fit = on_cpu(X, y, weights if weighted else None)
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
def test_small_coefficients_and_residuals_on_both_sides_of_what_one_pass_resolves(monkeypatch, shared, levels):
    rng = np.random.default_rng([shared, levels])
    X = with_ones(*(rng.choice([0.1, 0.7], (2, 200)) if levels else rng.normal(3, 1, (2, 200))))
    noise = rng.normal(size=200)
    noise -= X @ np.linalg.lstsq(X, noise)[0]
    y = [X @ [1.1, 0.3, small] + noise for small in np.geomspace(1e-2, 1e-9, 15)]
    y += [X @ [1.1, 0.3, 2.3] + small * noise for small in np.geomspace(1e-1, 1e-6, 11)]
    refined = models_through(monkeypatch, dispatch.CPU, "gradient_parts")
    fit, want = on_cpu(X if shared else np.array([X] * len(y)), y), [exact_fit(X, response) for response in y]
    assert 5 < refined[0] < 21
    assert_within_ulp(fit.coef, np.array([model.coef for model in want]))
    assert_digits(fit.rss, [model.rss for model in want], 14.5)


@pytest.mark.parametrize("kind", ["random", "constant", "two values", "weighted"])
@pytest.mark.parametrize("n", [7, 300, 2500])
def test_the_products_are_as_precise_as_the_rules_assume(n, kind):
    rng = np.random.default_rng(n)
    Z = rng.normal(size=(n, 3)) * [1e-8, 1, 1e30]
    Z = {"constant": Z[[0] * n], "two values": Z[rng.integers(0, 2, n)]}.get(kind, Z)
    weights = 10 ** rng.uniform(-9, 9, n) if kind == "weighted" else None
    (hi, lo, unit, _), _ = exact_gram.own_products(dispatch.CPU, Rows(Z[:, :2], Z[:, 2], weights, ()))
    exact = fractions(Z * unit)
    want = (exact.T * (1 if weights is None else fractions(weights))) @ exact
    norms = np.sqrt(hi[0].diagonal())
    error = (fractions(hi[0]) + (fractions(lo[0]) + fractions(lo[0].T)) / 2 - want).astype(float) / np.outer(
        norms, norms
    )
    assert_close(error, 0, atol=gram_precision(min(n, exact_gram.segment_rows(2)), 2))


@pytest.mark.parametrize("p", [4, 12])
@pytest.mark.parametrize("tol", [None, 1e-7, 1e-3, 1e-15])
def test_rank_and_the_constant_are_decided_as_by_qr(p, tol):
    rng = np.random.default_rng(p)
    gaps = np.concatenate([[0], np.geomspace(3e-15, 3e-2, 27)])[:, None]
    X, y = rng.normal(size=(2, len(gaps), 60, p)), rng.normal(5, 1, 60)
    X[0, ..., 2] = X[0, ..., 0] - 3 * X[0, ..., 1] + gaps * rng.normal(size=60)
    X[1, ..., 2] = 1 - X[1, ..., 0] + gaps * rng.normal(size=60)
    fit, want = on_cpu(X, y, tol=tol), on_cpu(X, y, tol=tol, method="qr")
    assert_same_fit(fit, want, DISCRETE)
    assert_close(fit.r2, want.r2, 0, 1e-13)
    assert_close(fit.coef, want.coef, 1e-14)
    assert np.ptp(fit.r2[1]) > 0.01  # some are centred and some are not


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
@pytest.mark.parametrize(("n", "p"), [(12, 3), (50, 7), (50, 13), (2100, 4)])
def test_ordinary_designs_need_no_qr_and_fit_alone_as_in_a_batch(monkeypatch, kind, n, p):
    X, y, weights = ordinary(kind, n, p)
    want = on_cpu(X, y, weights, nan_policy="omit", method="qr")
    folded = models_through(monkeypatch, dispatch.CPU, "fold_parts")
    fit = on_cpu(X, y, weights, nan_policy="omit")
    assert not folded
    assert_same_fit(fit, want, DISCRETE)
    assert_same_fit(fit, want, ["coef", "rss", "stderr", "loglik"], 1e-13)
    assert_close(fit.r2, want.r2, 0, 1e-14)
    for model in (0, 1, 5):
        own = None if weights is None else weights[model]
        assert_same_fit(on_cpu(X[model], y[model], own, nan_policy="omit"), fit[model])


@pytest.mark.parametrize(("n", "p"), [(9, 2), (70, 5), (300, 14), (2100, 3)])
def test_a_response_to_a_shared_design_does_not_depend_on_its_place(n, p):
    X, y, _ = problem((29,), n, p)
    whole = on_cpu(X[0], y)
    assert_same_fit(whole, on_cpu(np.array([X[0]] * 29), y, method="qr"), ["coef", "stderr", "rss"], 1e-14)
    for some in (np.s_[1:3], np.s_[3:20], np.s_[::-1]):
        fit = on_cpu(X[0], y[some])
        assert_same_fit(fit, whole[some])
        assert_equal(fit.residuals(X[0], y[some]), whole[some].residuals(X[0], y[some]))


def test_a_model_of_several_stretches(monkeypatch):
    monkeypatch.setattr(exact_gram, "STRETCH", 7)
    X, y, weights = problem((2,), 5000)
    X[:, :2500, 1] *= 1e-20
    assert_same_fit(on_cpu(X, y, weights), on_cpu(X, y, weights, method="qr"), ["coef", "stderr", "rss", "r2"], 1e-14)


def test_the_gpu_tries_the_gram_kernel_only_on_wide_and_nearly_orthogonal_columns(gpu, monkeypatch):
    X, y, _ = problem((6,), 400, 32)
    X[1, :, 0] = X[1, ::-1, 1]  # no constant
    X[2, :, 1:] += 3  # seen in the first rows
    X[3, :, 2] = X[3, :, 3:].sum(axis=1) / 5 + 0.01 * X[3, :, 2]  # seen only in the factor
    X[4, :, 0] += 1e-9 * X[4, ::-1, 1]  # too nearly constant to tell
    y[5, 7] = np.nan
    tried, refitted = (models_through(monkeypatch, dispatch.gpu(), name) for name in ("gram_parts", "fit"))
    fit = fit_on(gpu, X, y)
    assert (tried, refitted) == ([5], [3])
    want = on_cpu(X, y, method="qr")
    assert_same_fit(fit, want, DISCRETE)
    assert_close(fit.coef, want.coef, 1e-15)
    assert_close(fit.r2, want.r2, 0, 1e-14)
    assert_close(fit.stderr[:2], want.stderr[:2], 4e-15)
    assert_close(fit.stderr, want.stderr, 1e-12)
    for model in (0, 2, 3):
        assert_same_fit(fit_on(gpu, X[model], y[model]), fit[model], ["coef", "stderr", "r2"])
    tried.clear()
    fit_on(gpu, *problem()[:2])
    assert not tried


@pytest.mark.parametrize(("n", "p"), [(12, 2), (90, 5), (1500, 12)])
def test_responses_with_their_own_gaps_in_a_shared_design(monkeypatch, n, p):
    X, y, _ = problem((12,), n, p)
    X = X[0] + (np.arange(p) > 0) * 3
    y[np.random.default_rng(0).random(y.shape) < np.linspace(0, 0.6, 12)[:, None]] = np.nan
    X[3, 1], X[4, -1], y[:, 4], y[5, 4] = np.nan, 30, 1, np.nan
    want = on_cpu(np.array([X] * 12), y, nan_policy="omit", method="qr")
    folded = models_through(monkeypatch, dispatch.CPU, "fold_parts")
    fit = on_cpu(X, y, nan_policy="omit")
    assert sum(folded) <= 2
    assert_same_fit(fit, want, DISCRETE)
    assert_same_fit(fit, want, ["coef", "rss"], 1e-15)
    assert_same_fit(fit, want, ["stderr", "loglik"], 1e-13)
    assert_close(fit.r2, want.r2, 0, 1e-14)
    assert_same_fit(on_cpu(X, y[[7, 0]], nan_policy="omit"), fit[[7, 0]])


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


def test_a_design_of_zeros_takes_the_same_route_beside_a_bad_model():
    X, y, _ = problem((8,), p=1)
    X[1:], y[0, 0], X[0, 0] = 0, 1, np.nan
    assert_same_fit(on_cpu(X, y)[1:], on_cpu(X[1:], y[1:]))
