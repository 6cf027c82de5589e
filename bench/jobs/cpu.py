"""Least squares without a GPU."""

from bench import data, reference
from bench.case import Case, Job, Ours, Peer
from bench.jobs.lstsq import fit

LAPACK = "LAPACK"
PEER_MODELS = 2_500  # every peer calls LAPACK once a model


def on_cpu(shape):
    X, y = data.gaussian(shape, data.generator(gpu=False))
    part = (X[:PEER_MODELS], y[:PEER_MODELS])
    peers = [
        Peer("NumPy loop", LAPACK, "with_numpy.loop", part, PEER_MODELS),
        Peer("SciPy batched lstsq", LAPACK, "with_numpy.batched", part, PEER_MODELS),
        Peer("SciPy batched lstsq (gelsy)", LAPACK, "with_numpy.batched_gelsy", part, PEER_MODELS),
    ]
    return Case(len(y), reference.each_model(X, y), [Ours(fit(X, y, device="cpu"), {LAPACK: 2})], peers)


JOBS = [Job.sized("CPU lstsq", on_cpu, shape, gpu=False) for shape in [(25_000, 32, 4), (25_000, 64, 8)]]
