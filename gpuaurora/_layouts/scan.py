"""A model for each of many columns, beside the same covariates."""

import math
import numbers
from dataclasses import replace

import numpy as np

from gpuaurora._batch.arguments import as_array, as_vector
from gpuaurora._batch.lazy import dask_array
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._interop.boundary import built_from_any_library
from gpuaurora._layouts.base import Arrangement, Layout
from gpuaurora._layouts.row_matching import ByColumn
from gpuaurora._types import Array, ArrayLike


@built_from_any_library
class Scan(Layout):
    """For `over`: one model ``[X, columns[b]]`` for each b, with ``X (n, p)`` and ``y (n,)`` shared.

    The scanned column's coefficient is ``coef[:, -1]``.

    Parameters
    ----------
    columns : (B, n) array
        Of any real dtype, such as int8 genotypes, which are read as they are stored.
    missing : number, optional
        A value of `columns` that stands for NaN.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> ga.lstsq([[1], [1], [1]], [1, 3, 5], over=ga.Scan([[0, 1, 2], [2, 1, 0]])).coef[:, -1]
    array([ 2., -2.])
    """

    _lazy_input = "_columns"

    def __init__(self, columns: ArrayLike, missing: float | None = None) -> None:
        self._columns = as_array(columns, "columns", streamed=True) if (lazy := dask_array(columns)) is None else lazy
        if missing is not None and not isinstance(missing, numbers.Real):
            raise ValueError(f"missing must be a number, not {missing!r}")
        self._missing = math.nan if missing is None else float(missing)
        if self._columns.dtype.kind == "f":  # round `missing` to the columns' precision, so that it compares equal
            self._missing = float(self._columns.dtype.type(self._missing))
        elif self._columns.dtype.kind in "iu" and not math.isnan(self._missing):
            held = np.iinfo(self._columns.dtype)
            if not (self._missing.is_integer() and held.min <= self._missing <= float(held.max)):
                raise ValueError(
                    f"missing is {missing}, which columns of {held.dtype} cannot hold: give the value as it is stored"
                )

    def check(self, rows: Rows) -> None:
        if rows.batch:
            raise ValueError(f"Scan takes one X (n, p) and one y (n,), not {rows.X.shape} and {rows.y.shape}")
        if as_vector(self._columns, "columns", rows.X, streamed=True).ndim != 2:
            raise ValueError(f"columns must have shape (B, {rows.n}), but has shape {self._columns.shape}")

    def arrays(self) -> list[Array]:
        return [self._columns]

    def work(self, rows: Rows) -> int:
        return self._columns.size * (rows.p + 1)

    def unshared(self, rows: Rows) -> float:
        return 1 / (rows.p + 1)

    def arrange(self, backend: Backend, home: Backend, rows: Rows, min_rows: int) -> Arrangement:
        scanned = replace(rows, batch=self._columns.shape[:1], column=self._columns, missing=self._missing)
        return Arrangement(scanned, ByColumn(self._missing))
