"""A frame with some float32 columns becomes one float64 matrix, in which their rounding would pass for information."""

from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_matrix
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._linalg.stacks import norm
from gpuaurora._types import Array

_SINGLE = ("float32", "float16", "float", "halffloat")  # the last two are Arrow's names


def _explained_to_rounding(X: Array, is_single: Array) -> dict[int, Array]:
    """The columns that those before them explain but for the rounding of float32 terms, each with its coefficients."""
    R = np.linalg.qr(X[np.isfinite(X).all(axis=1)], mode="r")
    if len(R) < X.shape[1]:
        return {}
    scale = norm(np, R, axis=0)
    scale[scale == 0] = 1
    R, found = R / scale, dict[int, Array]()
    left = abs(R.diagonal())
    for j in np.flatnonzero((left > default_tol()) & (left < 1e-3)).tolist():
        kept, coef = [i for i in range(j) if i not in found], np.zeros(len(R))
        coef[kept] = np.linalg.lstsq(R[:, kept], R[:, j], rcond=default_tol())[0]
        if np.linalg.norm(R[:, j] - R @ coef) <= 1e-7 * (abs(coef) @ is_single + is_single[j]):
            found[j] = coef * scale[j] / scale
    return found


def as_design(frame: Any) -> Any:
    """A design whose rank is judged at the precision of its columns. No digit of a column that is kept changes."""
    dtypes = frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types
    is_single = np.array([str(dtype).lower().removesuffix("[pyarrow]") in _SINGLE for dtype in dtypes])
    if not is_single.any() or (X := as_matrix(frame)).dtype != float:
        return frame
    return at_own_precision(X, is_single)


def at_own_precision(X: Array, is_single: Array) -> Array:
    """The same for a float64 matrix, of which these columns were float32."""
    with np.errstate(all="ignore"):
        if np.array_equal(single := X.astype(np.float32), X, equal_nan=True):
            return single
        # Each such column gives way to what explains it, so that every fit finds it aliased.
        complete, X = np.isfinite(X).all(axis=1), X.copy()
        for j, coef in _explained_to_rounding(X, is_single).items():
            X[complete, j] = X[complete] @ coef
    return X
