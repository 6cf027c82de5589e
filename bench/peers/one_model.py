"""One regression with standard errors, from a frame or from a Dask array that is cut along its rows."""

from functools import partial

import numpy as np

from bench.peers import regression

bind = partial


def from_frame(method, frame):
    """The response is the last column, and an intercept is added."""
    values = frame.to_numpy()
    X = np.column_stack([np.ones(len(values)), values[:, :-1]])
    return regression.bind(
        getattr(regression, method), "NumPy", regression.Task(), X[None], values[None, :, -1], None
    )()


def _answer(coef, variances, rss, n):
    return coef[None], np.sqrt(variances * rss / (n - len(coef)))[None]


def dask_normal(X, y):
    import dask

    gram, moment, squares = dask.compute(X.T @ X, y @ X, y @ y)
    inverse = np.linalg.inv(gram)
    coef = inverse @ moment
    return _answer(coef, inverse.diagonal(), squares - coef @ moment, len(y))


def dask_qr(X, y):
    import dask.array as da

    R = da.linalg.tsqr(da.concatenate([X, y[:, None]], axis=1).rechunk({1: -1}))[1].compute()
    root = np.linalg.inv(R[:-1, :-1])
    return _answer(root @ R[:-1, -1], (root * root).sum(axis=1), R[-1, -1] ** 2, len(y))
