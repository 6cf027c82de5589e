"""Textbook answers for one model at a time, by NumPy on the host."""

import numpy as np

from bench.data import to_host


def least_squares(X, y, weights=None, hc3=False):
    """Coefficients and standard errors, without the rows where `y` is NaN.

    The benchmark's designs have condition numbers under 10, so the normal equations are good to about 14 digits.
    """
    X, y = np.asarray(to_host(X), float), np.asarray(to_host(y), float)
    if weights is not None:
        root = np.sqrt(to_host(weights))
        X, y = X * root[:, None], y * root
    if (missing := np.isnan(y)).any():
        X, y = X[~missing], y[~missing]

    inverse = np.linalg.inv(X.T @ X)
    coef = inverse @ (X.T @ y)
    residual = y - X @ coef
    if hc3:
        influence = X @ inverse
        leverage = (influence * X).sum(axis=1)
        return coef, np.linalg.norm(influence * (residual / (1 - leverage))[:, None], axis=0)
    return coef, np.sqrt(np.diag(inverse) * (residual @ residual) / (X.shape[0] - X.shape[1]))


def each_model(X, y, **options):
    """The reference of a stack of models."""
    return lambda model: least_squares(X[model], y[model], **options)
