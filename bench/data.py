"""Seeded inputs, made where they are used."""

import numpy as np


def generator(gpu=True):
    if not gpu:
        return np.random.default_rng(0)
    import cupy as cp

    return cp.random.default_rng(0)


def gaussian(shape, rng):
    """Independent standard normal `X (models, n, p)` and `y (models, n)`."""
    return rng.standard_normal(shape), rng.standard_normal(shape[:2])


def to_host(array):
    return array if isinstance(array, np.ndarray) else array.get()
