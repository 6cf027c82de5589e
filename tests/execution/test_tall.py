"""One model that is taller than memory, read in row chunks."""

import numpy as np
import pytest
import statsmodels.api as sm

import gpuaurora as ga
from gpuaurora._device import choice
from tests.checks import assert_close, assert_equal
from tests.execution.helpers import assert_same_bits, awkward, capped, on_host, poisson, resident
from tests.fitting import problem

N, CAP = 12_000, 250_000
OPTIONS = [{}, {"method": "qr"}, {"method": "cholesky"}, {"method": "svd"}, {"pivoting": "norm"}, {"cov_type": "HC3"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_least_squares_keeps_every_bit(gpu, options):
    X, y, _ = awkward((3,), N)
    options = options | {"nan_policy": "omit"}
    want = resident(gpu, ga.lstsq, X, y, **options)
    with capped(gpu, 2 * CAP):
        assert_same_bits(ga.lstsq(X, y, on_status="ignore", **options), want)


def test_a_shared_design_that_does_not_fit(gpu):
    X, y, _ = awkward((4,), N)
    want = resident(gpu, ga.lstsq, X[1], y)
    with capped(gpu, 2 * CAP):
        assert_same_bits(ga.lstsq(X[1], y, on_status="ignore"), want)


@pytest.mark.parametrize("aliased", [False, True])
def test_a_generalised_model_keeps_every_bit(gpu, aliased):
    X, y, weights = problem((), N)
    X[:, 2], y = X[:, 1] if aliased else X[:, 2], np.round(abs(y))
    options = {"offset": np.log(weights), "cov_type": "HC1"}
    want = resident(gpu, poisson, X, y, **options)
    with capped(gpu, CAP):
        assert_same_bits(poisson(X, y, on_status="ignore", **options), want)


def test_a_nan_in_the_last_row_chunk_is_found(gpu):
    X, y, _ = problem((), N)
    y[-1] = np.nan
    with capped(gpu, CAP), pytest.raises(ValueError, match="contain NaN"):
        ga.lstsq(X, y, nan_policy="raise")


@pytest.fixture
def short_row_chunks(host, monkeypatch):
    monkeypatch.setattr(host.engine, "scratch_size", 2000)
    monkeypatch.setattr(choice.CPU, "least_jobs", lambda p: 1)


@pytest.mark.usefixtures("short_row_chunks")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(host, monkeypatch, options):
    X, y, weights = awkward((3,), 3001)
    options = options | {"weights": weights, "nan_policy": "omit", "on_status": "ignore"}
    fit = ga.lstsq(X, y, **options)
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 1)
    assert_same_bits(ga.lstsq(X, y, **options), fit)
    assert_same_bits(ga.lstsq(X[1], y[1], **options | {"weights": weights[1]}), fit[1])
    monkeypatch.setattr(host.engine, "scratch_size", 2**30)
    whole = ga.lstsq(X, y, **options)
    assert_equal(fit.status, whole.status)
    assert_close(fit.coef, whole.coef, 1e-13 if options.get("method") == "svd" else 2.3e-16)
    assert_close(fit.stderr, whole.stderr, 1e-12)


@pytest.mark.usefixtures("short_row_chunks")
def test_row_chunks_of_an_ill_conditioned_model_give_its_exact_coefficients():
    """Each row comes in two row chunks, with opposite errors, whose gradients must cancel to the last bit."""
    t = np.arange(1900.0, 3400.0)
    X, errors = np.tile(np.stack([t**0, t, t**2, t**3], axis=1), (2, 1)), 1e6 * np.cos(t).round(3) // 1
    fit = ga.lstsq(X, X @ [7, -3, 5, 2] + np.concatenate([errors, -errors]))
    assert_equal(fit.coef, [7, -3, 5, 2])


@pytest.mark.usefixtures("short_row_chunks")
def test_a_generalised_model_in_row_chunks_matches_statsmodels():
    X, y, weights = problem((), 3001)
    y = np.round(abs(y))
    want = sm.GLM(y, X, sm.families.Poisson(), offset=weights).fit(tol=1e-13)
    fit = poisson(X, y, offset=weights)
    assert_close(fit.coef, want.params, 1e-9)
    assert_close([*fit.stderr, fit.deviance, fit.null_deviance], [*want.bse, want.deviance, want.null_deviance], 1e-8)


def long_series(case):
    rng = np.random.default_rng(0)
    x = rng.random(3300)
    x = x if case == "shuffled" else np.sort(x)
    y, weights = np.sin(9 * x) + rng.normal(0, 0.1, (2, len(x))), None
    y[0, 1000:2100] = np.nan
    if case == "own x":
        x = np.stack([x, x**2])
    elif case == "weights":
        weights, x[::40] = 10 ** rng.uniform(-3, 3, y.shape), np.nan
    elif case == "huge":
        y[1] *= 1e150
    elif case == "invalid":
        y[1, -1] = np.inf
    return x, y, weights


@pytest.mark.parametrize("case", ["sorted", "shuffled", "own x", "weights", "huge", "invalid"])
def test_a_spline_in_row_chunks_is_that_of_the_whole(backend, monkeypatch, case):
    x, y, weights = long_series(case)
    options = {"weights": weights, "n_basis": 8, "on_status": "ignore", "lam": "reml" if case == "weights" else 0.3}
    whole = ga.smooth(x, y, **options)
    monkeypatch.setattr(backend.engine, "series_chunk", 1024)
    fit = ga.smooth(x, y, **options)
    assert_equal([fit.status, fit.nobs], [whole.status, whole.nobs])
    assert_equal(fit.knots, whole.knots)
    for name in ("coef", "fitted", "rss", "edf", "lam"):
        assert_close(getattr(fit, name), getattr(whole, name), 1e-5 if case == "weights" else 1e-9, 1e-10)
    assert_equal(on_host(ga.smooth(backend.put(x), backend.put(y), **options).fitted), fit.fitted)


def test_a_spline_that_is_taller_than_memory(gpu, monkeypatch):
    monkeypatch.setattr(choice.gpu(), "series_chunk", 1024)
    x = np.random.default_rng(0).random(20_000)
    with capped(gpu, 300_000):
        fit = ga.smooth(x, 1 + 2 * x, n_basis=8, lam=5.0)
    assert_close(fit.fitted, 1 + 2 * x, 1e-12)


@pytest.mark.parametrize("case", ["one model", "shared design", "groups"])
def test_rows_that_fit_on_the_gpu_are_read_in_row_chunks_if_their_copies_do_not(gpu, case):
    X, y, _ = problem((), N)
    X, y = gpu.put(X * 1e-200), gpu.put(np.stack([y, y * y]) if case == "shared design" else y)
    over = ga.Groups(gpu.put(np.maximum(np.arange(N) - (N - 400), 0) // 10)) if case == "groups" else None
    want = ga.lstsq(X, y, over=over, cov_type="HC3", on_status="ignore")
    with capped(gpu, (5 if over else 2) * CAP):
        got = ga.lstsq(X, y, over=over, cov_type="HC3", on_status="ignore")
    for name in ("coef", "stderr", "status"):
        assert_equal(on_host(getattr(got, name)), on_host(getattr(want, name)))


@pytest.mark.usefixtures("short_row_chunks")
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("call", [ga.lstsq, poisson], ids=["lstsq", "glm"])
@pytest.mark.sampled
def test_tall_groups_among_short_ones(monkeypatch, call, shuffled):
    labels = np.repeat(np.arange(7), [900, 20, 30, 4000, 800, 799, 1000])
    labels = np.random.default_rng(0).permutation(labels) if shuffled else labels
    X, y, weights = problem((), len(labels))
    y, options = np.round(abs(y)), {"cov_type": "HC3"}
    fit = call(X, y, weights=weights, over=ga.Groups(labels), **options)
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 1)
    for label in range(7):
        own = labels == label
        alone = call(X[own], y[own], weights=weights[own], over=ga.Groups(labels[own]), **options)
        assert_same_bits(alone[0], fit[label])
        family = sm.families.Poisson() if call is poisson else None
        assert_close(fit.coef[label], sm.GLM(y[own], X[own], family, var_weights=weights[own]).fit().params, 1e-6)
