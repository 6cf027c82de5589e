"""What weights, gaps, aliasing, float32 and robust errors cost, on one shape."""

from dataclasses import replace

import numpy as np

from bench import data, reference
from bench.case import Case, Job, Ours, Peer
from bench.jobs.lstsq import NORMAL, QR, fit, peers

SHAPE = (200_000, 64, 8)
BOTH = {QR: None, NORMAL: None}


def weighted(shape):
    rng = data.generator()
    X, y = data.gaussian(shape, rng)
    weights = rng.random(y.shape) + 0.5
    inputs = (X, y, weights)
    return Case(
        len(y),
        lambda model: reference.least_squares(X[model], y[model], weights[model]),
        [Ours(fit(X, y, weights=weights), BOTH)],
        [
            Peer("torch.linalg.lstsq", QR, "with_torch.weighted_lstsq", inputs),
            Peer("PyTorch normal equations", NORMAL, "with_torch.weighted_normal", inputs),
            Peer("JAX normal equations", NORMAL, "with_jax.weighted_normal", inputs),
        ],
        inputs,
    )


def missing(shape):
    rng = data.generator()
    X, y = data.gaussian(shape, rng)
    y[rng.random(y.shape) < 0.3] = np.nan
    return Case(
        len(y),
        reference.each_model(X, y),
        [Ours(fit(X, y, nan_policy="omit"), BOTH)],
        [
            Peer("torch.linalg.lstsq", QR, "with_torch.masked_lstsq", (X, y)),
            Peer("PyTorch normal equations", NORMAL, "with_torch.masked_normal", (X, y)),
            Peer("JAX normal equations", NORMAL, "with_jax.masked_normal", (X, y)),
        ],
        (X, y),
    )


def aliased(shape):
    X, y = data.gaussian(shape, data.generator())
    column = 5
    X[..., column] = X[..., 1] + X[..., 2]

    def without_column(model):
        coef, stderr = reference.least_squares(np.delete(data.to_host(X[model]), column, axis=1), y[model])
        return np.insert(coef, column, 0), np.insert(stderr, column, np.nan)

    ours = [Ours(fit(X, y, on_status="ignore"))]
    note = "one column of every model is the sum of two others. The peers assume full rank, so none applies."
    return Case(len(y), without_column, ours, [], (X, y), note)


def single_precision(shape):
    X, y = (array.astype(np.float32) for array in data.gaussian(shape, data.generator()))
    rough = [replace(peer, tolerance=1e-2) for peer in peers(X, y)]
    note = "we compute in float64; the peers compute in float32 or TF32, and need only 2 correct digits."
    return Case(len(y), reference.each_model(X, y), [Ours(fit(X, y), BOTH)], rough, (X, y), note)


def robust(shape):
    X, y = data.gaussian(shape, data.generator())
    return Case(
        len(y),
        reference.each_model(X, y, hc3=True),
        [Ours(fit(X, y, cov_type="HC3"), {NORMAL: None})],
        [
            Peer("PyTorch normal equations", NORMAL, "with_torch.hc3", (X, y)),
            Peer("JAX normal equations", NORMAL, "with_jax.hc3", (X, y)),
        ],
        (X, y),
        "the peers return standard errors too.",
    )


JOBS = [
    Job.sized("weights", weighted, SHAPE),
    Job.sized("30% missing", missing, SHAPE),
    Job.sized("aliased", aliased, SHAPE),
    Job.sized("float32", single_precision, SHAPE),
    Job.sized("HC3", robust, SHAPE),
]
