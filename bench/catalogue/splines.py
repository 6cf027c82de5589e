"""The cases of `smooth`, `splines` and the sparse solver. Shapes are series if several, points and functions."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import scipy.sparse
from scipy.interpolate import BSpline

import gpuaurora as ga
from bench import reference
from bench.case import Case, Peer, Task, log_uniform, our_call
from bench.catalogue.common import spoiled
from bench.peers import splines
from bench.peers.libraries import library_named, peer_in
from gpuaurora.optimization import solve_sparse_penalized_ls

LAMBDA = 100.0
LOOPED, DECOMPOSED = 200, 10_000  # the most series for a peer that loops, and for one that finds eigenvectors of each
CHECKED_ROWS = 16  # of a basis
SMOOTH_NOTE = "both sides return fitted values, and ours the edf and dispersion too. Peers are given a shared basis."

# Each is a task, lambda or its criterion, and whether every series has points of its own, in no order.
SMOOTHS = {
    "": (Task(), LAMBDA),
    ", 30% missing": (Task(omit=True), LAMBDA),
    ", weights": (Task(weights=True), LAMBDA),
    ", own points": (Task(), LAMBDA, True),
    ", float32, 30% missing": (Task(omit=True, dtype=np.float32), LAMBDA),
    ", PyTorch, 30% missing": (Task(omit=True, library="PyTorch"), LAMBDA),
    " by REML": (Task(), "reml"),
    " by REML, 30% missing": (Task(omit=True), "reml"),
    " by REML, JAX, weights": (Task(weights=True, library="JAX"), "reml"),
    " by GCV, 30% missing": (Task(omit=True), "gcv"),
}


def knots(k):
    return np.arange(-3, k + 1) / (k - 3)


def penalty(k):
    D = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(k - 2, k))
    return (D.T @ D).tocsr()


def _smoothers(plan, task, lam, host, arrays, k):
    (x, y, _), S, given = host, penalty(k), not isinstance(lam, str)
    loop = partial(Peer.calling, "loop of SciPy banded solves", models=min(len(y), LOOPED))
    if x.ndim == 2:
        inputs = x[:LOOPED], y[:LOOPED], knots(k), S, lam
        return [loop(splines.banded_from_points, *inputs, tolerance=1e-8 if given else 1e-3)]
    B, method = splines.design(x, knots(k), sparse=False), splines.dense if given else splines.spectral
    part = min(len(y), DECOMPOSED) if not given and (task.omit or task.weights) else len(y)
    some = [array if array is None else array[:part] for array in arrays[1:]]
    inputs = plan.place(B.astype(y.dtype)), *some, plan.place(S.toarray().astype(y.dtype))
    fields = {"models": part, "tolerance": 1e-8 if given and y.itemsize == 8 else 1e-3}
    libraries = plan.libraries[: 3 if given or plan.gpu else 2]
    peers = [peer_in(name, method.__name__, partial(method, task.omit, lam), inputs, **fields) for name in libraries]
    if given and task.omit and not plan.gpu:
        peers.append(loop(splines.banded_loop, B, y[:LOOPED], lam * S))
    return peers


def smooth(plan, rng, shape, task, lam, own_points=False):
    """A noisy cycle for each series."""
    count, n, k = shape
    x = rng.random((count, n)) if own_points else np.linspace(0, 1, n)
    y = np.sin(2 * np.pi * (x + rng.random((count, 1)))) + 0.3 * rng.standard_normal((count, n))
    y, weights = spoiled(rng, y, task)
    arrays, library = [plan.place(array) for array in (x, y, weights)], library_named(task.library or plan.native)
    ours = library.views(arrays)

    def call():
        return library.finished(ga.smooth(*ours[:2], weights=ours[2], n_basis=k, lam=lam, device=plan.device).fitted)

    def answer(series):
        points = x[series] if own_points else x
        B = splines.design((points - points.min()) / np.ptp(points), knots(k))
        return reference.smooth(B, y[series], None if weights is None else weights[series], penalty(k), lam)

    peers, tolerance = _smoothers(plan, task, lam, (x, y, weights), arrays, k), 1e-4 if isinstance(lam, str) else 1e-9
    return Case(count, answer, [our_call(call, tolerance)], peers, arrays, SMOOTH_NOTE, estimates=False)


def basis(plan, rng, shape, sparse=True):
    """The basis of a curve, or with two sizes the tensor product of two."""
    n, *sizes = shape
    axes = [(plan.place(rng.random(n)), plan.place(knots(k))) for k in sizes]
    values = [BSpline(t.tolist(), np.eye(len(t) - 4), 3)(x[:CHECKED_ROWS].tolist()) for x, t in axes]
    expected = np.array([reduce(np.kron, rows) for rows in zip(*values, strict=True)])
    if len(axes) == 1:
        call = partial(ga.splines.BSplineBasis(axes[0][1]).basis_matrix, axes[0][0], sparse)
        peer = Peer.calling("design_matrix", splines.design, *axes[0], sparse, stable=True)
    else:
        call = partial(ga.splines.tensor_basis, *(splines.design(*axis) for axis in axes))
        peer = Peer.calling("products of the entries", splines.tensor, *call.args, stable=True)

    def first_rows(matrix):
        return ((splines.on_host(matrix)[:CHECKED_ROWS].toarray() if sparse else matrix[:CHECKED_ROWS])[None],)

    return Case(1, lambda _: (expected,), [our_call(call, 1e-11)], [peer], estimates=False, fields=first_rows)


def _problem(plan, rng, shape):
    """A curve, or with two sizes a surface, through points in no order."""
    n, *sizes = shape
    points, bases = rng.random((len(sizes), n)), [ga.splines.BSplineBasis(plan.place(knots(k))) for k in sizes]
    Bs = [basis.basis_matrix(plan.place(x), sparse=True) for basis, x in zip(bases, points, strict=True)]
    Ss = [basis.penalty_matrix(sparse=True) for basis in bases]
    B, S = (Bs[0], Ss[0]) if len(sizes) == 1 else (ga.splines.tensor_basis(*Bs), ga.splines.tensor_penalty(*Ss))
    z = np.sin(9 * points).prod(axis=0) + 0.1 * rng.standard_normal(n)
    return B, plan.place(z), plan.place(0.5 + rng.random(n)), S, LAMBDA


def _system_case(plan, problem, peers):
    def call():
        beta, info = solve_sparse_penalized_ls(*problem, device=plan.device)
        assert info["success"], info["message"]
        return (beta[None],)

    def answer(_):
        """By SciPy's CG, to a far smaller residual than anyone is asked for."""
        return splines.jacobi_cg(*splines.normal_equations(*map(splines.on_host, problem)), rtol=1e-12)[0]

    return Case(1, answer, [our_call(call, 1e-5)], peers, note="both sides assemble the system.", estimates=False)


