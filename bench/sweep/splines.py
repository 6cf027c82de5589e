"""The cells of `smooth`, `splines` and the sparse solver. Shapes are series, points and functions.

The peers of `smooth` are given the basis where it is shared, and return only fitted values.
"""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.sparse

import gpuaurora as ga
from bench.case import Case, Ours, Peer
from bench.jobs.splines import LAMBDA, checked_on_host, knots, solved, system
from bench.peers import bases, splines_cpu
from bench.sweep.interfaces import as_library, finished
from bench.sweep.plan import INEXACT, STABLE, log_uniform

LOOPED = 100  # series


@dataclass(frozen=True)
class Variant:
    lam: float | str = LAMBDA
    omit: bool = False
    weights: bool = False
    own_points: bool = False  # which are then in no order
    dtype: type = np.float64
    library: str | None = None


VARIANTS = {
    "": Variant(),
    ", 30% missing": Variant(omit=True),
    ", weights": Variant(weights=True),
    ", own points": Variant(own_points=True),
    ", float32, 30% missing": Variant(omit=True, dtype=np.float32),
    ", PyTorch, 30% missing": Variant(omit=True, library="PyTorch"),
    " by REML": Variant("reml"),
    " by REML, 30% missing": Variant("reml", omit=True),
    " by REML, JAX, weights": Variant("reml", weights=True, library="JAX"),
    " by GCV, 30% missing": Variant("gcv", omit=True),
}


def penalty(k):
    D = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(k - 2, k))
    return (D.T @ D).tocsr()


def answer(x, y, weights, k, lam):
    B, S, used = bases.design((x - x.min()) / np.ptp(x), knots(k)), penalty(k).toarray(), ~np.isnan(y)
    y, w = np.where(used, y, 0).astype(float), used * (1.0 if weights is None else weights)
    gram = (B.T @ B.multiply(w[:, None])).toarray()

    def coef(lam):
        return np.linalg.solve(gram + lam * S, (w * y) @ B)

    def score(rho):
        b, C = coef(np.exp(rho)), gram + np.exp(rho) * S
        rss = w @ (y - B @ b) ** 2
        if lam == "gcv":
            return rss / (used.sum() - np.trace(np.linalg.solve(C, gram))) ** 2
        return (used.sum() - 2) * np.log(rss + np.exp(rho) * b @ S @ b) + np.linalg.slogdet(C)[1] - (k - 2) * rho

    if isinstance(lam, str):
        rho = min(np.arange(-8, 20, 0.5), key=score)
        lam = np.exp(scipy.optimize.minimize_scalar(score, (rho - 0.5, rho, rho + 0.5)).x)
    return (B @ coef(lam),)


def smoothing(plan, rng, shape, variant):
    count, n, k = shape
    x = rng.random((count, n)) if variant.own_points else np.linspace(0, 1, n)
    y = (np.sin(2 * np.pi * (x + rng.random((count, 1)))) + 0.3 * rng.standard_normal((count, n))).astype(variant.dtype)
    if variant.omit:
        y[rng.random(y.shape) < 0.3] = np.nan
    weights = rng.uniform(0.5, 1.5, y.shape) if variant.weights else None
    arrays, library = [plan.place(array) for array in (x, y, weights)], variant.library or plan.native
    ours, S, part = [as_library(library, array) for array in arrays], penalty(k), min(count, LOOPED)

    def call():
        fit = ga.smooth(*ours[:2], weights=ours[2], n_basis=k, lam=variant.lam, device=plan.device)
        return finished(library, fit.fitted)

    def reference(series):
        own = None if weights is None else weights[series]
        return answer(x[series] if variant.own_points else x, y[series], own, k, variant.lam)

    fixed = not isinstance(variant.lam, str)
    if variant.own_points:
        inputs = x[:part], y[:part], knots(k), S, LAMBDA
        peers = [Peer("loop of SciPy banded solves", INEXACT, "bases.banded_from_points", inputs, part)]
    else:
        B, method = bases.design(x, knots(k)).toarray(), "dense" if fixed else "spectral"
        inputs = plan.place(B.astype(y.dtype)), *arrays[1:], plan.place(S.toarray().astype(y.dtype))
        options, tolerance = (variant.omit, variant.lam), 1e-8 if fixed and y.itemsize == 8 else 1e-3
        peers = [
            Peer(f"{name} {method}", INEXACT, f"smoothing.{method}", (name, options, *inputs), tolerance=tolerance)
            for name in [plan.native, "PyTorch", "JAX"][: 3 if fixed or plan.gpu else 2]
        ]
        if fixed and variant.omit and not plan.gpu:
            inputs = B, y[:part], LAMBDA * S
            peers.append(Peer("loop of SciPy banded solves", INEXACT, "splines_cpu.banded_loop", inputs, part))
    return Case(count, reference, [Ours(call, tolerance=1e-9 if fixed else 1e-4)], peers)


