"""Cuts arrays into Dask's, and compares fits with those of one call in memory."""

import dask
import dask.array as da
import numpy as np
from dask.callbacks import Callback

from tests.checks import assert_close
from tests.conftest import CPU
from tests.fitting import problem


def cut(array, *chunks, backend=CPU):
    """A Dask array with these chunks on its first axes, and the others whole."""
    array = np.asanyarray(array)
    lazy = da.from_array(array, (*chunks, *[-1] * (array.ndim - len(chunks))))
    return (
        lazy
        if backend.xp is np
        else lazy.map_blocks(backend.put, meta=backend.xp.empty((0,) * array.ndim, array.dtype))
    )


def uneven(rng, size):
    """Random chunk sizes, among them empty ones."""
    return tuple(np.diff([0, *np.sort(rng.integers(0, size + 1, rng.integers(1, 6))), size]).tolist())


def on_host(values):
    return values.get() if hasattr(values, "get") else np.asarray(values)


def assert_lazy(got, want, backend=CPU):
    """A Dask array says truly what it holds, which is `want` to the last bit."""
    __tracebackhide__ = True
    assert isinstance(got, da.Array)
    assert isinstance(got._meta, backend.xp.ndarray)
    values, want = backend.get(got.compute()), on_host(want)
    assert (got.shape, got.dtype) == (values.shape, values.dtype) == (want.shape, want.dtype)
    np.testing.assert_array_equal(values, want)


def fields_of(fit):
    return [name for name in fit.field_names() if fit._has(name)]


def assert_same(got, want, rtol=0.0, atol=0.0, but=()):
    """An ordinary fit, or the fields of a lazy one, equal `want`."""
    __tracebackhide__ = True
    names = [name for name in fields_of(want) if name not in but]
    declared = [getattr(got, name) for name in names]
    assert got.shape == want.shape
    for name, promise, values in zip(names, declared, dask.compute(*declared), strict=True):
        wanted = on_host(getattr(want, name))
        assert (promise.shape, promise.dtype) == (values.shape, values.dtype) == (wanted.shape, wanted.dtype), name
        try:
            assert_close(on_host(values), wanted, rtol, atol)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def troubled(batch=(7,), n=40, seed=0):
    """A problem with aliased columns in one model, gaps in another, and a third that is all gaps."""
    X, y, weights = problem(batch, n, seed=seed)
    designs, responses = X.reshape(-1, n, 3), y.reshape(-1, n)
    designs[1, :, 2] = 2 * designs[1, :, 1]
    responses[2, ::3] = responses[4] = np.nan
    weights[..., 5:9] = 0
    return X, y, weights


class NothingRuns(Callback):
    """Fails if a graph is computed within it."""

    def _start(self, graph):
        raise AssertionError("something was computed")