def system(plan, rng, shape):
    def peer(name, solve, parts):
        return Peer.calling(name, lambda: solve(*splines.normal_equations(*parts)))

    problem = _problem(plan, rng, shape)
    peers = [peer(f"{'cupyx' if plan.gpu else 'SciPy'} CG with Jacobi", splines.jacobi_cg, problem)]
    peers += [peer("cupyx, then SciPy's banded solve", splines.banded, problem)] * plan.gpu
    peers += [peer("SciPy banded", splines.banded, [*map(splines.on_host, problem)])]
    return _system_case(plan, problem, peers)


def solve_alone(plan, rng, shape):
    problem = _problem(plan, rng, shape)
    C, d = splines.normal_equations(*map(splines.on_host, problem))
    # With B = I and these weights, B'WB + S is C again, so there is next to nothing to assemble.
    identity, weights, d = scipy.sparse.identity(len(d), format="csr"), plan.place(np.full(len(d), 1e-3)), plan.place(d)
    B, S, C = map(type(problem[0]), (identity, C - 1e-3 * identity, C))
    peer = Peer.calling("cupyx CG with Jacobi", splines.jacobi_cg, C, d)
    note = "both sides start from the assembled matrix. Ours also checks it, and shows that it is positive definite."
    return replace(_system_case(plan, (B, d / weights, weights, S, 1.0), [peer]), note=note)


def _fewer_points(shape):
    return min(shape[0], 2000), *(min(k, 16) for k in shape[1:])


def fixed(plan):
    by_points = partial(plan.row, shrink=_fewer_points)
    yield plan.row("smooth", smooth, (200_000 if plan.gpu else 50_000, 365, 40), Task(omit=True), LAMBDA)
    if not plan.gpu:
        yield by_points("sparse curve", system, (500_000, 2_000))
        yield by_points("sparse surface", system, (200_000, 96, 96))
        return
    yield plan.row("smooth by REML", smooth, (200_000, 365, 40), Task(omit=True), "reml")
    for n in (1_000_000, 10_000_000):
        options = {"shown": (n, 1000), "shrink": lambda _: (1, 2000, 40)}
        yield plan.row("smooth one series", smooth, (1, n, 1000), Task(), "reml", True, **options)
    yield by_points("sparse curve", system, (2_000_000, 2_000))
    yield by_points("sparse curve", system, (20_000_000, 20_000))
    yield by_points("sparse surface", system, (2_000_000, 256, 256))
    yield by_points("sparse surface, solve alone", solve_alone, (2_000_000, 256, 256))


def drawn(plan):
    for name, options in SMOOTHS.items():
        rng = plan.rng("smooth", name)
        k = log_uniform(rng, 8, 60)
        n = log_uniform(rng, 4 * k, 2000)
        most = plan.size // (2 * (n + k * k))
        yield plan.row(f"smooth{name}", smooth, (log_uniform(rng, most // 4, most), n, k), *options)
    rng, by_points = plan.rng("splines"), partial(plan.row, shrink=_fewer_points)
    yield plan.row("smooth by REML", smooth, (1, 200, 20), Task(), "reml")
    long = 1, min(plan.size // 8, 10**7), log_uniform(rng, 50, 1000)
    yield plan.row("smooth, own points", smooth, long, Task(), LAMBDA, True)

    def points(cost):
        return log_uniform(rng, plan.size // (8 * cost), plan.size // cost)

    yield by_points("basis_matrix", basis, (points(40), log_uniform(rng, 8, 60)), False)
    yield by_points("basis_matrix, sparse", basis, (points(8), log_uniform(rng, 20, 2000)), True)
    yield by_points("tensor_basis", basis, (points(16), log_uniform(rng, 8, 60), log_uniform(rng, 8, 60)))
    for shape in [(1000, 30), (points(8), log_uniform(rng, 50, 5000))]:
        yield by_points("sparse curve", system, shape)
    for sizes in [(8, 24), (25, 100)]:
        yield by_points("sparse surface", system, (points(16), log_uniform(rng, *sizes), log_uniform(rng, *sizes)))
