"""The products of many vectors with one design, in two doubles, and the fits that follow from them."""

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.rows import Rows
from gpuaurora._device.deferred import Entries
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.basis import Basis, own_vectors
from gpuaurora._least_squares.records import Settings, Solution, cross_words, inverse_factor, packed_places, schemas
from gpuaurora._least_squares.twins import refine
from gpuaurora._least_squares.twins.cross import cross_gradient, fit_cross
from gpuaurora._least_squares.twins.tiles import tiles
from gpuaurora._linalg.twins.compensated import add, times, total, two_product, two_sum
from gpuaurora._status import Pending
from gpuaurora._types import Array


def project(rows: Rows, basis: Basis) -> Array:
    schema, own = schemas(rows.p).projection, basis.own
    table = Rows(basis.table[:, :-2], basis.table[:, -2], basis.weights, rows.batch, rows.omit, rows.models)
    if rows.column is None:
        table.y = rows.y
    else:
        table.X, table.column, table.missing = table.X[:, :-1], rows.column, rows.missing
    hi, lo = np.zeros((2, rows.count, schema.size))
    hi[:, schema.gaps] = rows.n if basis.weights is None else np.count_nonzero(basis.weights)
    for at, tile in tiles(table):
        products = total(times(two_product(tile.weights[:, None], tile.columns[:, None, own]), tile.columns))
        so_far = hi[at, schema.products], lo[at, schema.products]
        hi[at, schema.products], lo[at, schema.products] = two_sum(*add(so_far, products))
        hi[at, schema.gaps] -= np.count_nonzero(tile.weights, axis=1)
        hi[at, schema.magnitude] += abs(tile.columns[:, own]).sum(axis=1)
    return np.stack([hi, lo], axis=1)


def project_entries(entries: Entries, basis: Basis) -> Array:
    schema = schemas(basis.table.shape[1] - 2).projection
    out = np.zeros((len(entries.bounds) - 1, 2, schema.size))
    for vector in np.flatnonzero(np.diff(entries.bounds)):
        at = slice(*entries.bounds[vector : vector + 2])
        weights = np.ones(1) if basis.weights is None else basis.weights[entries.indices[at]]
        values, columns = np.where(weights == 0, 0.0, as_float64(entries.values[at])), basis.table[entries.indices[at]]
        columns[:, basis.own] = values
        out[vector, :, schema.products] = two_sum(*total(times(two_product(weights, values), columns.T)))
        out[vector, 0, schema.magnitude] = abs(values).sum()
    return out


def find_gaps(rows: Rows, basis: Basis, bounds: Array) -> Array:
    vectors = as_float64(rows.per_model(np, own_vectors(rows)))
    is_gap = np.isnan(vectors) | (vectors == rows.missing)
    return np.flatnonzero(is_gap if basis.weights is None else is_gap & (basis.weights != 0)) % rows.n


def _bordered(projections: Array, known: Array, own: int, p: int) -> tuple[Array, Array, Array]:
    """Each model's cross record, its gaps and its magnitude."""
    schema, cross = schemas(p).projection, np.tile(known, (len(projections), 1))
    sums = total((projections[:, ::2], projections[:, 1::2]), axis=-2)
    for word, values in zip(cross_words(cross, p), sums, strict=True):
        word[:, packed_places(p + 2)[own]] = values[:, schema.products]
    return cross, sums[0][:, schema.gaps], projections[..., schema.magnitude].sum(axis=1)


def fit_projected(projections: Array, known: Array, solution: Solution, models: Array) -> None:
    p = solution.coef.shape[1]
    F, E, places = schemas(p).factor, schemas(p).estimate, packed_places(p + 2)[p]
    cross, gaps, magnitude = _bordered(projections, known, p, p)
    factor = solution.factor if len(solution.factor) == 1 else solution.factor[models]
    part, inverse = Solution.allocate(np, len(models), p, factor), inverse_factor(np, factor, p)
    part.coef[...], part.estimate[...], part.status[...] = 0, 0, Pending.REFINING
    part.estimate[:, E.step], part.estimate[:, E.response] = np.inf, np.sqrt(cross[:, places[p]])
    part.estimate[:, E.center] = rules.mean_of(cross[:, places[p + 1]], factor[:, F.ones], factor[:, F.constant])
    gradient = np.ascontiguousarray(cross[:, places[:p]])
    for _ in range(1 + (factor[0, F.frobenius] > rules.ONE_STEP_LIMIT)):
        part.coef += (gradient[:, None] @ inverse @ inverse.mT)[:, 0]
        size = part.estimate[:, E.response] + np.vecdot(abs(part.coef), factor[:, F.scale])
        sums = cross_gradient(cross, part, size)
        gradient = sums[:, schemas(p).sums.gradient]
    refine.correct(sums, part, None, rules.Level.CROSS)
    status = rules.final_cross_status(part.status, part.estimate[:, E.rss], size, factor[:, F.nobs], np.float64(0))
    part.status[...] = rules.projected_status(
        status, factor[:, F.status], part.estimate[:, E.response], magnitude, gaps
    )
    part.estimate[:, E.step] = np.inf
    solution.store(models, part, with_factor=False)


def fit_bordered(
    projections: Array,
    known: Array,
    omitted: Array | None,
    own: int,
    solution: Solution,
    models: Array,
    settings: Settings,
) -> None:
    p = solution.coef.shape[1]
    T, diagonal = schemas(p).triangle, packed_places(p + 2).diagonal()
    cross, gaps, magnitude = _bordered(projections, known, own, p)
    whole = cross[:, diagonal]
    if omitted is not None:
        hi, lo = cross_words(cross, p)
        hi[...], lo[...] = two_sum(*add((hi, lo), tuple(cross_words(-omitted, p))))
        cross[:, T.log_weights] -= omitted[:, T.log_weights]
    doubts = ~(cross[:, diagonal] >= rules.LEAST_KEPT * whole).all(axis=1) | (known[T.invalid] > 0)
    cross[:, T.nobs] -= gaps
    cross[:, T.invalid] += np.isnan(magnitude)
    cross[:, T.tiny] += (magnitude > 0) & (whole[:, own] == 0)
    part = Solution.allocate(np, len(models), p)
    fit_cross(cross, part, settings.of(models), False)
    part.status[(magnitude == np.inf) | ((gaps > 0) & doubts)] = Pending.RETRY
    solution.store(models, part)
