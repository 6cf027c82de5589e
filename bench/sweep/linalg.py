"""The cells of `linalg`.

The stable peers of the exact sums are `math.fsum` and long doubles, which keep 11 more bits where we keep 83. The
inexact ones are plain sums.
"""

import scipy.linalg

import gpuaurora as ga
from bench.case import Case, Ours, Peer
from bench.peers import linalg
from bench.sweep.plan import INEXACT, STABLE, log_uniform

LOOP_ENTRIES = 2**18  # in the part of a batch that a loop in Python is timed on


def part_of(A):
    return min(len(A), max(LOOP_ENTRIES // A[0].size, 1))


def qr(plan, rng, shape, pivoting):
    host = rng.standard_normal(shape)
    A, part = plan.place(host), part_of(host)

    def call():
        factors = ga.linalg.qr(A, pivoting, device=plan.device)
        return (factors.reflectors, factors.tau, factors.pivot)[: 3 if pivoting else 2]

    def unpivoted(model):
        return scipy.linalg.qr(host[model], mode="raw")[0]

    def pivoted(model):
        raw, _, pivot = scipy.linalg.qr(host[model], mode="raw", pivoting=True)
        return *raw, pivot

    peers = [
        Peer(f"{library} geqrf", STABLE, "linalg.geqrf", (library, A), reference=unpivoted)
        for library in (["PyTorch"] if plan.gpu else ["NumPy", "PyTorch"])
    ]
    if pivoting and not plan.gpu:  # no GPU library pivots
        peers = [Peer("loop of LAPACK's geqp3", STABLE, "linalg.geqp3", ("NumPy", host[:part]), part)]
    return Case(len(host), pivoted if pivoting else unpivoted, [Ours(call, tolerance=1e-9)], peers)


def exact(plan, rng, shape, name):
    models, n, p = shape
    X, y, b = rng.standard_normal(shape), rng.standard_normal((models, n)), rng.standard_normal((models, p))
    function, host = {
        "sum": (ga.linalg.fsum, [y]),
        "residual": (ga.linalg.exact_residual, [X, y, b]),
        "xtr": (ga.linalg.exact_xtr, [X, y]),
    }[name]
    arrays, part = [plan.place(array) for array in host], part_of(y)
    peers = [Peer(f"{plan.native} plain", INEXACT, f"linalg.plain_{name}", (plan.native, *arrays))]
    if not plan.gpu:
        peers.append(Peer("NumPy long double", STABLE, f"linalg.long_{name}", ("NumPy", *host)))
    if not plan.gpu and name == "sum":
        peers.append(Peer("math.fsum", STABLE, "linalg.fsum", ("NumPy", y[:part]), part))

    def reference(model):
        return getattr(linalg, f"long_{name}")(*(array[model : model + 1] for array in host))[0]

    return Case(models, reference, [Ours(lambda: (function(*arrays, device=plan.device),))], peers)


def cells(plan):
    rng = plan.rng("linalg")
    for label, pivoting in [("linalg.qr", "norm"), ("linalg.qr, unpivoted", None)]:
        for p in (log_uniform(rng, 2, 9), log_uniform(rng, 10, 100)):
            yield plan.job(label, qr, plan.shape(rng, p, most_rows=10**4, cost=4), pivoting)
    yield plan.job("linalg.fsum", exact, plan.shape(rng, 1, least_rows=4, cost=2), "sum")
    for label, name in [("linalg.exact_residual", "residual"), ("linalg.exact_xtr", "xtr")]:
        yield plan.job(label, exact, plan.shape(rng, log_uniform(rng, 2, 65), cost=2), name)
