"""Launches every kernel, on small inputs with ragged edges. ``make sanitize`` runs this under compute-sanitizer.

`ROUTES` launch each kernel at least once. `OTHER_SHAPES` add the other team shapes and ways of loading.
"""

import sys

import numpy as np

import gpuaurora as ga
from gpuaurora.optimization import lbfgs, modified_newton
from tests.conftest import GPU
from tests.curves import fitting as nonlinear
from tests.fitting import fit_on, problem
from tests.glm import fitting as generalised
from tests.optimization.problems import valley, valley_gradient
from tests.pspline.helpers import curve, scattered, series, smooth_on, solve_on, surface


def least_squares(gpu, n=37, p=4, **options):
    X, y, _ = problem((5,), n, p)
    X[3, :, -1], y[4, -1] = 0, np.nan
    assert fit_on(gpu, X, y, **options).status.tolist() == [0, 0, 0, 1, 3]


def shared_design(gpu, n=37, p=4):
    X, y, _ = problem((5,), n, p)
    assert not fit_on(gpu, X[0], y).status.any()


def sparse_responses(gpu, p=4, weighted=False):
    X, y, weights = problem((5,), 2 * p + 29, p)
    matrix = gpu.engine.scipy("sparse").csr_array(gpu.put(y * (y > np.median(y))))
    assert not ga.lstsq(gpu.put(X[0]), matrix, weights=gpu.put(weights[0]) if weighted else None).status.any()


def converted_rows(gpu, n=37, p=5):
    X, y, weights = problem((3,), n, p)
    y[:, ::5] = np.nan
    X = gpu.put(X.astype(np.float32))[::-1, ::-1]
    ga.lstsq(X, gpu.put(y), weights=gpu.put(weights), nan_policy="omit", pivoting="norm")


def leverage(gpu, p=4):
    X, y, _ = problem((3,), 37, p)
    assert np.allclose(fit_on(gpu, X, y).leverage(gpu.put(X)).sum(axis=-1), p)


def sandwich(gpu, n=37, p=4, **options):
    """The last model has a row of leverage 1, so its score vectors go through QR."""
    X, y, _ = problem((3,), n, p)
    X[2, :, -1] = np.arange(n) == 5
    stderr = fit_on(gpu, X, y, cov_type="HC3", **options).stderr
    assert np.argwhere(np.isnan(stderr)).tolist() == [[2, p - 1]]


def dependent(gpu, n=37, p=4, **options):
    X, y, _ = problem((3,), n, p)
    y[:, 5:30:4] = np.nan
    clusters = {"cluster": np.arange(n) % 11} if options.get("cov_type") == "cluster" else {}
    assert np.isfinite(fit_on(gpu, X, y, nan_policy="omit", **clusters, **options).stderr).all()


def residuals(gpu):
    X, y, _ = problem((3,), 37, 4)
    fit = fit_on(gpu, X, y)
    assert np.allclose(fit.residuals(gpu.put(X), gpu.put(y)) + fit.predict(gpu.put(X)), y)


def qr(gpu, n=21, p=5, pivoting="norm"):
    A = problem((3,), n, p)[0]
    factors = ga.linalg.qr(gpu.put(A), pivoting)
    pivoted = np.take_along_axis(A, gpu.get(factors.pivot)[:, None], axis=-1)
    assert np.allclose(gpu.get(factors.q) @ gpu.get(factors.r), pivoted)


def exact_sums(gpu):
    for n in 7, 50, 5000:
        assert gpu.get(ga.linalg.fsum(gpu.put(np.ones((3, n))))).tolist() == [n] * 3


def scan(gpu, p=3, weighted=False):
    X, y, weights = problem((), 141, p)
    columns = np.random.default_rng(0).integers(0, 3, (19, 141)).astype(np.int8)
    columns[2, 5] = -1
    over = ga.Scan(gpu.put(columns), missing=-1)
    assert not fit_on(gpu, X, y, weights if weighted else None, over=over, nan_policy="omit").status.any()


def pairs(gpu):
    X, y, _ = problem((4,), 141, 3)
    columns = np.random.default_rng(0).integers(0, 3, (19, 141)).astype(np.int8)
    over = ga.Scan(gpu.put(columns), terms="scanned", pairs=np.divmod(np.arange(0, 76, 3), 19))
    assert not fit_on(gpu, X[0], y, over=over).status.any()


def groups(gpu):
    X, y, _ = problem((), 1400)
    labels = np.random.default_rng(0).choice(5, 1400, p=[0.9, 0.04, 0.02, 0.02, 0.02])
    assert not fit_on(gpu, X, y, over=ga.Groups(labels)).status.any()
    generalised.glm_on(gpu, X, y > 4, "binomial", over=ga.Groups(labels))


def windows(gpu):
    X, y, _ = problem((), 301)
    for window in 9, 280:
        assert not fit_on(gpu, X, y, over=ga.Rolling(window)).status[window:].any()
    times = np.arange(301)[::-1] * np.timedelta64(1, "D")
    assert not fit_on(gpu, X, y, over=ga.Rolling(halflife="9D", times=times)).status[:-3].any()


def long_windows(gpu):
    """Large means, which two doubles cannot resolve."""
    X, y, _ = problem((), 1030)
    assert not fit_on(gpu, X + np.array([0, 1e9, 0]), y + 1e12, over=ga.Rolling(None)).status[9:].any()


