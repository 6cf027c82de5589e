"""The public call for false discovery rates."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.axes import kind_of
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.lazy import dask_array
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._interop.boundary import any_library
from gpuaurora._types import Array, ArrayLike


def _running_minimum(backend: Backend, values: Array) -> Array:
    """Along the last axis. CuPy has no ``minimum.accumulate``, so there each pass doubles the entries' reach."""
    if backend.on_host:
        return np.minimum.accumulate(values, axis=-1)
    for reach in (2**power for power in range((values.shape[-1] - 1).bit_length())):
        values[:, reach:] = backend.xp.minimum(values[:, reach:], values[:, :-reach])
    return values


def _adjusted(pvalue: ArrayLike, axis: int | None) -> Array:
    if (lazy := dask_array(pvalue)) is not None:
        whole = lazy.rechunk(-1 if axis is None else {axis: -1})
        return whole.map_blocks(_adjusted, axis, meta=lazy._meta.astype(float))
    if (given := as_array(pvalue, "pvalue")).dtype == bool:
        raise TypeError("pvalue must hold numbers, but holds true and false; for hits, write ga.fdr(pvalue) < 0.05")
    backend = destination_of([given])
    xp = backend.xp
    with backend.activate():
        along = given.ravel() if axis is None else xp.moveaxis(given, axis, -1)
        p = as_float64(along).reshape(math.prod(along.shape[:-1]), along.shape[-1])
        if bool((outside := (p < 0) | (p > 1)).any()):
            raise ValueError(f"pvalue must lie between 0 and 1, or be NaN, but holds {float(p[outside][0])!r}")
        is_test = ~xp.isnan(p)
        falling = xp.arange(len(p))[:, None], xp.argsort(xp.where(is_test, -p, -np.inf), axis=-1)
        bounds = xp.where(is_test, p * is_test.sum(axis=-1, keepdims=True), np.inf)[falling]
        adjusted = xp.empty(p.shape)
        adjusted[falling] = _running_minimum(backend, bounds / xp.arange(p.shape[-1], 0, -1))
        adjusted = xp.where(is_test, adjusted, np.nan).reshape(along.shape)
        return adjusted.reshape(given.shape)[()] if axis is None else xp.moveaxis(adjusted, -1, axis)


@any_library
def fdr(pvalue: ArrayLike, axis: int | str | None = 0) -> Any:
    """Adjust p-values for the false discovery rate, by Benjamini and Hochberg's method.

    Parameters
    ----------
    pvalue : array
        A NaN stays NaN, and does not count as a test.
    axis : int, the name of an xarray dimension, or None
        The axis along which the tests make one family. With None they all do.

    Returns
    -------
    array
        The least false discovery rate at which each test is a discovery. It has the shape, the library, the device and
        any pandas or xarray labels of `pvalue`, and is lazy if that is.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> ga.fdr([0.01, 0.04, float("nan"), 0.03])
    array([0.03, 0.04,  nan, 0.04])
    """
    kind, dimensions = kind_of(pvalue), np.ndim(pvalue)
    if kind == "xarray" and isinstance(axis, str):
        axis = pvalue.get_axis_num(axis)
    if not (axis is None or isinstance(axis, int | np.integer)) or isinstance(axis, bool):
        raise TypeError(f"axis must be a whole number or None, not {axis!r}; for hits, write ga.fdr(pvalue) < 0.05")
    place = None if axis is None or not dimensions else normalize_axis_index(axis, dimensions)
    if kind == "xarray":
        return pvalue.copy(data=_adjusted(pvalue.data, place))
    adjusted = _adjusted(pvalue, place)
    if kind != "pandas":
        return adjusted
    return type(pvalue)(adjusted, *pvalue.axes, **({"name": pvalue.name} if dimensions == 1 else {}))
