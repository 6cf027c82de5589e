"""Data with dependent errors, R's answers, and the definitions of the estimators by dense n x n matrices."""

from pathlib import Path

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter

from tests.fitting import with_ones

FOLDER = Path(__file__).parents[1] / "data" / "dependence"
PANEL = np.genfromtxt(FOLDER / "panel.csv", delimiter=",", names=True)
DESIGN = with_ones(PANEL["row"], PANEL["x"])
_LINES = (line.split(",") for line in (FOLDER / "answers.csv").read_text().splitlines())
FROM_R = {name: np.array(values, float) for name, *values in _LINES}
GAPS = {"nan_policy": "omit", "on_status": "ignore"}


def series(batch, n, rho=0.6, missing=0.2, seed=0):
    """A trend and a covariate, responses with gaps, and weights of which some are 0."""
    rng = np.random.default_rng(seed)
    X = with_ones(np.arange(n), rng.standard_normal(n))
    y = X @ [1, 0.01, 1] + lfilter([1], [1, -rho], rng.standard_normal((*batch, n)))
    y[rng.random(y.shape) < missing] = np.nan
    return X, y, rng.uniform(0.5, 2, n) * (rng.random(n) > missing / 4)


def dense_stderr(X, y, weights, cluster=None, lags=None):
    places = np.flatnonzero(~np.isnan(y) & (weights > 0))
    X, y, weights, n = X[places], y[places], weights[places], len(places)
    influence = np.linalg.pinv(X * weights[:, None] ** 0.5) * weights**0.5
    terms = influence * (y - X @ (influence @ y))
    if lags is None:
        count = len(set(cluster[places]))
        kernel = (cluster[places, None] == cluster[places]) * (count / (count - 1) * (n - 1))
    else:
        kernel = np.maximum(1 - abs(places[:, None] - places) / (lags + 1), 0) * n
    return np.sqrt((terms @ kernel * terms).sum(axis=1) / (n - X.shape[1]))


def dense_ar1(X, y, weights):
    """rho, coef, stderr and the log-likelihood."""
    places = np.flatnonzero(~np.isnan(y) & (weights > 0))
    roots, n, df = weights[places, None] ** 0.5, len(places), len(places) - X.shape[1]

    def at(rho):
        L = np.linalg.cholesky(rho ** abs(places[:, None] - places)) / roots
        R = np.linalg.qr(np.linalg.solve(L, np.column_stack([X, y])[places]), mode="r")
        logs, inverse = np.log(abs(R.diagonal())), np.linalg.inv(R[:-1, :-1])
        half_determinant, stderr = (
            np.log(L.diagonal()).sum(),
            np.linalg.norm(inverse, axis=1) * abs(R[-1, -1]) / df**0.5,
        )
        loglik = -half_determinant - n / 2 * (2 * logs[-1] + np.log(2 * np.pi / n) + 1)
        return half_determinant + logs[:-1].sum() + df * logs[-1], rho, inverse @ R[:-1, -1], stderr, loglik

    grid = np.linspace(-8, 8, 33)
    best = grid[np.argmin([at(np.tanh(place))[0] for place in grid])]
    bounds = max(best - 0.5, -8), min(best + 0.5, 8)
    found = minimize_scalar(lambda place: at(np.tanh(place))[0], bounds=bounds, options={"xatol": 1e-8})
    return at(np.tanh(found.x))[1:]
