"""The dtypes that the kernels read, and the cast to float64."""

from functools import cache, singledispatch

import numpy as np

from gpuaurora._types import Array


@cache
def readable(dtype: np.dtype) -> np.dtype:
    """The nearest dtype that the kernels read."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return np.dtype(np.float32 if dtype.itemsize < 4 else float)
    return dtype.newbyteorder("=")


@singledispatch
def as_float64(array: Array) -> Array:
    """The same values in float64, not copied if they are so already.

    An input goes through this before any array operation that is not a primitive or a plain copy: CuPy's casts,
    comparisons and arithmetic take a subnormal float32 for zero. The CUDA backend registers a cast that does not.
    """
    return array.astype(float, copy=False)
