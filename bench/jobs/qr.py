"""The QR factorisation alone. Ours pivots on column norms, and the peer does not pivot."""

import scipy.linalg

import gpuaurora as ga
from bench import data
from bench.case import Case, Job, Ours, Peer


def factor(shape):
    A = data.generator().standard_normal(shape)

    def call():
        factors = ga.linalg.qr(A)
        return factors.reflectors, factors.tau, factors.pivot

    def pivoted(model):
        (reflectors, tau), _, pivot = scipy.linalg.qr(data.to_host(A[model]), mode="raw", pivoting=True)
        return reflectors, tau, pivot

    def unpivoted(model):
        return scipy.linalg.qr(data.to_host(A[model]), mode="raw")[0]

    peer = Peer("torch.geqrf", "QR", "with_torch.geqrf", (A,), reference=unpivoted)
    return Case(len(A), pivoted, [Ours(call, {"QR": 2}, tolerance=1e-10)], [peer], (A,))


JOBS = [Job.sized("linalg.qr", factor, shape) for shape in [(200_000, 64, 8), (50_000, 256, 16)]]
