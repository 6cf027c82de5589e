"""Groups, rolling windows and scans, at default settings, on data that live on the GPU."""

import numpy as np

import gpuaurora as ga
from bench import data, reference
from bench.case import Case, Job, Ours, Peer

BEST = "best"


def fit(X, y, make_layout, pick=np.s_[:]):
    """The layout is made in the call, so that sorting its labels is timed too."""

    def call():
        result = ga.lstsq(X, y, over=make_layout())
        return result.coef[pick], result.stderr[pick]

    return call


def groups(shape, shuffled, target):
    count, n, p = shape
    rng = data.generator()
    X, y, labels = rng.standard_normal((n, p)), rng.standard_normal(n), rng.integers(0, count, n)
    if not shuffled:
        labels.sort()
    return Case(
        count,
        lambda group: reference.least_squares(X[labels == group], y[labels == group]),
        [Ours(fit(X, y, lambda: ga.Groups(labels)), {BEST: target})],
        [Peer("JAX segment_sum normal equations", BEST, "with_jax.segment_sums", (X, y, labels, y[:count]))],
        (X, y, labels),
    )


def rolling(shape, window, target):
    """Only the windows that are full are compared."""
    rng = data.generator()
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    first = (window or 100) - 1
    peers = [Peer("PyTorch unfold and lstsq", BEST, "with_torch.unfolded", (X, y, y[:window]))] if window else []

    def window_of(model):
        rows = slice(model if window else 0, model + first + 1)
        return reference.least_squares(X[rows], y[rows])

    ours = Ours(fit(X, y, lambda: ga.Rolling(window), np.s_[first:]), {BEST: target} if window else {})
    return Case(len(y) - first, window_of, [ours], peers, (X, y))


def scan(shape, dtype, target):
    count, n, p = shape
    rng = data.generator()
    X, y = rng.standard_normal((n, p)), rng.standard_normal(n)
    columns = rng.integers(0, 3, (count, n)).astype(dtype) if dtype == "int8" else rng.standard_normal((count, n))

    def last_term(model):
        fields = reference.least_squares(np.column_stack([X.get(), columns[model].get()]), y.get())
        return tuple(field[-1:] for field in fields)

    return Case(
        count,
        last_term,
        [Ours(fit(X, y, lambda: ga.Scan(columns), np.s_[:, -1:]), {BEST: target}, tolerance=1e-9)],
        [Peer("PyTorch residualising", BEST, "with_torch.residualised", (X, y, columns))],
        (columns,),
        "the peer gives only the scanned term's coefficient.",
    )


JOBS = [
    Job.sized("groups, sorted", groups, (200_000, 20_000_000, 6), False, 2),
    Job.sized("groups, shuffled", groups, (200_000, 20_000_000, 6), True, 1),
    Job.sized("rolling 60", rolling, (1_000_000, 4), 60, 3),
    Job.sized("expanding", rolling, (1_000_000, 4), None, None),
    Job.sized("expanding", rolling, (10_000_000, 4), None, None),
    Job.sized("scan", scan, (200_000, 2000, 10), "float64", 3),
    Job.sized("scan of int8", scan, (200_000, 2000, 10), "int8", None),
]
