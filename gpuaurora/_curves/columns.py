"""A curve's predictors as the columns of one matrix, which is how `Rows` and the kernels take them."""

from collections.abc import Sequence

import numpy as np

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.broadcasting import collapse
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.lazy import dask_array
from gpuaurora._device.choice import destination_of
from gpuaurora._types import Array, ArrayLike, Shape


def without_labels(values: ArrayLike, name: str) -> Array:
    """An array in memory, or else the Dask array."""
    return as_array(values, name, streamed=True) if (lazy := dask_array(values)) is None else lazy


def check_rows(shape: Shape, name: str, x: Shape) -> None:
    if shape[-1:] != x[-1:]:
        mend = f": pass {name}.T" if shape[-2:-1] == x[-1:] else ""
        mend = mend if shape else f": for the same in every row, pass np.full(n, {name})"
        raise ValueError(f"x has shape {x} and {name} has {shape}, but each must end with the rows{mend}")


def as_columns(predictors: Sequence[ArrayLike], name: str) -> Array:
    """``(..., n, k)``: a view of a single predictor, or a copy of several, broadcast."""
    arrays = [without_labels(each, name) for each in predictors]
    if len(arrays) == 1:
        return arrays[0][..., None]
    try:
        shape = np.broadcast_shapes(*(each.shape for each in arrays))
    except ValueError:
        shapes = ", ".join(str(each.shape) for each in arrays)
        raise ValueError(
            f"the arrays of {name} have shapes {shapes}, which do not broadcast to one (..., n); a number for each "
            "model has shape (..., 1)"
        ) from None
    if any(dask_array(each) is not None for each in arrays):
        return np.stack(np.broadcast_arrays(*arrays), axis=-1).rechunk({len(shape): -1})  # type: ignore[attr-defined]
    holder = destination_of(arrays)
    with holder.activate():
        xp, stored = holder.xp, [as_float64(holder.put(collapse(each))) for each in arrays]
        return xp.broadcast_to(xp.stack(xp.broadcast_arrays(*stored), axis=-1), (*shape, len(arrays)))
