"""A P-spline for each of many series, and one large penalised system."""

import numpy as np
import scipy.optimize
from scipy.interpolate import BSpline

import gpuaurora as ga
from bench import data
from bench.case import Case, Job, Ours, Peer
from bench.peers import splines_cpu
from gpuaurora.optimization import solve_sparse_penalized_ls
from gpuaurora.splines import BSplineBasis, tensor_basis, tensor_penalty

LAMBDA = 100.0
CPU_PEER_SERIES = 4_000


def library(gpu):
    if not gpu:
        return np
    import cupy

    return cupy


def knots(k):
    return np.arange(-3, k + 1) / (k - 3)


def seasons(shape, gpu):
    """A noisy yearly cycle for each series, with 30% of its days missing."""
    (count, n, k), xp, rng = shape, library(gpu), data.generator(gpu)
    x = xp.linspace(0, 1, n)
    y = xp.sin(2 * np.pi * (x + rng.random((count, 1)))) + 0.3 * rng.standard_normal((count, n))
    y = xp.where(rng.random((count, n)) < 0.3, np.nan, y)
    D = np.diff(np.eye(k), 2, axis=0)
    return x, y, BSpline.design_matrix(data.to_host(x), knots(k), 3).toarray(), D.T @ D


def dense_fit(B, y, S, lam):
    """One series' fitted values, and its REML score."""
    used = ~np.isnan(y)
    C = B[used].T @ B[used] + lam * S
    coef = np.linalg.solve(C, y[used] @ B[used])
    squares = ((y - B @ coef)[used] ** 2).sum() + lam * coef @ S @ coef
    return B @ coef, (used.sum() - 2) * np.log(squares) + np.linalg.slogdet(C)[1] - (len(S) - 2) * np.log(lam)


def smoothing(shape, criterion):
    x, y, B, S = seasons(shape, gpu=True)

    def fixed(series):
        return dense_fit(B, data.to_host(y[series]), S, LAMBDA)[:1]

    def by_reml(series):
        values = data.to_host(y[series])
        best = scipy.optimize.minimize_scalar(lambda rho: dense_fit(B, values, S, np.exp(rho))[1], (2, 5))
        return dense_fit(B, values, S, np.exp(best.x))[:1]

    def call():
        return (ga.smooth(x, y, n_basis=shape[2], lam=criterion or LAMBDA).fitted,)

    xp, kind = library(True), "fixed lambda"
    inputs = xp.asarray(B), y, xp.asarray(LAMBDA * S)
    peer = Peer("PyTorch dense Cholesky, fixed lambda", kind, "splines_torch.dense_cholesky", inputs, reference=fixed)
    ours = Ours(call, {kind: 3}, tolerance=1e-5) if criterion else Ours(call, {kind: 10}, tolerance=1e-10)
    note = "Both sides return fitted values. Ours also has the edf and the dispersion."
    return Case(len(y), by_reml if criterion else fixed, [ours], [peer], (y,), note)


def smoothing_on_cpu(shape):
    x, y, B, S = seasons(shape, gpu=False)
    ours = Ours(
        lambda: (ga.smooth(x, y, n_basis=shape[2], lam=LAMBDA, device="cpu").fitted,), {"loop": 5}, tolerance=1e-10
    )
    inputs = B, y[:CPU_PEER_SERIES], LAMBDA * S
    peer = Peer("loop of SciPy banded solves", "loop", "splines_cpu.banded_loop", inputs, CPU_PEER_SERIES)
    return Case(len(y), lambda series: dense_fit(B, y[series], S, LAMBDA)[:1], [ours], [peer])


def system(shape, gpu):
    """A curve, or with two sizes a surface, through points in no order."""
    (n, *sizes), xp, rng = shape, library(gpu), data.generator(gpu)
    points, bases = rng.random((len(sizes), n)), [BSplineBasis(xp.asarray(knots(k))) for k in sizes]
    Bs = [basis.basis_matrix(x, sparse=True) for basis, x in zip(bases, points, strict=True)]
    Ss = [basis.penalty_matrix(sparse=True) for basis in bases]
    B, S = (Bs[0], Ss[0]) if len(sizes) == 1 else (tensor_basis(*Bs), tensor_penalty(*Ss))
    return B, xp.sin(9 * points).prod(axis=0) + 0.1 * rng.standard_normal(n), 0.5 + rng.random(n), S, LAMBDA


def solved(problem, **options):
    def call():
        beta, info = solve_sparse_penalized_ls(*problem, **options)
        assert info["success"], info["message"]
        return (beta[None],)

    return call


