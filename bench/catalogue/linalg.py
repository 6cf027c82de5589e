"""The cases of `linalg`, with their peers. Long doubles keep 11 more bits than a plain sum, and we keep 83."""

from functools import partial

import numpy as np
import scipy.linalg

import gpuaurora as ga
from bench.case import Case, Peer, log_uniform, our_call
from bench.peers.libraries import peer_in

LOOP_ENTRIES = 2**18  # in the part of a batch that a loop in Python is timed on

# For each function: which of X, y and b it takes, the plain way, and that with long doubles, which a GPU lacks.
_long = partial(np.einsum, dtype=np.longdouble)
SUMS = {
    "fsum": ("y", lambda y: y.sum(-1), lambda y: y.sum(-1, dtype=np.longdouble)),
    "exact_residual": ("Xyb", lambda X, y, b: y - _times(X, b), lambda X, y, b: y - _long("...np,...p", X, b)),
    "exact_xtr": ("Xy", lambda X, r: _times(X.swapaxes(1, 2), r), partial(_long, "...np,...n")),
}


def _times(A, x):
    return (A @ x[..., None])[..., 0]


def _geqrf(library, A):
    if library.xp is not np:
        return tuple(A.geqrf())
    reflectors, tau = np.linalg.qr(A, mode="raw")
    return reflectors.mT, tau


def _geqp3(A):
    reflectors, pivot, tau, _, _ = zip(*map(scipy.linalg.lapack.dgeqp3, A), strict=True)
    return np.array(reflectors), np.array(tau), np.array(pivot) - 1


def qr(plan, rng, shape, pivoting):
    host = rng.standard_normal(shape)
    A, part = plan.place(host), host[: max(LOOP_ENTRIES // host[0].size, 1)]

    def call():
        factors = ga.linalg.qr(A, pivoting, device=plan.device)
        return (factors.reflectors, factors.tau, factors.pivot)[: 3 if pivoting else 2]

    def unpivoted(model):
        return scipy.linalg.qr(host[model], mode="raw")[0]

    def pivoted(model):
        raw, _, pivot = scipy.linalg.qr(host[model], mode="raw", pivoting=True)
        return *raw, pivot

    libraries = ["PyTorch"] if plan.gpu else ["NumPy", "PyTorch"]
    peers = [peer_in(name, "geqrf", _geqrf, [A], stable=True, reference=unpivoted) for name in libraries]
    if pivoting and not plan.gpu:
        peers = [Peer.calling("loop of LAPACK's geqp3", _geqp3, part, stable=True, models=len(part))]
    note = "we pivot on column norms, which no GPU library does." if pivoting and plan.gpu else ""
    answer = pivoted if pivoting else unpivoted
    return Case(len(host), answer, [our_call(call, 1e-10)], peers, [A], note, estimates=False)


def exact(plan, rng, shape, name):
    (models, n, p), (letters, plain, long) = shape, SUMS[name]
    sizes = {"X": shape, "y": (models, n), "b": (models, p)}
    host = [rng.standard_normal(sizes[letter]) for letter in letters]
    arrays = [plan.place(array) for array in host]
    peer = Peer.calling("NumPy long double", lambda: (long(*host).astype(float),), stable=True)
    peers = [Peer.calling("CuPy plain", lambda: (plain(*arrays),)) if plan.gpu else peer]

    def reference(model):
        return (long(*(array[model] for array in host)).astype(float),)

    ours = our_call(lambda: (getattr(ga.linalg, name)(*arrays, device=plan.device),), 1e-11)
    return Case(models, reference, [ours], peers, arrays, estimates=False)


def fixed(plan):
    return [plan.row("linalg.qr", qr, shape, "norm") for shape in [(200_000, 64, 8), (50_000, 256, 16)] if plan.gpu]


def drawn(plan):
    rng = plan.rng("linalg")
    for label, pivoting in [("linalg.qr", "norm"), ("linalg.qr, unpivoted", None)]:
        for p in (log_uniform(rng, 2, 9), log_uniform(rng, 10, 100)):
            yield plan.row(label, qr, plan.shape(rng, p, most_rows=10**4, cost=4), pivoting)
    yield plan.row("linalg.fsum", exact, plan.shape(rng, 1, least_rows=4, cost=2), "fsum")
    for name in ("exact_residual", "exact_xtr"):
        yield plan.row(f"linalg.{name}", exact, plan.shape(rng, log_uniform(rng, 2, 65), cost=2), name)
