"""Least squares at default settings, on data that live on the GPU."""

import gpuaurora as ga
from bench import data, machine, reference
from bench.case import Case, Job, Ours, Peer

QR, NORMAL = "QR", "normal equations"

# The shapes that the kernels are tuned for, with the milliseconds we aim to stay under on an H100.
TUNED = {
    (1_000_000, 32, 4): 1.49,
    (200_000, 64, 8): 1.05,
    (50_000, 256, 16): 2.21,
    (5_000, 1024, 32): 2.76,
    (500, 4096, 64): 3.85,
    (1, 4_000_000, 32): 2.75,
}
UNTUNED = [(300_000, 50, 5), (30_000, 333, 11), (4_000, 1500, 23)]
WIDE = [(1_000, 600, 150), (1, 5_000, 500)]


def fit(X, y, **options):
    """The call to time: a fit, and the two fields that nearly every user reads."""

    def call():
        result = ga.lstsq(X, y, **options)
        return result.coef, result.stderr

    return call


def peers(X, y):
    models, n, p = X.shape
    # Above 256 rows PyTorch loops over the models on the host, so a part of the batch gives the time of all.
    part = models if n <= 256 else min(models, 100)
    found = [
        Peer("torch.linalg.lstsq", QR, "with_torch.lstsq", (X[:part], y[:part]), models=part),
        Peer("PyTorch normal equations", NORMAL, "with_torch.normal", (X, y)),
        Peer("CuPy normal equations", NORMAL, "with_cupy.normal", (X, y)),
        Peer("JAX normal equations", NORMAL, "with_jax.normal", (X, y)),
    ]
    if models > 1:  # cuBLAS cannot spread one model over the GPU
        found.append(Peer("cuBLAS gelsBatched", QR, "with_cupy.gels", (X, y)))
    if p <= 8:
        found.append(Peer("JAX fused normal equations", NORMAL, "with_jax.fused_normal", (X, y)))
    return found


def tuned(shape):
    X, y = data.gaussian(shape, data.generator())
    limit = TUNED[shape] / 1e3 if "H100" in machine.gpu_name() else None
    ours = [
        Ours(fit(X, y), {QR: 3, NORMAL: None}, limit=limit),
        Ours(fit(X, y, method="cholesky", refine=False), {NORMAL: 2}, "Cholesky, unrefined"),
    ]
    return Case(len(y), reference.each_model(X, y), ours, peers(X, y), (X, y))


def untuned(shape):
    X, y = data.gaussian(shape, data.generator())
    return Case(len(y), reference.each_model(X, y), [Ours(fit(X, y), {QR: None, NORMAL: None})], peers(X, y), (X, y))


def shared_design(shape):
    rng = data.generator()
    X, y = rng.standard_normal(shape[1:]), rng.standard_normal(shape[:2])
    return Case(
        len(y),
        lambda model: reference.least_squares(X, y[model]),
        [Ours(fit(X, y), {QR: 2, NORMAL: None})],
        [
            Peer("PyTorch QR and residuals", QR, "with_torch.shared_qr", (X, y)),
            Peer("JAX QR and residuals", QR, "with_jax.shared_qr", (X, y)),
            Peer("PyTorch normal equations", NORMAL, "with_torch.shared_normal", (X, y)),
        ],
        (X, y),
        "the peers return standard errors too. The normal equations get rss by subtraction, which fails on close fits.",
    )


JOBS = [
    *(Job.sized("lstsq", tuned, shape) for shape in TUNED),
    Job.sized("shared design", shared_design, (1_000_000, 200, 10)),
    *(Job.sized("untuned", untuned, shape) for shape in UNTUNED),
    *(Job.sized("wide", untuned, shape) for shape in WIDE),
]
