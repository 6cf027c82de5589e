"""Rosenbrock's function along the last axis, in any array library."""

import numpy as np

TOL = 1e-5  # of the gradient's norm


def loss(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def gradient(x):
    gap, result = x[..., 1:] - x[..., :-1] ** 2, 0 * x
    result[..., :-1] = -400 * x[..., :-1] * gap - 2 * (1 - x[..., :-1])
    result[..., 1:] += 200 * gap
    return result


def is_solved(x):
    """For each row of a NumPy or CuPy array, 1 if all the rows have a gradient under the tolerance."""
    rows = x.reshape(-1, x.shape[-1])
    return np.broadcast_to(float(((gradient(rows) ** 2).sum(-1) < TOL**2).all()), len(rows))
