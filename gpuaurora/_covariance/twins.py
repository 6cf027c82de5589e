"""The sandwich's primitives in NumPy."""

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.scores import (
    LEAST_EIGENVALUE,
    Covariance,
    Estimator,
    Fitted,
    FittedRow,
    discounted,
    root_scale,
)
from gpuaurora._least_squares.records import packed_places, schemas, unpack_triangle
from gpuaurora._least_squares.twins.refine import linear_predictor
from gpuaurora._least_squares.twins.solver import cholesky
from gpuaurora._least_squares.twins.tiles import Tile, load, tiles
from gpuaurora._linalg.stacks import diagonal
from gpuaurora._linalg.twins.compensated import two_sum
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


def meat_parts(rows: Rows, fitted: Fitted, estimator: Estimator) -> Array:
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
    scale = root_scale(fitted.unit, fitted.coef[:, 0], fitted.nobs, fitted.rank, estimator.adjusts_df)
    at = slice(None) if models is None else models
    result.store(np, at, root @ meat[:, :p, :p].mT * scale[:, None, None], fitted.stderr)
    result.needs_qr[at] = ~(diagonal(shifted)[:, :p] > 0).all(axis=1) & (scale > 0)
