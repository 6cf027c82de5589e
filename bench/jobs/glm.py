"""Generalised linear models at default settings. The peers return standard errors too."""

import numpy as np

import gpuaurora as ga
from bench import data, glm_reference
from bench.case import Case, Job, Ours, Peer

IRLS, LOOP, BASELINE = "IRLS", "loop", "baseline"
TOLERANCE = 1e-6
PEER_TOLERANCE = 1e-3  # the peers take their standard errors from the last iterate but one
LOOPED = 100  # models given to statsmodels


def fit(X, y, family, **options):
    def call():
        result = ga.glm(X, y, family, **options)
        return result.coef, result.stderr

    return call


def simulate(shape, family, gpu):
    """Logistic models get a design each, and Poisson models share one. The first column is an intercept."""
    models, n, p = shape
    rng = data.generator(gpu)
    X = rng.standard_normal(shape if family == "binomial" else (n, p))
    X[..., 0] = 1
    coef = rng.standard_normal((models, p)) * (0.5 / p**0.5)
    if family == "binomial":
        probability = 1 / (1 + np.exp(-(X @ coef[..., None])[..., 0]))
        return X, (rng.random((models, n)) < probability).astype(float)
    return X, rng.poisson(np.exp(coef @ X.T + 1)).astype(float)


def each_model(X, y, family):
    return lambda model: glm_reference.canonical(X if X.ndim == 2 else X[model], y[model], family)


def on_gpu(shape, family, target):
    X, y = simulate(shape, family, gpu=True)
    peers = [
        Peer("PyTorch IRLS", IRLS, f"glm_torch.{family}", (X, y), tolerance=PEER_TOLERANCE),
        Peer("JAX jit(vmap(IRLS))", IRLS, f"glm_jax.{family}", (X, y), tolerance=PEER_TOLERANCE),
    ]
    ours = Ours(fit(X, y, family), {IRLS: target}, tolerance=TOLERANCE)
    return Case(len(y), each_model(X, y, family), [ours], peers, (X, y))


def on_cpu(shape, family):
    X, y = simulate(shape, family, gpu=False)
    part = (X if X.ndim == 2 else X[:LOOPED], y[:LOOPED])
    peer = Peer("statsmodels loop", LOOP, f"glm_statsmodels.{family}", part, LOOPED, PEER_TOLERANCE)
    ours = Ours(fit(X, y, family, device="cpu"), {LOOP: 10}, tolerance=TOLERANCE)
    return Case(len(y), each_model(X, y, family), [ours], [peer])


def negative_binomial(shape):
    import cupy as cp

    models, n, p = shape
    rng = data.generator(gpu=False)
    X = np.column_stack([np.ones(n), rng.standard_normal((n, p - 1))])
    offset = rng.normal(3.5, 0.3, n)
    mu = np.exp(rng.normal(0, 0.3, (models, p)) @ X.T + offset)
    theta = rng.uniform(2, 8, (models, 1))
    y = rng.negative_binomial(theta, theta / (theta + mu)).astype(float)
    inputs = X_gpu, y_gpu, offset_gpu = tuple(map(cp.asarray, (X, y, offset)))

    def call():
        result = ga.glm(X_gpu, y_gpu, "negative_binomial", offset=offset_gpu, dispersion=1)
        return result.coef, result.stderr, result.theta

    part = (X, y[:LOOPED], offset)
    return Case(
        models,
        lambda model: glm_reference.negative_binomial(X, y[model], offset),
        [Ours(call, {LOOP: None}, tolerance=TOLERANCE)],
        [Peer("statsmodels loop on the CPU", LOOP, "glm_statsmodels.negative_binomial", part, LOOPED, PEER_TOLERANCE)],
        inputs,
        "one design and one offset for all, and a theta estimated for each model.",
    )


def one_separated(shape):
    X, clean = simulate(shape, "binomial", gpu=True)
    slow = 1  # not among the models that are compared with the reference
    y = clean.copy()
    y[slow] = (X[slow, :, 1] > 0).astype(float)
    status = int(ga.glm(X, y, "binomial", on_status="ignore").status[slow])
    if status != ga.Status.SEPARATED:
        raise AssertionError(f"the separated model is reported as {ga.Status(status).name}")
    return Case(
        len(y),
        each_model(X, y, "binomial"),
        [Ours(fit(X, y, "binomial", on_status="ignore"), {BASELINE: None}, tolerance=TOLERANCE)],
        [Peer("ourselves, without that model", BASELINE, "glm_baseline.binomial", (X, clean), tolerance=TOLERANCE)],
        (X, y),
        "a ratio of 1 means that the other models pay nothing for the slow one.",
    )


JOBS = [
    Job.sized("glm logit", on_gpu, (200_000, 128, 8), "binomial", 4),
    Job.sized("glm shared Poisson", on_gpu, (200_000, 200, 6), "poisson", 4),
    Job.sized("glm logit", on_gpu, (10_000, 1000, 16), "binomial", 2),
    Job.sized("glm negative binomial", negative_binomial, (20_000, 100, 4)),
    Job.sized("glm one separated", one_separated, (200_000, 128, 8)),
    Job.sized("CPU glm logit", on_cpu, (5_000, 128, 8), "binomial", gpu=False),
    Job.sized("CPU glm shared Poisson", on_cpu, (5_000, 200, 6), "poisson", gpu=False),
]