def basis(plan, rng, shape, sparse):
    n, k = shape
    x, t = plan.place(rng.random(n)), plan.place(knots(k))
    functions = ga.splines.BSplineBasis(t)
    expected = scipy.interpolate.BSpline(knots(k), np.eye(k), 3)(x[:16].tolist())
    ours = Ours(lambda: bases.some_rows(functions.basis_matrix(x, sparse)))
    return Case(1, lambda _: (expected,), [ours], [Peer("design_matrix", STABLE, "bases.basis", (x, t, sparse))])


def surface_basis(plan, rng, shape):
    n, *sizes = shape
    A, B = (bases.design(plan.place(rng.random(n)), plan.place(knots(k))) for k in sizes)
    rows = (M[:16].toarray().tolist() for M in (A, B))
    expected = np.array([np.kron(a, b) for a, b in zip(*rows, strict=True)])
    ours = Ours(lambda: bases.some_rows(ga.splines.tensor_basis(A, B)))
    return Case(1, lambda _: (expected,), [ours], [Peer("products of the entries", STABLE, "bases.tensor", (A, B))])


def sparse(plan, rng, shape):
    problem = system(shape, plan.gpu)
    on_host = [part.get() if plan.gpu else part for part in problem[:4]]
    peers = [Peer("SciPy banded", INEXACT, "splines_cpu.banded", (*on_host, LAMBDA))]
    if plan.gpu:
        peers.append(Peer("cupyx CG with Jacobi", INEXACT, "splines_cupyx.cg", problem, tolerance=1e-5))
    else:
        peers.append(Peer("SciPy CG with Jacobi", INEXACT, "splines_cpu.cg", problem, tolerance=1e-5))
    ours = Ours(solved(problem, device=plan.device), tolerance=1e-5)
    return Case(1, checked_on_host(*splines_cpu.normal_equations(*on_host, LAMBDA)), [ours], peers)


def cells(plan):
    for name, variant in VARIANTS.items():
        rng = plan.rng("smooth", name)
        k = log_uniform(rng, 8, 60)
        n = log_uniform(rng, 4 * k, 2000)
        most = plan.size // (2 * (n + k * k))
        yield plan.job(f"smooth{name}", smoothing, (log_uniform(rng, most // 4, most), n, k), variant)
    rng = plan.rng("splines")
    yield plan.job("smooth by REML", smoothing, (1, 200, 20), Variant("reml"))
    long = 1, min(plan.size // 8, 10**7), log_uniform(rng, 50, 1000)
    yield plan.job("smooth, own points", smoothing, long, Variant(own_points=True))

    def points(cost):
        return log_uniform(rng, plan.size // (8 * cost), plan.size // cost)

    yield plan.job("basis_matrix", basis, (points(40), log_uniform(rng, 8, 60)), False)
    yield plan.job("basis_matrix, sparse", basis, (points(8), log_uniform(rng, 20, 2000)), True)
    yield plan.job("tensor_basis", surface_basis, (points(16), log_uniform(rng, 8, 60), log_uniform(rng, 8, 60)))
    for shape in [(1000, 30), (points(8), log_uniform(rng, 50, 5000))]:
        yield plan.job("sparse curve", sparse, shape)
    for low, high in [(8, 24), (25, 100)]:
        yield plan.job("sparse surface", sparse, (points(16), log_uniform(rng, low, high), log_uniform(rng, low, high)))
