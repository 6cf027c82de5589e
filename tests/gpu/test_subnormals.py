"""Inputs of subnormal float32, which CuPy's own kernels take for zero, give what the same values give in float64."""

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora.optimization import irls, lbfgs, solve_sparse_penalized_ls
from gpuaurora.splines import BSplineBasis, tensor_basis
from tests.checks import assert_close
from tests.fitting import problem

# Values under 1 become subnormal. The others stay normal, so that losing the first kind raises no alarm.
TINY, N = 2.0**-126, 40
RNG = np.random.default_rng(0)
X, Y, WEIGHTS = problem((), N)
INPUTS = {"X": X, "y": abs(Y), "w": WEIGHTS, "x": RNG.random(N), "columns": RNG.normal(size=(2, N))}
INPUTS |= {"labels": (1 + np.arange(N) % 2) / 4, "offset": RNG.normal(size=N), "huge": 1e200 * Y}
INPUTS |= {"L": np.array([[0, 0.5, 2], [0, 1, 4], [0.5, 0, 0]]), "value": np.array([0.5, 1, 0.25])}
INPUTS |= {"start": np.array([0.5, 2, 0.25]), "lam": np.array(0.5)}
QUIET = {"on_status": "ignore"}


def linear(X, y, w, **options):
    fit = ga.lstsq(X, y, weights=w, **QUIET, **options)
    return fit.coef, fit.stderr, fit.nobs


def scan(X, y, w, columns):
    return linear(X, y, w, over=ga.Scan(columns), nan_policy="omit")


def robust_scan(X, y, w, columns):
    fit = ga.lstsq(X, y, weights=w, over=ga.Scan(columns, missing=0), nan_policy="omit", cov_type="HC3")
    return fit.stderr, fit.predict(X, columns=columns), fit.leverage(X, w, columns=columns)


def groups(X, y, w, labels):
    fit = ga.lstsq(X, y, weights=w, over=ga.Groups(labels), cov_type="HC1")
    return fit.coef, fit.stderr, fit.groups, fit.residuals(X, y), fit.predict(X, groups=labels)


def windows(X, y, w):
    return [field[30:] for field in linear(X, y, w, over=ga.Rolling(30), cov_type="HC0")]


def rescaled(X, huge, w):
    return linear(X, huge, w, method="svd")


def hypotheses(X, y, L, value):
    fit = ga.lstsq(X, y)
    return fit.wald_test(L, value).statistic, fit.wald_test(L[0], value[0]).statistic, fit.wald_test(L).df


def generalised(X, y, w, offset):
    fit = ga.glm(X, y, "gaussian", weights=w, offset=offset, cov_type="HC3", **QUIET)
    return fit.coef, fit.stderr, fit.null_deviance, fit.loglik, fit.residuals(X, y, weights=w, offset=offset)


def positive(X, y, w):
    fit = ga.glm(X, y, "gamma", ga.links.Log(), weights=w, **QUIET)
    return fit.coef, fit.stderr, fit.loglik, fit.leverage(X, weights=w)


def smooth(x, y, w, lam):
    fit = ga.smooth(x, y, weights=w, n_basis=6, lam=lam, **QUIET)
    return fit.fitted, fit.edf, fit.predict(x), fit.lam


def chosen_smoothness(x, y, w):
    return (ga.smooth(x, y, weights=w, n_basis=6).fitted,)


def bases(x, X):
    basis = BSplineBasis(BSplineBasis.create_knots(x, n_basis=6))
    return basis.knots, basis.basis_matrix(x), tensor_basis(X, X).toarray()


def sparse(X, y, w):
    return (solve_sparse_penalized_ls(X, y, w, 0 * X[:3], 0.0)[0],)


def factors(X, y, w):
    qr = ga.linalg.qr(X)
    return qr.r, qr.q, ga.linalg.fsum(y), ga.linalg.exact_xtr(X, y), qr.apply_qt(y), ga.links.Log().link(w)


def minimisers(start):
    return (lbfgs(lambda b: 0 * b.sum(axis=-1), start).x,)


def reweighting(X, y, offset, start):
    options = {"design_matrix": X, "response": y, "link": ga.links.Identity(), "variance_fn": lambda mu: 1 + 0 * mu}
    return (irls(lambda b: b.sum() * 0, start, offset=offset, **options).x,)


CALLS = scan, robust_scan, groups, windows, rescaled, hypotheses, generalised, positive, smooth, chosen_smoothness
CALLS += bases, sparse, factors, minimisers, reweighting


def parameters(call):
    return call.__code__.co_varnames[: call.__code__.co_argcount]


@pytest.mark.parametrize(
    ("call", "name"), [(call, name) for call in CALLS for name in parameters(call) if name != "huge"]
)
@pytest.mark.sampled
def test_one_input_is_tiny(backend, call, name):
    tiny = np.asarray(TINY * INPUTS[name], np.float32)
    inputs = {other: backend.put(INPUTS[other]) for other in parameters(call)}
    got, want = (call(**inputs | {name: backend.put(tiny.astype(dtype))}) for dtype in ("f4", "f8"))
    for one, other in zip(got, want, strict=True):
        assert np.isfinite(backend.get(other)).all()
        assert_close(backend.get(one), backend.get(other), 1e-7)
