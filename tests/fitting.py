"""Makes problems, fits them on a backend, and reads the results back.

Each distinct width, dtype, layout and use of weights compiles its own kernel, so tests keep to 40 x 3 where they can.
"""

import dataclasses

import numpy as np

import gpuaurora as ga
from tests.checks import assert_close
from tests.conftest import GPU
from tests.oracles import lapack_fit

REAL_GPU = GPU.name == "cuda"
METHODS = ("auto", "qr", "cholesky", "svd")


class OnHost:
    """A result whose arrays are read as NumPy's, after a check that they belong to the backend."""

    def __init__(self, backend, raw):
        self.backend, self.raw = backend, raw

    def _read(self, value):
        if isinstance(value, ga.LinearFit) or dataclasses.is_dataclass(value):
            return OnHost(self.backend, value)
        return self.backend.get(value) if hasattr(value, "dtype") else value

    def __getattr__(self, name):
        value = getattr(self.raw, name)
        if callable(value):
            return lambda *args, **options: self._read(value(*args, **options))
        return self._read(value)

    def __getitem__(self, index):
        return OnHost(self.backend, self.raw[index])


def fit_on(backend, X, y, weights=None, **options):
    """`lstsq` of copies on the backend, quiet about statuses unless asked. Lists become float64."""

    def put(values):
        if values is None:
            return None
        return backend.put(np.ascontiguousarray(values, getattr(values, "dtype", float)))

    return OnHost(backend, ga.lstsq(put(X), put(y), weights=put(weights), **{"on_status": "ignore", **options}))


def with_ones(*columns):
    """The design of a constant and these columns, which may have batch axes."""
    return np.stack(np.broadcast_arrays(1.0, *columns), axis=-1)


def problem(batch=(5,), n=40, p=3, seed=0):
    """Well-conditioned X with a constant first column, a noisy y, and weights."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(*batch, n, p))
    X[..., 0] = 1
    return X, X @ np.linspace(1, 2, p) + rng.normal(size=(*batch, n)), rng.uniform(0.2, 3, (*batch, n))


def conditioned(rng, n, p, condition):
    """A design whose unit-norm columns have about this condition number, in units far apart."""
    U, V = np.linalg.qr(rng.normal(size=(n, p)))[0], np.linalg.qr(rng.normal(size=(p, p)))[0]
    return (U * np.geomspace(1, 1 / condition, p)) @ V * 10.0 ** rng.uniform(-6, 6, p)


def assert_matches_lapack(fit, X, y, weights=None):
    __tracebackhide__ = True
    want = lapack_fit(X, y, weights)
    assert_close(fit.status, ga.Status.OK)
    assert_close(fit.coef, want.coef, 1e-11, 1e-12)
    assert_close(fit.stderr, want.stderr, 1e-10)
    assert_close(fit.rss, want.rss, 1e-11)
