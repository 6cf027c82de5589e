"""Groups of a frame and rolling windows, without a GPU."""

from importlib.util import find_spec

import numpy as np
import pandas as pd

import gpuaurora as ga
from bench import data, reference
from bench.case import Case, Job, Ours, Peer

STATSMODELS, COEFFICIENTS, POLARS = "statsmodels", "statsmodels, coefficients only", "polars-ols"
PEER_GROUPS, PEER_WINDOWS = 500, 20_000  # both peers loop in Python
NOTE = "statsmodels returns standard errors too, except with params_only; polars-ols is timed if it is installed."


def table(rows, p):
    """X with an intercept first, y, and the two as a frame."""
    rng = data.generator(gpu=False)
    X, y = rng.standard_normal((rows, p)), rng.standard_normal(rows)
    X[:, 0] = 1
    return X, y, pd.DataFrame({f"x{j}": X[:, j] for j in range(p)} | {"y": y})


def with_polars(function, *inputs):
    return [Peer("polars-ols", POLARS, f"frames_polars.{function}", inputs)] if find_spec("polars_ols") else []


def groups(shape):
    models, n, p = shape
    X, y, frame = table(models * n, p)
    frame["key"] = key = data.generator(gpu=False).permutation(models * n) // n
    terms = [f"x{j}" for j in range(1, p)]

    def call():
        fit = ga.fit(f"y ~ {' + '.join(terms)}", frame, by="key", device="cpu")
        return fit.coef, fit.stderr

    part = (frame[key < PEER_GROUPS], terms)
    peers = [Peer("groupby.apply with statsmodels", STATSMODELS, "frames_pandas.groups", part, PEER_GROUPS)]
    rows = np.argsort(key).reshape(models, n)
    ours = Ours(call, {STATSMODELS: 50, POLARS: None})
    peers += with_polars("groups", frame, terms)
    return Case(models, reference.each_model(X[rows], y[rows]), [ours], peers, note=f"shuffled rows; {NOTE}")


def rolling(shape):
    models, window, p = shape
    X, y, frame = table(models + window - 1, p)

    def call():
        fit = ga.lstsq(X, y, over=ga.Rolling(window), device="cpu")
        return fit.coef[window - 1 :], fit.stderr[window - 1 :]

    part = (X[: PEER_WINDOWS + window - 1], y[: PEER_WINDOWS + window - 1], window)
    peers = [
        Peer("RollingOLS", STATSMODELS, "frames_pandas.rolling", part, PEER_WINDOWS),
        Peer("RollingOLS, params_only", COEFFICIENTS, "frames_pandas.rolling_coefficients", part, PEER_WINDOWS),
        *with_polars("rolling", frame, [f"x{j}" for j in range(p)], window),
    ]
    X_windows, y_windows = (np.lib.stride_tricks.sliding_window_view(array, window, axis=0) for array in (X, y))
    ours = Ours(call, {STATSMODELS: 2, COEFFICIENTS: None, POLARS: None})
    return Case(models, reference.each_model(X_windows.swapaxes(1, 2), y_windows), [ours], peers, note=NOTE)


JOBS = [
    Job.sized("CPU fit by group", groups, (10_000, 30, 4), gpu=False),
    Job.sized("CPU fit by group", groups, (10_000, 100, 4), gpu=False),
    Job.sized("CPU rolling", rolling, (100_000, 60, 4), gpu=False),
]
