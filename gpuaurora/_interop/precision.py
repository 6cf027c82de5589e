"""Finds the columns of a float64 design that are collinear up to the rounding of their float32 sources.

A frame with some float32 columns becomes one float64 matrix, where that rounding would pass for full rank.
"""

from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_matrix
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._linalg.stacks import norm
from gpuaurora._types import Array

_SINGLE = ("float32", "float16", "float", "halffloat")  # the last two are Arrow's names


def _explained_to_rounding(X: Array, is_single: Array) -> dict[int, Array]:
    """By index, the coefficients of each column that is a combination of earlier ones up to float32 rounding.

    With unit columns, the residual must be within ``1e-7``, about float32's epsilon, of the sum of the float32 terms'
    magnitudes. Only columns with a diagonal of R under ``1e-3``, an empirical margin, are tested.
    """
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
    """A frame as it is, or as the matrix of `at_own_precision` if it mixes float32 columns with wider ones."""
    dtypes = frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types
    is_single = np.array([str(dtype).lower().removesuffix("[pyarrow]") in _SINGLE for dtype in dtypes])
    if not is_single.any() or (X := as_matrix(frame)).dtype != float:
        return frame
    return at_own_precision(X, is_single)


def at_own_precision(X: Array, is_single: Array) -> Array:
    """A float64 `X`, in a form whose rank allows for the float32 origin of the columns flagged in `is_single`.

    That is float32 if no digit is lost. Otherwise only the columns that are collinear to that precision change.
    """
    with np.errstate(all="ignore"):
        if np.array_equal(single := X.astype(np.float32), X, equal_nan=True):
            return single
        # Replace each such column by its exact combination, so that every fit finds it aliased.
        complete, X = np.isfinite(X).all(axis=1), X.copy()
        for j, coef in _explained_to_rounding(X, is_single).items():
            X[complete, j] = X[complete] @ coef
    return X
