"""The R factor of ``[X | y | 1]`` by TSQR, and its Gram matrix."""

from typing import Any

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares.records import schemas, unpack_triangle, upper_places
from gpuaurora._least_squares.rules import TINY_VALUE
from gpuaurora._least_squares.twins.tiles import Tile, tiles
from gpuaurora._types import Array

FAN = 8  # R factors merged at a time


def pack(squares: Array, xp: Any = np) -> Array:
    """The upper triangles of ``(models, width, width)`` matrices, by rows."""
    width = squares.shape[-1]
    return squares.reshape(len(squares), width * width).take(xp.asarray(upper_places(width)), axis=1)


def tally(tile: Tile, records: Array, xp: Any = np) -> None:
    """Add a tile to the scalars of triangle records: `nobs`, `log_weights`, `invalid` and `tiny`."""
    schema, weights = schemas(tile.columns.shape[1] - 2).triangle, tile.weights
    sizes = abs(xp.concatenate([tile.columns, weights[:, None]], axis=1))
    records[:, schema.nobs] += (weights != 0).sum(axis=1)
    records[:, schema.log_weights] += xp.log(xp.where(weights != 0, weights, 1)).sum(axis=1)
    records[:, schema.invalid] += ~xp.isfinite(sizes).all(axis=(1, 2)) | (weights < 0).any(axis=1)
    records[:, schema.tiny] += ((sizes > 0) & (sizes < TINY_VALUE)).any(axis=(1, 2))


def store_r(R: Array, records: Array, xp: Any = np) -> Array:
    """Pack R into `records`. Of the residuals of y and of the ones on X, only the norms are kept."""
    R[:, -1, -1], R[:, -2, -1] = xp.hypot(R[:, -1, -1], R[:, -2, -1]), 0
    records[:, schemas(R.shape[-1] - 2).triangle.entries] = pack(R, xp)
    return records


def tsqr_parts(rows: Rows) -> Array:
    records, R = np.zeros((rows.count, schemas(rows.p).triangle.size)), np.zeros((rows.count, rows.p + 2, rows.p + 2))
    for at, tile in tiles(rows):
        tally(tile, records[at])
        weighed = tile.columns * np.sqrt(tile.weights)[:, None]
        R[at] = np.linalg.qr(np.concatenate([R[at].mT, weighed], axis=2).mT, mode="r")
    return store_r(R, records)[:, None]


def merge(triangles: Array, p: int) -> Array:
    count, parts, _ = triangles.shape
    if parts == 1:
        return triangles[:, 0]
    if parts > FAN:
        return merge(np.stack([merge(triangles[:, k : k + FAN], p) for k in range(0, parts, FAN)], axis=1), p)
    stacked = unpack_triangle(np, triangles[..., schemas(p).triangle.entries], p + 2).reshape(
        count, parts * (p + 2), p + 2
    )
    return store_r(np.linalg.qr(stacked, mode="r"), triangles.sum(axis=1))


def gram_parts(rows: Rows) -> Array:
    schema = schemas(rows.p).triangle
    records = np.zeros((rows.count, schema.size))
    for at, tile in tiles(rows):
        tally(tile, records[at])
        products = (tile.columns * tile.weights[:, None]) @ tile.columns.mT
        products[:, -2, -1] = 0
        records[at, schema.entries] += pack(products)
    return records[:, None]
