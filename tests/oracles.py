"""Right answers from mpmath and exact fractions, which share no code with the library."""

import json
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import mpmath
import numpy as np

NIST_SETS = ("Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius", *(f"Wampler{k}" for k in range(1, 6)))


def nist(name):
    case = json.loads((Path(__file__).parent / "data" / "nist" / f"{name}.json").read_text())
    return SimpleNamespace(**{key: np.array(value) for key, value in case.items()})


def _precise(array):
    return np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(array, float))


def _inverse(A):
    return np.array(mpmath.inverse(mpmath.matrix(A.tolist())).tolist())


def exact_fit(X, y, weights=None):
    """One model of full rank, by the normal equations at 100 digits, then rounded."""
    weights = np.ones(len(y)) if weights is None else weights
    with mpmath.workdps(100):
        X, y, w = _precise(X), _precise(y), _precise(weights)
        inverse = _inverse((X.T * w) @ X)
        coef = inverse @ ((X.T * w) @ y)
        residuals = y - X @ coef
        rss, df = (w * residuals**2).sum(), np.count_nonzero(weights) - len(coef)
        stderr = [mpmath.sqrt(value * rss / df) if df else np.nan for value in inverse.diagonal()]
        found = {"coef": coef, "stderr": stderr, "rss": rss, "residuals": residuals, "cov_unscaled": inverse}
        return SimpleNamespace(**{name: np.array(value, float) for name, value in found.items()})


def exact_minimum_norm(basis, mixing, y):
    """The solution of least norm for ``X = basis @ mixing``, where both factors have full rank."""
    with mpmath.workdps(150):
        B, M, y = _precise(basis), _precise(mixing), _precise(y)
        return (M.T @ _inverse(M @ M.T) @ _inverse(B.T @ B) @ B.T @ y).astype(float)


def fractions(array):
    """An array whose sums and products are exact. ``.astype(float)`` rounds it correctly."""
    return np.frompyfunc(Fraction, 1, 1)(np.asarray(array, float))


def scaled_condition(X):
    return np.linalg.cond(X / np.linalg.norm(X, axis=-2, keepdims=True))


def lapack_fit(X, y, weights=None):
    """`coef`, `stderr` and `rss` of well-conditioned batches, from LAPACK's QR."""
    root = np.ones(y.shape[-1]) if weights is None else np.sqrt(weights)
    X, y = X * root[..., None], y * root
    Q, R = np.linalg.qr(X)
    inverse = np.linalg.inv(R)
    coef = (inverse @ (Q.mT @ y[..., None]))[..., 0]
    rss = ((y - (X @ coef[..., None])[..., 0]) ** 2).sum(axis=-1)
    sigma = np.sqrt(rss / (np.count_nonzero(root, axis=-1) - X.shape[-1]))
    return SimpleNamespace(coef=coef, rss=rss, stderr=np.linalg.norm(inverse, axis=-1) * sigma[..., None])
