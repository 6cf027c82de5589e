"""Makes memory short, and compares a streamed fit with one of arrays that are on the device."""

from contextlib import contextmanager

import numpy as np

import gpuaurora as ga
from tests.checks import assert_equal
from tests.fitting import problem


@contextmanager
def capped(gpu, nbytes):
    """CuPy's pool gives only this much more."""
    pool = gpu.xp.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.used_bytes() + pool.free_bytes() + nbytes)
    try:
        yield
    finally:
        pool.set_limit(0)


def on_host(array):
    return array.get() if hasattr(array, "get") else array


def assert_same_bits(got, want):
    """`got` is of NumPy arrays."""
    __tracebackhide__ = True
    assert got.device == want.device
    for name in set(want.field_names()) & {"coef", "stderr", "status", "nobs", "rss", "deviance", "fitted", "lam"}:
        assert isinstance(getattr(got, name), np.ndarray | np.generic)
        assert_equal(getattr(got, name), on_host(getattr(want, name)))


def resident(gpu, call, *arrays, **options):
    return call(*map(gpu.put, arrays), on_status="ignore", **options)


def awkward(batch, n):
    """Models with an aliased column, gaps, and squares that overflow, among ordinary ones."""
    X, y, weights = problem(batch, n)
    flat_X, flat_y = X.reshape(-1, n, 3), y.reshape(-1, n)
    flat_X[0, :, 2] = 2 * flat_X[0, :, 1]
    flat_y[1 % len(flat_y), ::7] = np.nan
    flat_y[-1] *= 1e200
    return X, y, weights


def poisson(X, y, **options):
    return ga.glm(X, y, "poisson", **options)