def glm(gpu, n=37, p=3, separated=True, **options):
    X, y, _ = generalised.problem("binomial", n=n, p=p)
    if separated:
        y[2] = X[2, :, 1] > 0
    status = generalised.glm_on(gpu, X, y, "binomial", **options).status
    assert status.tolist() == [0, 0, ga.Status.SEPARATED if separated and "firth" not in options else 0]


def curves(gpu, n=23, **options):
    t, y, _ = nonlinear.decays(5, n)
    y[4, -1] = np.nan
    assert nonlinear.fit_on(gpu, t, y, **options).status.tolist() == [0, 0, 0, 0, 3]


def long_curves(gpu, p, n=300):
    X, y, _ = problem((3,), n, p)
    fit = ga.curve_fit(
        lambda x, *b: sum(map(np.multiply, x, b)), tuple(X.transpose(2, 0, 1)), y, np.zeros(p), device=gpu.device
    )
    assert np.allclose(fit.coef, ga.lstsq(X, y, device="numpy").coef)


def smoothing(gpu, n=45, **options):
    x, y, _ = series((3,), n)
    assert not smooth_on(gpu, x, y, n_basis=9, **options).status.any()


def sparse(gpu, system, method):
    assert solve_on(gpu, *system, 1.0, method)[1].success


def minimise(gpu, method, p=5, **options):
    start = gpu.put(np.linspace(0.8, 1.2, 3 * p).reshape(3, p))
    assert gpu.get(method(valley, start, grad_fn=valley_gradient, max_iter=4, **options).nit).all()


ROUTES = [
    (least_squares, {}),
    (least_squares, {"n": 1030, "method": "cholesky"}),
    (shared_design, {}),
    (sparse_responses, {}),
    (leverage, {}),
    (sandwich, {"n": 1030}),
    (dependent, {"errors": "ar1"}),
    (residuals, {}),
    (qr, {}),
    (scan, {}),
    (pairs, {}),
    (long_windows, {}),
    (glm, {"n": 1030, "separated": False}),
    (glm, {"separated": False, "cov_type": "HC0"}),
    (glm, {"firth": "fallback"}),
    (curves, {}),
    (curves, {"n": 1100}),
    (smoothing, {"lam": 1.0}),
    (sparse, {"system": curve(300, 21), "method": "direct"}),
    (sparse, {"system": curve(300, 21), "method": "cg"}),
    (minimise, {"method": lbfgs}),
    (minimise, {"method": modified_newton}),
]
OTHER_SHAPES = [
    *[(least_squares, {"n": 2 * p + 5, "p": p}) for p in (7, 9, 17, 23, 35, 39, 65, 130)],
    *[(least_squares, {"n": 1030, "p": p}) for p in (3, 39, 65)],
    *[(least_squares, {"n": 2 * p + 5, "p": p, "method": "cholesky"}) for p in (16, 39)],
    *[(least_squares, options) for options in ({"method": "svd"}, {"cov_type": "HC3"})],
    *[(sandwich, {"n": 2 * p + 5, "p": p}) for p in (17, 23, 39, 65)],
    (sandwich, {"method": "svd"}),
    *[
        (dependent, {"n": n, "p": p, **options})
        for n, p in ((37, 4), (8200, 4), (95, 39))
        for options in ({"cov_type": "cluster"}, {"cov_type": "HAC", "lags": 9}, {"errors": "ar1"})
    ],
    (glm, {"n": 137, "p": 11, "firth": "fallback"}),
    *[(shared_design, {"n": 2 * p + 29, "p": p}) for p in (13, 39)],
    (sparse_responses, {"p": 39, "weighted": True}),
    *[(converted_rows, {"n": 2 * p + 29, "p": p}) for p in (5, 18)],
    *[(qr, {"n": n, "p": p}) for n, p in ((3, 5), (70, 9), (300, 17), (40, 33), (1100, 3), (20, 530))],
    *[(qr, {"n": n, "p": p, "pivoting": None}) for n, p in ((70, 9), (4100, 2))],
    *[(scan, {"p": p, "weighted": True}) for p in (2, 29)],
    *[(route, {}) for route in (exact_sums, groups, windows)],
    *[(glm, {"n": 12 * p + 5, "p": p}) for p in (3, 11, 33, 40)],
    (glm, {"n": 1030, "p": 11, "cov_type": "HC3"}),
    (curves, {"n": 81, "family": "poisson", "bounds": (0, 4), "cov_type": "HC1"}),
    *[(long_curves, {"n": n, "p": p}) for n, p in ((40, 7), (300, 13), (1100, 32))],
    *[(smoothing, options) for options in ({}, {"lam": "gcv", "degree": 1, "order": 3}, {"n": 1100, "lam": 1.0})],
    *[(sparse, {"system": system, "method": "minres"}) for system in (surface(), scattered())],
    *[(minimise, {"method": method, "p": p}) for method in (lbfgs, modified_newton) for p in (13, 50)],
    (minimise, {"method": lbfgs, "p": 2100}),
]


def describe(route, options):
    shown = [f"{name}={getattr(value, '__name__', value)}" for name, value in options.items() if name != "system"]
    return " ".join([route.__name__, *shown])


def main():
    if GPU.name == "cuda":
        # Within a pool's blocks, the sanitizer would see neither the end of an array nor that it is unwritten.
        GPU.xp.cuda.set_allocator(None)
    elif "--emulated" not in sys.argv:
        sys.exit("there is no usable GPU")
    for route, options in ROUTES + OTHER_SHAPES:
        print(describe(route, options), flush=True)
        route(GPU, **options)
    GPU.xp.cuda.Device().synchronize()


if __name__ == "__main__":
    main()
