"""A curve's x, which is one array or a tuple of them, as the columns of one matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.broadcasting import collapse
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.choice import destination_of
from gpuaurora._types import Array, ArrayLike


def is_several(x: Any) -> bool:
    """Whether x is a tuple of arrays, and not one array that was typed as a tuple of numbers."""
    return isinstance(x, tuple) and any(np.ndim(each) for each in x)


def spread(x: Any, name: str, several: bool) -> dict[str, Any]:
    """The predictors as the arguments ``x``, ``x[1]``, ..., which are converted and aligned as any others are."""
    return {f"{name}[{k}]" if k else name: each for k, each in enumerate(x if several else [x])}


def as_columns(predictors: Sequence[ArrayLike], name: str) -> Array:
    """``(..., n, k)``: a view of a single predictor, or a copy of several, broadcast."""
    arrays = [as_array(each, name, streamed=len(predictors) == 1) for each in predictors]
    if len(arrays) == 1:
        return arrays[0].reshape(1, 1) if not arrays[0].ndim else arrays[0][..., None]
    try:
        shape = np.broadcast_shapes((1,), *(each.shape for each in arrays))
    except ValueError:
        shapes = ", ".join(str(each.shape) for each in arrays)
        raise ValueError(f"the arrays of {name} have shapes {shapes}, which do not broadcast to one (..., n)") from None
    holder = destination_of(arrays)
    with holder.activate():
        xp, stored = holder.xp, [as_float64(holder.put(collapse(each))) for each in arrays]
        return xp.broadcast_to(xp.stack(xp.broadcast_arrays(*stored), axis=-1), (*shape, len(arrays)))
