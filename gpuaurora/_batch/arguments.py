"""Converts the caller's arguments to arrays, and validates their shapes and the scalar options."""

import numbers
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from gpuaurora._batch.broadcasting import batch_of
from gpuaurora._batch.dtypes import readable
from gpuaurora._batch.rows import Deferred, Rows
from gpuaurora._types import Array, ArrayLike, Shape

MOST_COLUMNS = 4096


def check_width(columns: int, what: str = "the design") -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"{what} has {columns:,} columns, and a dense model may have at most {MOST_COLUMNS:,}; "
            "for one large sparse system, see gpuaurora.optimization"
        )


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_sparse(value: object) -> bool:
    modules = sys.modules.get("scipy.sparse"), sys.modules.get("cupyx.scipy.sparse")
    return any(module is not None and module.issparse(value) for module in modules)


def _from_objects(array: Array, name: str) -> Array:
    """Convert an object array of real numbers to float64. None becomes NaN."""
    for item in array.flat:
        is_real = isinstance(item, numbers.Real | np.bool_) or hasattr(item, "is_finite")  # the last is Decimal
        if not (item is None or is_real):
            hint = "; pass a dense array, such as its .toarray()" if hasattr(item, "toarray") else ""
            raise TypeError(f"{name} must hold real numbers, but holds {type(item).__name__}{hint}")
    return array.astype(float)


def _contains_masked_array(value: object) -> bool:
    """Whether nested lists hold a masked array, whose mask `np.asarray` would drop."""
    if not isinstance(value, list | tuple):
        return False
    kinds = set(map(type, value))
    nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) or (
        nested and any(map(_contains_masked_array, value))
    )


def as_array(value: ArrayLike, name: str, streamed: bool = False) -> Array:
    """`value` as a NumPy or CuPy array of a dtype that the kernels read, copied only if it must be converted.

    With `streamed`, a host array in half precision or non-native byte order is also left as it is: it may be a
    memory-mapped file, and is converted a chunk at a time later. Masked entries become NaN.
    """
    if type(value) is np.ndarray or is_cupy(value):
        array = value
    elif np.ma.isMaskedArray(value):
        return np.where(np.ma.getmaskarray(value), np.nan, as_array(value.data, name))
    elif _contains_masked_array(value):
        return as_array([as_array(part, name) for part in value], name)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array; pad short models with rows of weight 0") from error
        if array.dtype == object and hasattr(value, "isna"):
            array = np.where(np.asarray(value.isna()), np.nan, array)
    dtype = array.dtype
    if dtype.kind == "O":
        return _from_objects(array, name)
    if dtype.kind == "V" and np.can_cast(dtype, np.float32):  # bfloat16 and similar dtypes, from JAX
        return array.astype(np.float32)
    if dtype.kind not in "fiub":
        kind = {"c": "complex", "U": "text", "S": "text", "T": "text"}.get(dtype.kind, "of another kind")
        hint = '; for days, subtract an origin and divide by np.timedelta64(1, "D")' if dtype.kind in "mM" else ""
        raise TypeError(f"{name} must hold real numbers, but is {kind} ({dtype}){hint}")
    if (streamed and dtype.itemsize <= 8 and not is_cupy(array)) or dtype == readable(dtype):
        return array
    return array.astype(readable(dtype))


def as_matrix(value: ArrayLike, name: str = "X", streamed: bool = False) -> Array:
    array = as_array(value, name, streamed)
    if array.ndim < 2:
        hint = f"; for a single column, pass {name}[:, None]" if array.ndim else ""
        raise ValueError(f"{name} must have shape (..., n, p), but has shape {array.shape}{hint}")
    return array


def as_vectors(value: ArrayLike, name: str) -> Any:
    """A streamed array of the models' vectors; or if they are the rows of a sparse matrix, that matrix as CSR."""
    if not is_sparse(value):
        return as_array(value, name, streamed=True)
    if len(value.shape) != 2:
        return as_array(value.toarray(), name)
    if value.shape[1] == 1 < value.shape[0]:
        raise ValueError(
            f"{name} is a sparse column of shape {value.shape}, but the rows go along the last axis: pass {name}.T"
        )
    matrix = value.tocsr()
    as_array(matrix.data[:0], name)  # checks the dtype
    return matrix


def stand_in(vectors: Any) -> Array:
    """An array with the shape and the dtype of a dense or sparse one, and no memory of its own."""
    return np.broadcast_to(np.zeros((), readable(vectors.dtype)), vectors.shape)


def as_vector(
    value: ArrayLike, name: str, X: Array, axis: int = -2, matrix: str = "X", streamed: bool = False
) -> Array:
    """An array whose last axis matches the rows of X, or with ``axis=-1`` its columns."""
    # A fit's methods give dense results of this size anyway.
    array = as_array(value.toarray() if name in ("y", "columns") and is_sparse(value) else value, name, streamed)
    length = X.shape[axis]
    if array.shape[-1:] == (length,):
        return array
    hint = ""
    if array.shape[-2:] == (length, 1):
        hint = f": pass {name}.ravel()" if array.ndim == 2 else f": pass {name}[..., 0]"
    elif array.shape[-2:-1] == (length,):
        hint = f": pass {name}.T" if array.ndim == 2 else f": pass {name}.swapaxes(-1, -2)"
    elif axis == -2 and array.shape[-1:] == X.shape[-1:]:
        hint = f": pass {matrix}.T" if X.ndim == 2 else f": pass {matrix}.swapaxes(-1, -2)"
    raise ValueError(
        f"{name} has shape {array.shape} and {matrix} has shape {X.shape}, but the last axis of {name} must be the "
        f"{length} {'rows' if axis == -2 else 'columns'} of {matrix}{hint}"
    )


def broadcast_batch(**operands: tuple[Array | None, int]) -> Shape:
    """The broadcast batch shape of named ``(array, number of axes after the batch)`` pairs. Errors list the names."""
    try:
        return batch_of(*operands.values())
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, (array, _) in operands.items() if array is not None)
        raise ValueError(
            f"the leading axes do not broadcast to one batch shape: {shapes}; "
            "give each the same leading axes, or an axis of length 1 where it is shared"
        ) from None


def as_rows(X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, omit: bool, offset: ArrayLike | None = None) -> Rows:
    X = as_matrix(X, streamed=True)
    if X.shape[-1] == 0:
        raise ValueError(f"X has shape {X.shape}, with no columns; for an intercept, pass a column of ones")
    sparse = is_sparse(y) and is_sparse(y := as_vectors(y, "y"))
    matrix, y = y, as_vector(stand_in(y) if sparse else y, "y", X, streamed=True)
    weights = None if weights is None else as_vector(weights, "weights", X, streamed=True)
    offset = None if offset is None else as_vector(offset, "offset", X, streamed=True)
    batch = broadcast_batch(X=(X, 2), y=(y, 1), weights=(weights, 1), offset=(offset, 1))
    rows = Rows(X, y, weights, batch, omit, offset=offset)
    if sparse:
        rows.deferred, rows.y_row = Deferred(y=matrix), np.arange(len(y))[:, None]
        rows.y = np.broadcast_to(np.zeros((), y.dtype), rows.n)
    return rows


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def tolerance(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"tol must be a number from 0 up to, but not including, 1; not {value!r}")
    return float(value)
