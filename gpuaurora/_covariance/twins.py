"""The sandwich's primitives in NumPy."""

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._covariance import reml
from gpuaurora._covariance.scores import (
    LEAST_EIGENVALUE,
    Covariance,
    Estimator,
    Fitted,
    FittedRow,
    discounted,
    least_squares_score,
    root_scale,
)
from gpuaurora._least_squares.records import packed_places, schemas, unpack_triangle, upper_places
from gpuaurora._least_squares.twins.refine import linear_predictor
from gpuaurora._least_squares.twins.solver import cholesky, substitute
from gpuaurora._least_squares.twins.tiles import Tile, load, tiles
from gpuaurora._linalg.stacks import diagonal
from gpuaurora._linalg.twins.compensated import two_sum
from gpuaurora._trace.brent import brent_start
from gpuaurora._types import Array


def _scores(tile: Tile, fitted: Fitted, estimator: Estimator) -> tuple[Array, Array, Array]:
    """``z = B'x`` as ``(models, p, n)``, and each row's score and working weight."""
    X, unit = tile.columns[:, :-2], fitted.unit[:, None]
    z = fitted.square_root(np).mT @ X
    row = FittedRow(*two_sum(*linear_predictor(X, (fitted.coef, fitted.low))), tile.y, tile.weights, tile.offset)
    score, weight = estimator.row_score(row, unit, fitted.parameter[:, None])
    score = discounted(score, (weight[:, None] * z * z).sum(axis=1), estimator.power, fitted.root_error[:, None])
    live = tile.weights != 0
    return z, np.where(live & (unit != 0), score, 0.0), np.where(live, weight, 0.0)


def row_scores(rows: Rows, fitted: Fitted, estimator: Estimator) -> tuple[Array, Array, Array]:
    z, score, weight = _scores(load(rows), fitted.of(rows.models), estimator)
    return z.mT, score, weight


def _dependent_parts(rows: Rows, fitted: Fitted, estimator: Estimator) -> Array:
    """The record that totals.py describes, with all of a model's rows as one segment."""
    tile, count, n, p, reach = load(rows), rows.count, rows.n, rows.p, estimator.reach
    z, score, _ = _scores(tile, fitted.of(rows.models), estimator)
    terms = np.concatenate([z * score[:, None], (tile.weights != 0)[:, None] * estimator.is_clustered], axis=1).mT
    spans = np.full((count, 1), n) if rows.height is None else rows.per_model(np, rows.end - rows.begin).clip(0, n)
    totals, models = np.zeros((count, n + reach, p + 1)), np.arange(count)[:, None]
    if estimator.is_clustered and n:
        clusters = np.broadcast_to(rows.flat(np).cluster, (count, n)) * (np.arange(n) < spans)
        times = (np.diff(clusters, prepend=clusters[:, :1]) > 0).cumsum(axis=1)
        np.add.at(totals, (models, times), terms)
        bounds, first_tail = [clusters[:, :1], clusters.max(axis=1, keepdims=True)], times[:, -1:]
    else:
        for lag in range(reach + 1):
            totals[:, lag : lag + n] += terms
        bounds, first_tail = [0 * spans, spans], spans
    tails = totals[models, first_tail + np.arange(reach)]
    totals *= (np.arange(n + reach) < first_tail)[..., None]
    meats, upper = np.zeros((count, schemas(p).triangle.size)), np.triu_indices(p)
    meats[:, packed_places(p + 2)[upper]] = (totals[:, reach:].mT @ totals[:, reach:])[:, *upper]
    meats[:, schemas(p).triangle.nobs] = (totals[:, reach:, p] > 0).sum(axis=1)
    return np.hstack([meats, *bounds, totals[:, :reach].reshape(count, -1), tails.reshape(count, -1)])[:, None]


def meat_parts(rows: Rows, fitted: Fitted, estimator: Estimator) -> Array:
    if estimator.reach:
        return _dependent_parts(rows, fitted, estimator)
    meats, upper = np.zeros((rows.count, schemas(rows.p).triangle.size)), np.triu_indices(rows.p)
    for at, tile in tiles(rows):
        z, score, _ = _scores(tile, fitted.of(rows.numbers(np)[at]), estimator)
        vectors = z * score[:, None]
        meats[at, packed_places(rows.p + 2)[upper]] += (vectors @ vectors.mT)[:, *upper]
    return meats[:, None]


