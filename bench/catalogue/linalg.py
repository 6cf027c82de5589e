"""The cases of `linalg`, with their peers.

The stable peers of the exact sums are `math.fsum` and long doubles, which keep 11 more bits where we keep 83. The
others are plain sums.
"""

import math

import numpy as np
import scipy.linalg

import gpuaurora as ga
from bench.case import Case, Ours, Peer, log_uniform
from bench.peers.libraries import peer_in

LOOP_ENTRIES = 2**18  # in the part of a batch that a loop in Python is timed on

# For each function: which of X, y and b it takes, the plain way, and the way with long doubles.
SUMS = {
    "fsum": ("y", lambda y: y.sum(-1), lambda y: y.sum(-1, dtype=np.longdouble)),
    "exact_residual": (
        "Xyb",
        lambda X, y, b: y - (X @ b[..., None])[..., 0],
        lambda X, y, b: y - np.einsum("...np,...p->...n", X, b, dtype=np.longdouble),
    ),
    "exact_xtr": (
        "Xy",
        lambda X, r: (r[..., None, :] @ X)[..., 0, :],
        lambda X, r: np.einsum("...np,...n->...p", X, r, dtype=np.longdouble),
    ),
}


def _part_of(A):
    return A[: max(LOOP_ENTRIES // A[0].size, 1)]


def _geqrf(library, A):
    if library.xp is not np:
        return tuple(A.geqrf())
    reflectors, tau = np.linalg.qr(A, mode="raw")
    return reflectors.mT, tau


def _geqp3(A):
    reflectors, pivot, tau, _, _ = zip(*map(scipy.linalg.lapack.dgeqp3, A), strict=True)
    return np.array(reflectors), np.array(tau), np.array(pivot) - 1


def _fsum(y):
    return (np.array([math.fsum(row) for row in y.tolist()]),)


def qr(plan, rng, shape, pivoting):
    host = rng.standard_normal(shape)
    A, part = plan.place(host), _part_of(host)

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
    return Case(len(host), pivoted if pivoting else unpivoted, [Ours(call, 1e-10)], peers, [A], note, estimates=False)


def exact(plan, rng, shape, name):
    (models, n, p), (letters, plain, long) = shape, SUMS[name]
    data = {
        letter: rng.standard_normal(size) for letter, size in {"X": shape, "y": (models, n), "b": (models, p)}.items()
    }
    host, part = [data[letter] for letter in letters], _part_of(data["y"])
    arrays = [plan.place(array) for array in host]
    peers = [Peer.calling(f"{plan.native} plain", lambda: (plain(*arrays),))]
    if not plan.gpu:
        peers.append(Peer.calling("NumPy long double", lambda: (long(*host).astype(float),), stable=True))
    if not plan.gpu and name == "fsum":
        peers.append(Peer.calling("math.fsum", _fsum, part, stable=True, models=len(part)))

    def reference(model):
        return (long(*(array[model] for array in host)).astype(float),)

    ours = Ours(lambda: (getattr(ga.linalg, name)(*arrays, device=plan.device),), 1e-11)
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
