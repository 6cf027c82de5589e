"""A model for each of many columns, beside the same covariates."""

import copy
import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_vector, as_vectors, broadcast_batch, is_sparse, one_of, stand_in
from gpuaurora._batch.dtypes import readable
from gpuaurora._batch.lazy import computed, dask_array
from gpuaurora._batch.rows import Deferred, Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import values_of
from gpuaurora._device.host import to_host
from gpuaurora._interop.boundary import built_from_any_library
from gpuaurora._interop.library import plain
from gpuaurora._layouts.base import Arrangement, Layout
from gpuaurora._layouts.row_matching import ByColumn
from gpuaurora._status import Status
from gpuaurora._types import Array, ArrayLike, Shape


def _as_pairs(pairs: Any) -> tuple[Array, Array]:
    if not isinstance(pairs, tuple | list) or len(pairs) != 2:
        raise TypeError(
            "pairs must be two arrays of integers, (traits, columns); for a (K, 2) array, pass tuple(pairs.T)"
        )
    traits, columns = (to_host(plain(computed(numbers), "pairs")) for numbers in pairs)
    if traits.ndim != 1 or traits.shape != columns.shape:
        raise ValueError(
            f"pairs must be two vectors of one length, but their shapes are {traits.shape} and {columns.shape}"
        )
    if traits.size and not {traits.dtype.kind, columns.dtype.kind} <= set("iu"):
        raise TypeError(
            f"pairs must hold integers, which count from 0, but they are {traits.dtype} and {columns.dtype}"
        )
    return traits.astype(np.int64), columns.astype(np.int64)


def _holds(dtype: np.dtype, value: float) -> bool:
    if dtype.kind in "iu":
        return value.is_integer() and np.iinfo(dtype).min <= value <= float(np.iinfo(dtype).max)
    if dtype.kind == "b":
        return value in (0, 1)
    return dtype.kind != "f" or math.isinf(value) or abs(value) <= float(np.finfo(dtype).max)


