"""Estimability, for a model whose usable rows have a lower rank than its whole design.

Such a fit drops more columns than the design does, which changes the meaning of the other coefficients. Each extra
column gives a vector in the null space of the model's X, and ``l'coef`` is estimable if l is orthogonal to them all.
One random combination of them, the null vector, detects any other l with probability 1, and takes O(p) numbers to
store.
"""

from functools import cache
from typing import Any

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.row_chunks import transform_rows
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.kernels.qr import solve_from_r
from gpuaurora._least_squares.records import Settings, Solution, schemas, upper_places
from gpuaurora._least_squares.rescale import r_factors
from gpuaurora._linalg.products import dot
from gpuaurora._linalg.stacks import norm
from gpuaurora._types import Array

NULL, SLACK, COEF = range(3)  # of a record: the null vector, the error in each entry, and the unmasked coefficients
_EMPTY = 1e300  # the null vector's entry for a column of zeros: so large that any use of the column is detected


@cache
def _mixture(p: int) -> Array:
    """The fixed random weights with which a null vector combines its columns."""
    return np.random.default_rng(0).uniform(1, 2, p)


def null_vectors(backend: Backend, rows: Rows, dropped: Array, lost: Array, nobs: Array, single: bool) -> Array:
    """The null vectors and their error bounds, ``(models, 2, p)``, for the `lost` columns among those `dropped`.

    `single` says that the design was stored in single precision.
    """
    xp, p, schema = backend.xp, rows.p, schemas(rows.p)
    R = r_factors(backend, rows)
    scale = norm(xp, R[:, :, :p], axis=1)
    R[:, :, :p] /= xp.where(scale > 0, scale, 1.0)[:, None]
    mixture = xp.where(lost, backend.put(_mixture(p)), 0.0)

    # Regress the combination of the lost columns on the kept ones, by putting it in the place of y in R.
    R[:, :, p], R[:, :, p + 1] = (R[:, :, :p] @ mixture[..., None])[..., 0], 0.0
    triangles, solution = xp.zeros((len(R), schema.triangle.size)), Solution.allocate(xp, len(R), p)
    triangles[:, schema.triangle.entries] = R.reshape(len(R), -1)[:, backend.put(upper_places(p + 2))]
    triangles[:, schema.triangle.nobs] = p + 1
    settings = Settings(0.0, refine=False, in_range=True, dropped=xp.ascontiguousarray(dropped))
    solve_from_r(backend, triangles, solution, None, settings)
    null = xp.where(dropped, mixture, -solution.coef)

    # The bound allows for the rounding of the data (2 unit roundoffs of float32, or 512 of float64), and for all of the
    # residual being in one row. The 512 and the 8 are empirical margins.
    rounding = 2.0**-23 if single else 2.0**-44
    residual = norm(xp, (R[:, :, :p] @ null[..., None])[..., 0], axis=1)
    noise = (8 + xp.sqrt(nobs)) * residual + rounding * xp.where(scale > 0, abs(null), 0.0).sum(axis=1)
    slack = xp.where(dropped, rounding * mixture, solution.factor[:, schema.factor.unscaled_stderr] * noise[:, None])
    in_units = xp.stack([null, slack], axis=1) / scale[:, None]
    return xp.where(scale[:, None] > 0, in_units, xp.stack([_EMPTY * mixture, 0 * mixture], axis=1))


def cannot_estimate(records: Array) -> Array:
    """Flags for the coefficients that are not estimable: those whose entry of the null vector is not 0."""
    return abs(records[..., NULL, :]) > records[..., SLACK, :]


def is_estimable(backend: Backend, L: Array, records: Array) -> Array:
    """Whether ``l'coef`` is estimable, for each row l of ``L (..., q, p)``."""
    L = as_float64(L)
    overlap = dot(backend, L, records[..., None, NULL, :], exact=False)
    return abs(overlap) <= dot(backend, abs(L), records[..., None, SLACK, :], exact=False)


def _known_rows(backend: Backend, rows: Rows, needed: Array) -> Rows:
    """The rows of the design whose `needed` columns are finite, whatever their response and their weight."""
    xp = backend.xp
    X = as_float64(rows.flat(xp).X)
    known = xp.isfinite(X)
    usable = (known | (needed[:, None] == 0)).all(axis=2)
    return Rows(xp.where(known, X, 0.0), xp.zeros(X.shape[1]), usable.astype(float), (rows.count,))


def aliased_in_design(backend: Backend, rows: Rows, tol: float, single: bool) -> Array:
    """Flags for the columns that depend on earlier ones over all rows, including rows that the fits leave out."""
    xp, F = backend.xp, schemas(rows.p).factor

    def factor_of(design: Rows) -> Array:
        return solve_exactly(backend, design, Settings(tol, refine=False))[0].factor

    complete = transform_rows(backend, rows, _known_rows, xp.ones((1, rows.p)))
    factor = factor_of(complete)
    dropped, nobs = factor[:, F.scale] == 0, factor[:, F.nobs]
    if not (dropped.any(axis=1) & (nobs < rows.n)).any():
        return dropped
    # A row with a missing value can still break a dependence among its other columns.
    involved = cannot_estimate(null_vectors(backend, complete, dropped, dropped, nobs, single))
    return dropped & (factor_of(transform_rows(backend, rows, _known_rows, involved.astype(float)))[:, F.scale] == 0)


def lost_columns(xp: Any, dropped: Array, aliased: Array) -> Array:
    """Flags for the columns that a model has `dropped` beyond those `aliased` in its design, if its rank is lower.

    Column pivoting may keep a column that the design drops. The two bases then differ, and all dropped columns count.
    """
    lost = xp.where((aliased & ~dropped).any(axis=1, keepdims=True), dropped, dropped & ~aliased)
    return lost & (dropped.sum(axis=1) > aliased.sum(axis=1))[:, None]