def checked_on_host(C, d):
    """The answer by SciPy's CG, to a far smaller residual than anyone is asked for."""
    M = scipy.sparse.diags_array(1 / C.diagonal())
    return lambda _: (scipy.sparse.linalg.cg(C, d, rtol=1e-12, M=M)[0],)


def on_gpu(shape):
    from bench.peers import splines_cupyx

    problem = system(shape, gpu=True)
    C, d = splines_cupyx.normal_equations(*problem)
    peers = [Peer("cupyx CG with Jacobi", "sparse", "splines_cupyx.cg", problem, tolerance=1e-5)]
    if len(shape) == 2:
        on_host = *(part.get() for part in problem[:4]), LAMBDA
        peers.append(Peer("cupyx, then SciPy's banded solve", "sparse", "splines_cupyx.banded_on_host", problem))
        peers.append(Peer("SciPy banded", "sparse", "splines_cpu.banded", on_host))
    ours = Ours(solved(problem), {"sparse": 3}, tolerance=1e-5)
    return Case(
        1, checked_on_host(C.get(), d.get()), [ours], peers, note="Both sides assemble the system, and solve it."
    )


def solve_alone(shape):
    import cupyx.scipy.sparse

    from bench.peers import splines_cupyx

    C, d = splines_cupyx.normal_equations(*system(shape, gpu=True))
    # With B = I and these weights, B'WB + S is C again, so there is next to nothing to assemble.
    identity, weights = cupyx.scipy.sparse.identity(len(d), format="csr"), library(True).full(len(d), 1e-3)
    ours = Ours(solved((identity, d / weights, weights, C - 1e-3 * identity, 1.0)), {"CG": 4}, tolerance=1e-5)
    peer = Peer("cupyx CG with Jacobi", "CG", "splines_cupyx.jacobi_cg", (C, d), tolerance=1e-5)
    note = "Both sides start from the assembled matrix. Ours also checks it, and shows that it is positive definite."
    return Case(1, checked_on_host(C.get(), d.get()), [ours], [peer], note=note)


def on_cpu(shape):
    problem = system(shape, gpu=False)
    peers = [
        Peer("SciPy banded", "sparse", "splines_cpu.banded", problem),
        Peer("SciPy CG with Jacobi", "sparse", "splines_cpu.cg", problem, tolerance=1e-5),
    ]
    ours = Ours(solved(problem, device="cpu"), {"sparse": 1}, tolerance=1e-5)
    return Case(1, checked_on_host(*splines_cpu.normal_equations(*problem)), [ours], peers)


def at_scale(shape):
    """Ten times the usual curve. The data are a line, which the penalty leaves alone."""
    (n, k), xp = shape, library(True)
    x, basis = data.generator().random(n), BSplineBasis(xp.asarray(knots(k)))
    problem = basis.basis_matrix(x, sparse=True), 1 + 2 * x, xp.ones(n), basis.penalty_matrix(sparse=True), LAMBDA
    return Case(1, lambda _: (1 + 2 * knots(k)[2:-2],), [Ours(solved(problem), tolerance=1e-9)])


def long_series(shape):
    (n, k), rng = shape, data.generator()
    x = rng.random(n)
    y, some = library(True).sin(40 * x) + 0.1 * rng.standard_normal(n), np.linspace(0.01, 0.99, 99)
    ours = Ours(lambda: (ga.smooth(x, y, n_basis=k, lam="reml").predict(some)[None],), tolerance=0.01)
    return Case(1, lambda _: (np.sin(40 * some),), [ours], note="Points in no order, and lambda by REML.")


SERIES, CURVE, SURFACE = (200_000, 365, 40), (2_000_000, 2_000), (2_000_000, 256, 256)
JOBS = [
    Job.sized("smooth", smoothing, SERIES, None),
    Job.sized("smooth by REML", smoothing, SERIES, "reml"),
    *(Job.sized("smooth one series", long_series, (n, 1_000)) for n in (1_000_000, 10_000_000)),
    Job.sized("sparse curve", on_gpu, CURVE),
    Job.sized("sparse curve", at_scale, (20_000_000, 20_000)),
    Job.sized("sparse surface", on_gpu, SURFACE),
    Job.sized("sparse surface, solve alone", solve_alone, SURFACE),
    Job.sized("CPU smooth", smoothing_on_cpu, (50_000, 365, 40), gpu=False),
    Job.sized("CPU sparse curve", on_cpu, (500_000, 2_000), gpu=False),
    Job.sized("CPU sparse surface", on_cpu, (200_000, 96, 96), gpu=False),
]
