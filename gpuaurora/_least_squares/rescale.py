"""Brings models whose squares overflow or underflow into range, by powers of two, which change no digit."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.row_chunks import map_row_chunks, max_of_parts, transform_rows
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.kernels.cross import factor_cross, span_cross
from gpuaurora._least_squares.passes import tsqr
from gpuaurora._least_squares.records import Solution, schemas, unpack_triangle, upper_places
from gpuaurora._least_squares.size_classes import collect, in_copies
from gpuaurora._least_squares.window_trees import shape_of_tree
from gpuaurora._status import Pending
from gpuaurora._types import Array


class Rescaled(NamedTuple):
    """Copies of some models. Column j of the true weighted ``[X | y | 1]`` is the copy's times ``2^exponents[j]``."""

    models: Array
    rows: Rows
    exponents: Array


def _scaled(backend: Backend, rows: Rows, exponents: Array | None = None) -> Rows:
    """Copies with zeros in the unused rows, and with ``[X | y | sqrt(weights)]`` divided by ``2^exponents``."""
    xp, p = backend.xp, rows.p
    flat = rows.flat(xp)
    values = xp.empty((rows.count, rows.n, p + 1))
    values[..., :p], values[..., p] = as_float64(flat.X), as_float64(flat.target)
    weights = xp.ones(values.shape[:2]) if flat.weights is None else as_float64(flat.weights)
    live = (weights > 0) & ~xp.isnan(values).any(axis=2)
    if exponents is not None:
        values = xp.ldexp(values, -exponents[:, None, :-1])
        weights = xp.maximum(xp.ldexp(weights, -2 * exponents[:, -1:]), 1e-300)
    values = xp.where(live[..., None], values, 0.0)
    return Rows(values[..., :p], values[..., p], xp.where(live, weights, 0.0), (rows.count,))


def _peaks(backend: Backend, rows: Rows, exponents: Array | None = None) -> Array:
    """The largest magnitude in each column of ``[X | y | weights]``; given `exponents`, once scaled and weighted."""
    xp, copy = backend.xp, _scaled(backend, rows, exponents)
    weights: Array = copy.weights
    sizes = abs(xp.concatenate([copy.X, copy.y[..., None], weights[..., None]], axis=2))
    if exponents is not None:
        sizes *= xp.sqrt(weights)[..., None]
    return max_of_parts(backend, sizes) if rows.n else xp.zeros((rows.count, 1, rows.p + 2))


def rescaled(backend: Backend, rows: Rows, models: Array) -> Iterator[Rescaled]:
    """Copies of these models, a batch chunk at a time, with the largest entry of each weighted column near 1."""
    xp = backend.xp
    for part in in_copies(backend, rows.only(models)):
        # In two steps, since a weighted value may itself underflow.
        exponents = xp.frexp(map_row_chunks(backend, part, _peaks, max_of_parts).max(axis=1))[1]
        exponents[:, -1] //= 2
        exponents[:, :-1] += xp.frexp(map_row_chunks(backend, part, _peaks, max_of_parts, exponents).max(axis=1))[1][
            :, :-1
        ]
        weighted = xp.concatenate([exponents[:, :-1] + exponents[:, -1:], exponents[:, -1:]], axis=1)
        yield Rescaled(part.models, transform_rows(backend, part, _scaled, exponents), weighted)


def restore(xp: Any, copy: Rescaled, scaled: Solution, solution: Solution) -> None:
    """Write the solution of a rescaled copy into `solution`, in the true units."""
    p = copy.rows.p
    F, E = schemas(p).factor, schemas(p).estimate
    columns, response, ones = copy.exponents[:, :p], copy.exponents[:, p], copy.exponents[:, p + 1]
    per_coef, kept = response[:, None] - columns, scaled.factor[:, F.scale] > 0
    for records, field, exponent in (
        (scaled.factor, F.inverse, -columns[:, xp.asarray(upper_places(p) // p)]),
        (scaled.factor, F.scale, columns),
        (scaled.factor, F.unscaled_stderr, -columns),
        (scaled.factor, F.ones, ones),
        (scaled.estimate, E.low, per_coef),
        (scaled.estimate, E.center, response - ones),
        (scaled.estimate, E.rss, 2 * response),
        *((scaled.estimate, field, response) for field in (E.response, E.total, E.residual)),
        (scaled.coef, np.s_[:], per_coef),
        (scaled.stderr, np.s_[:], per_coef),
    ):
        records[:, field] = xp.ldexp(records[:, field], exponent)
    # A norm that underflowed to 0 would mark its column as aliased.
    scaled.factor[:, F.scale] = xp.maximum(scaled.factor[:, F.scale], kept * math.ulp(0.0))
    scaled.factor[:, F.log_weights] += scaled.factor[:, F.nobs] * ones * math.log(4)
    for name in ("coef", "stderr", "status", "estimate", "factor"):
        getattr(solution, name)[copy.models] = getattr(scaled, name)
    solution.seen |= scaled.seen


def r_factors(backend: Backend, rows: Rows, if_invalid: float = 0.0) -> Array:
    """The R factor of each model's weighted ``[X | y | 1]`` as a square matrix, with rescaling where needed."""
    xp, schema, width = backend.xp, schemas(rows.p).triangle, rows.p + 2
    if rows.tree is not None:
        records = factor_cross(backend, span_cross(backend, rows, shape_of_tree(backend, rows)), rows.p)
    else:
        records = collect(backend, rows, schema.size, tsqr)
    invalid = records[:, schema.invalid]
    R = unpack_triangle(xp, records[:, schema.entries], width)
    norms = xp.sqrt((R * R).sum(axis=1))
    lowest = xp.where((norms > 0) | (records[:, schema.tiny, None] > 0), norms, np.inf).min(axis=1)
    row_status = elementwise(
        backend, rules.data_status, records[:, schema.nobs], invalid, lowest, norms.sum(axis=1), 1.0, 0.0
    )
    numbers = rows.numbers(xp)
    for copy in rescaled(backend, rows, numbers[row_status == Pending.RESCALE.value]):
        R[xp.searchsorted(numbers, copy.models)] = xp.ldexp(
            unpack_triangle(xp, tsqr(backend, copy.rows)[:, schema.entries], width), copy.exponents[:, None]
        )
    return xp.where(invalid[:, None, None] > 0, if_invalid, R)