def finish_sandwich(
    meats: Array, models: Array | None, fitted: Fitted, estimator: Estimator, result: Covariance
) -> None:
    fitted, p = fitted.of(models), fitted.coef.shape[1]
    root, meat = fitted.square_root(np), unpack_triangle(np, meats[:, schemas(p).triangle.entries], p + 2)
    shifted, columns = meat.copy(), np.arange(p)
    shifted[:, columns, columns] = np.where(root.any(axis=1), diagonal(meat)[:, :p] * (1 - LEAST_EIGENVALUE), 1.0)
    cholesky(shifted)
    cholesky(meat)
    at = slice(None) if models is None else models
    result.clusters[at] = clusters = meats[:, schemas(p).triangle.nobs] if estimator.is_clustered else fitted.nobs
    counts = fitted.nobs, fitted.rank, clusters
    scale = root_scale(fitted.unit, fitted.coef[:, 0], *counts, estimator.adjusts_df, estimator.lags)
    result.store(np, at, root @ meat[:, :p, :p].mT * scale[:, None, None], fitted.stderr)
    result.needs_qr[at] = ~(diagonal(shifted)[:, :p] > 0).all(axis=1) & (scale > 0) & (estimator.reach == 0)


def ar1_updates(rows: Rows, fitted: Fitted) -> Array:
    """Whitens the rows anew for each trial of rho."""
    tile, fitted, p, places = load(rows), fitted.of(rows.models), rows.p, np.arange(rows.n)
    z, score, weight = _scores(tile, fitted, Estimator(least_squares_score, "ar1"))
    used, roots = tile.weights != 0, np.sqrt(weight)[:, None]
    vectors = np.where(used[:, None], np.concatenate([z * roots, score[:, None] / roots, 0 * roots], axis=1), 0.0)
    latest = np.maximum.accumulate(np.where(used, places, -1), axis=1)
    previous = np.where(places > 0, np.roll(latest, 1, axis=1), -1)
    earlier = np.take_along_axis(vectors, previous[:, None], axis=2)

    def factor_at(place: Array) -> tuple[Array, Array, Array]:
        phi = np.where(used & (previous >= 0), reml.correlation(place)[:, None] ** (places - previous), 0.0)
        whitened = (vectors - phi[:, None] * earlier) / np.sqrt(1 - phi * phi)[:, None]
        cholesky(U := np.triu(whitened @ whitened.mT))
        pivots, log_determinant = diagonal(U)[:, :p], np.log1p(-phi * phi).sum(axis=1)
        log_pivots = np.log(np.where(pivots > 0, pivots, 1.0)).sum(axis=1)
        return (
            reml.reml_criterion(log_determinant, log_pivots, U[:, p, p], fitted.nobs - fitted.rank),
            U,
            log_determinant,
        )

    grid, models = np.pad(reml.GRID, 1, mode="edge"), np.arange(rows.count)
    scores = np.array([factor_at(np.full(rows.count, place))[0] for place in grid])
    scores[[0, -1]] = np.inf
    around = scores[1:-1].argmin(axis=0) + np.arange(3)[:, None]
    search = brent_start(*grid[around], *scores[around, models])
    for step in range(reml.MOST_TRIALS):
        if not np.isnan(search.trial).all():
            search = reml.next_trial(factor_at(search.trial)[0], step >= 10 and step % 2, search)
    _, U, log_determinant = factor_at(search.x)
    solved = substitute(U, diagonal(U)[:, :p] > 0)
    inverse = fitted.square_root(np) @ solved[..., :p]
    packed, change = inverse.reshape(-1, p * p)[:, upper_places(p)], np.vecdot(inverse, U[:, None, :p, p])
    plain_squares = 1 + (solved[..., p] ** 2).sum(axis=1)
    scalars = reml.correlation(search.x), U[:, p, p] ** 2, plain_squares, log_determinant
    return np.column_stack([packed, np.linalg.norm(inverse, axis=2), change, *scalars])
