"""One small call of each kind, made from fresh objects as a long-running program would make it.

Each takes a backend and a number, which picks the data and the length of the models, and returns a device array.
"""

import numpy as np

import gpuaurora as ga
from gpuaurora.optimization import irls, lbfgs, modified_newton
from tests.curves.fitting import START, decay, decays
from tests.fitting import problem
from tests.optimization.problems import valley, valley_gradient
from tests.pspline.helpers import curve, put_sparse, series


def _rows(backend, number, batch=(3,)):
    X, y, _ = problem(batch, 40 + number % 200, seed=number)
    return backend.put(X), backend.put(y)


def lstsq(backend, number):
    return ga.lstsq(*_rows(backend, number)).pvalue


def lstsq_from_the_host(backend, number):
    return backend.put(ga.lstsq(*problem((3,), 40 + number % 200, seed=number)[:2]).coef)


def robust_tests(backend, number):
    return ga.lstsq(*_rows(backend, number), cov_type="HC3").wald_test([0, 1, 0]).pvalue


def glm(backend, number):
    X, y = _rows(backend, number)
    return ga.glm(X, abs(y), ga.families.Poisson(), ga.links.Log()).predict(X)


def firth(backend, number):
    X, y, _ = problem((3,), 40 + number % 200, seed=number)
    X[..., -1] = np.arange(y.shape[-1]) < 3
    y[0, :3] = 0  # which separates the first model
    return ga.glm(backend.put(X), backend.put(abs(y)), "poisson", firth="fallback").pvalue


def pooling(backend, number):
    X, y = _rows(backend, number, (8,))
    family = ga.families.NegativeBinomial(ga.pooled_theta(X, y * y))
    fit = ga.glm(X, y * y, family, dispersion="estimate")
    return ga.fdr(fit.moderate(y.mean(axis=1)).pvalue) + fit.moderate().pvalue


def groups(backend, number):
    X, y = _rows(backend, number, ())
    return ga.lstsq(X, y, over=ga.Groups(backend.put(np.arange(len(y)) % 3))).residuals(X, y)


def scan(backend, number):
    X, y = _rows(backend, number, ())
    columns = np.random.default_rng(number).integers(0, 3, (3, len(y)), np.int8)
    return ga.lstsq(X, y, over=ga.Scan(backend.put(columns))).coef


def smooth(backend, number):
    x, y, _ = series((3,), 40 + number % 200, seed=number)
    return ga.smooth(backend.put(x), backend.put(y), n_basis=6, lam=1.0 + number).stderr(backend.put(x))


def curves(backend, number):
    t, y, _ = map(backend.put, decays(3, 23 + number % 40, seed=number))
    return ga.curve_fit(decay, t, y, START, bounds=(0, 4.5)).predict_interval(t)[1]


def sparse(backend, number):
    B, z, w, S = curve(200 + number % 200, 12, seed=number)
    arrays = put_sparse(backend, B), backend.put(z), backend.put(w), put_sparse(backend, S)
    return ga.optimization.solve_sparse_penalized_ls(*arrays, 1.0 + number)[0]


def minimisers(backend, number):
    start = backend.put(np.random.default_rng(number).uniform(0.8, 1.2, (3, 5)))
    method = modified_newton if number % 2 else lbfgs
    return method(lambda x: valley(x) + number, start, grad_fn=valley_gradient, max_iter=12).x


def reweighting(backend, number):
    X, y = _rows(backend, number, ())
    options = {"design_matrix": X, "response": y, "link": ga.links.Identity(), "variance_fn": lambda mu: 1 + 0 * mu}
    return irls(lambda b: ((y - X @ b) ** 2).sum(), backend.put(np.zeros(3)), **options).x


def _dates(n):
    """Out of order, with a gap."""
    return np.append(np.datetime64("2020-01-01") + np.arange(n - 1)[::-1] * 2, np.datetime64("NaT"))


def clusters(backend, number):
    X, y = _rows(backend, number)
    labels = backend.put(np.arange(y.shape[-1]) % 7)
    return ga.lstsq(X, y, cov_type="cluster", cluster=labels).wald_test(np.eye(3)[1:]).pvalue


def newey_west(backend, number):
    return ga.lstsq(*_rows(backend, number), cov_type="HAC", lags=3).pvalue


def ar1(backend, number):
    return ga.lstsq(*_rows(backend, number), errors="ar1").pvalue


def windows_in_time(backend, number):
    X, y = _rows(backend, number, ())
    over = ga.Rolling("40D", groups=backend.put(np.arange(len(y)) % 2), times=_dates(len(y)))
    return ga.lstsq(X, y, over=over).residuals(X, y, lag=1)


def half_life(backend, number):
    X, y = _rows(backend, number, ())
    return ga.lstsq(X, y, over=ga.Rolling(halflife="20D", times=_dates(len(y)))).pvalue


CALLS = (lstsq, lstsq_from_the_host, robust_tests, glm, groups, scan, smooth, sparse, minimisers, reweighting)
CALLS += firth, pooling, curves, clusters, newey_west, ar1, windows_in_time, half_life