@built_from_any_library
class Scan(Layout):
    """For `over`: one model ``[X, columns[b]]`` for each b, with the covariates ``X (n, p)`` shared.

    ``y (n,)`` gives the batch shape ``(B,)``, and T traits ``y (T, n)`` give ``(T, B)``. The scanned column's
    coefficient is ``coef[..., -1]``.

    Parameters
    ----------
    columns : (B, n) array or sparse matrix
        Of any real dtype, such as int8 genotypes, which are read as they are stored.
    missing : number, optional
        A value of `columns` that stands for NaN.
    terms : {"all", "scanned"}
        With ``"scanned"`` the fit holds only the scanned term, so that `coef` is ``(..., 1)``, and a few fields of each
        model. That is far smaller, and for many traits far faster.
    pairs : two (K,) arrays of integers, optional
        ``(traits, columns)``: fit only trait ``traits[k]`` with column ``columns[k]``. The batch shape is ``(K,)``.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> ga.lstsq([[1], [1], [1]], [1, 3, 5], over=ga.Scan([[0, 1, 2], [2, 1, 0]])).coef[:, -1]
    array([ 2., -2.])
    """

    _lazy_input = "_columns"

    def __init__(
        self,
        columns: ArrayLike,
        missing: float | None = None,
        terms: str = "all",
        pairs: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        self._columns = as_vectors(columns, "columns") if (lazy := dask_array(columns)) is None else lazy
        one_of("terms", terms, ("all", "scanned"))
        self.last_term_only, self._pairs = terms == "scanned", None if pairs is None else _as_pairs(pairs)
        if missing is not None and not isinstance(missing, numbers.Real):
            raise ValueError(f"missing must be a number, not {missing!r}")
        self._missing = math.nan if missing is None else float(missing)
        dtype = self._columns.dtype
        if not math.isnan(self._missing) and not _holds(dtype, self._missing):
            raise ValueError(
                f"missing is {missing}, which columns of {dtype} cannot hold: give the value as it is stored"
            )
        if dtype.kind == "f":  # round `missing` to the columns' precision, so that it compares equal
            self._missing = float(dtype.type(self._missing))

    def advice(self, min_rows: int) -> dict[Status, str]:
        if not self.last_term_only:
            return {}
        return {Status.RANK_DEFICIENT: "fit.aliased marks a column that the covariates explain; else a covariate is"}

    def check(self, rows: Rows) -> None:
        per_trait = rows.batch[:1] if rows.batch[1:] == (1,) else rows.batch
        if rows.X.ndim != 2 or len(per_trait) > 1:
            given = f"X {rows.X.shape} and the batch shape {rows.batch}"
            raise ValueError(f"Scan takes one X (n, p), and y (n,) or for several traits (T, n); not {given}")
        if as_vector(stand_in(self._columns), "columns", rows.X, streamed=True).ndim != 2:
            raise ValueError(f"columns must have shape (B, {rows.n}), but has shape {self._columns.shape}")
        for name in ("theta", "start"):
            given = getattr(rows, name)
            if rows.count > 1 and given is not None and given.ndim == 2 and len(given) > 1:
                raise ValueError(
                    f"with several traits, {name} needs an axis for those and one for the columns: pass "
                    f"{name}[:, None] if it is for each trait, or {name}[None] if it is for each column"
                )
            if self._pairs is not None and given is not None:
                models = np.broadcast_to(0, (rows.count, self._columns.shape[0]))
                broadcast_batch(**{"the traits and the columns": (models, 0), name: (given[..., 0], 0)})
        counts = {"traits": rows.count, "columns": self._columns.shape[0]}
        for (name, count), index in zip(counts.items(), self._pairs or (), strict=False):
            if len(outside := index[(index < 0) | (index >= count)]):
                raise ValueError(f"pairs names number {outside[0]} of the {count:,} {name}, which count from 0")

    def arrays(self) -> list[Array]:
        return [values_of(self._columns)]

    def _shape(self, rows: Rows) -> Shape:
        """The batch shape of the models that it makes of these rows."""
        return (*rows.batch[:1], self._columns.shape[0]) if self._pairs is None else self._pairs[0].shape

    def work(self, rows: Rows) -> int:
        return math.prod(self._shape(rows)) * rows.n * (rows.p + 1)

    def unshared(self, rows: Rows) -> float:
        return 1 / (rows.p + 1) if self._pairs is None else 1.0

    def _of_pairs(self, traits: Array, columns: Array) -> "Scan":
        """The same scan of only these pairs."""
        part = copy.copy(self)
        part._pairs = traits, columns
        return part

    def arrange(self, backend: Backend, destination: Backend, rows: Rows, min_rows: int) -> Arrangement:
        """Traits get an axis for the columns. Vectors that are sparse, or that pairs choose among, are deferred."""
        scanned = replace(rows, batch=self._shape(rows), column=self._columns, missing=self._missing)
        deferred = (rows.deferred or Deferred())._asdict()
        for name in ("y", "weights", "offset", "y_row"):
            if (vectors := getattr(rows, name)) is None or vectors.ndim == 1:
                continue
            vectors = vectors.reshape(len(vectors), 1, vectors.shape[-1])
            if len(vectors) == 1 and name != "y_row":
                vectors = vectors[0, 0]
            elif self._pairs is not None and name != "y_row":
                deferred[name], vectors = vectors[:, 0], _one_stand_in(vectors)
            setattr(scanned, name, vectors)
        for name in ("theta", "start") if self._pairs is not None else ():
            if (given := getattr(rows, name)) is not None and given.ndim > 1:
                whole = np.broadcast_to(to_host(given), (rows.count, self._columns.shape[0], given.shape[-1]))
                setattr(scanned, name, whole[self._pairs])
        if self._pairs is not None and any(matrix is not None for matrix in deferred.values()):
            scanned.y_row = self._pairs[0][:, None]
        # With several traits every chunk reads the columns again, so they are fetched as they are needed.
        if self._pairs is not None or is_sparse(self._columns) or rows.count > 1:
            deferred["column"], scanned.column = self._columns, _one_stand_in(self._columns)
            numbers = np.arange(self._columns.shape[0]) if self._pairs is None else self._pairs[1]
            scanned.column_row = numbers[:, None]
        if any(matrix is not None for matrix in deferred.values()):
            scanned.deferred = Deferred(**deferred)
        return Arrangement(scanned, ByColumn(self._missing, self._pairs is not None))


def _one_stand_in(vectors: Any) -> Array:
    return np.broadcast_to(np.zeros((), readable(vectors.dtype)), vectors.shape[-1])
