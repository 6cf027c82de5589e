"""CuPy compiles its kernels with ``-ftz``: arithmetic, comparisons and casts take a subnormal float32 for zero.

Only the functions that move values without looking at them keep it, and only if they convert nothing.
"""

import numpy as np

SMALLEST = np.finfo(np.float32).smallest_normal
MOVES = {
    *("__getitem__", "array", "ascontiguousarray", "asfortranarray", "astype", "concatenate", "copy", "flatten"),
    *("full", "hstack", "ravel", "repeat", "reshape", "roll", "stack", "take", "take_along_axis", "tile", "tril"),
    *("triu", "vstack", "where", "column_stack"),
}
# Views, constants, what works in place, and the sorts, which are compiled ahead of time without that flag
UNTOUCHED = {
    *("__setitem__", "argsort", "at", "broadcast_arrays", "broadcast_to", "as_strided", "copyto", "diagonal"),
    *("empty_like", "expand_dims", "fill", "flip", "imag", "moveaxis", "ndim", "ones_like", "put", "real", "shape"),
    *("size", "sort", "split", "squeeze", "swapaxes", "transpose", "view", "zeros_like", "atleast_1d", "atleast_2d"),
    *("ones", "zeros"),
}


def flushed(values):
    """`values` itself if it holds no subnormal float32."""
    if getattr(values, "dtype", None) != np.float32:
        return values
    with np.errstate(all="ignore"):
        lost = (abs(values) < SMALLEST) & (values != 0)
        if not lost.any():
            return values
        copy = np.array(values)
        copy[lost] *= 0
    return copy


def converts(source, target):
    """Whether a move between arrays of these dtypes is a cast from float32, or a rounding to it."""
    return source != target and (source == np.float32 or (source.kind == "f" and target == np.float32))


def cast(values, dtype):
    if not converts(values.dtype, np.dtype(dtype)):
        return values
    with np.errstate(all="ignore"):
        return flushed(flushed(values).astype(dtype))
