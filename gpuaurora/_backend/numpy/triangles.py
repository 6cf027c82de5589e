"""Rows to triangles and Gram matrices."""

import numpy as np

from gpuaurora._backend.numpy.tiles import load, segments
from gpuaurora._records import layouts, unpack, upper_places
from gpuaurora._rows import Rows
from gpuaurora._rules import TINY_VALUE
from gpuaurora._types import Array

FAN = 8  # triangles merged at a time


def _is_tiny(values: Array) -> Array:
    return ((values != 0) & (abs(values) < TINY_VALUE)).any(axis=-1)


def tallied_tile(rows: Rows, records: Array) -> tuple[Array, Array | None]:
    """``[X | y | 1]'`` and the weights of a segment, whose tallies are added to `records`."""
    layout = layouts(rows.p).triangle
    tile, weights = load(rows, ones=True)
    # Only a model with an odd column needs a look at every value.
    squares = np.vecdot(tile, tile)
    odd = ~((squares > 1e-60) & (squares < np.inf)).all(axis=1)
    if weights is None:
        records[:, layout.nobs] += rows.n
    else:
        live = weights != 0
        records[:, layout.nobs] += live.sum(axis=1)
        records[:, layout.log_weights] += np.log(np.where(live, weights, 1)).sum(axis=1)
        records[:, layout.invalid] += ~((weights >= 0) & (weights < np.inf)).all(axis=1)
        records[:, layout.tiny] += _is_tiny(weights)
    if odd.any():
        values = tile[odd].reshape(np.count_nonzero(odd), -1)
        records[odd, layout.invalid] += ~np.isfinite(values).all(axis=1)
        records[odd, layout.tiny] += _is_tiny(values)
    return tile, weights


def _weighed_tile(rows: Rows, records: Array) -> Array:
    tile, weights = tallied_tile(rows, records)
    if weights is not None:
        tile *= np.sqrt(weights)[:, None]
    return tile


def _triangulate(tile: Array) -> Array:
    """The triangles of ``(models, width, n)`` tiles. Entries below the diagonal are not zeroed."""
    count, width, n = tile.shape
    if n < width:
        tile = np.concatenate([tile, np.zeros((count, width, width - n))], axis=2)
    return np.linalg.qr(tile.mT, mode="raw")[0][:, :, :width].mT


def _merge(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else _triangulate(np.concatenate([np.triu(R).mT for R in parts], axis=2))


def _pack(records: Array, squares: Array) -> Array:
    width = squares.shape[-1]
    records[:, layouts(width - 2).triangle.entries] = squares[:, *np.divmod(upper_places(width), width)]
    return records


def _pack_triangles(records: Array, R: Array) -> Array:
    R[:, -1, -1] = np.hypot(R[:, -1, -1], R[:, -2, -1])
    R[:, -2, -1] = 0
    return _pack(records, R)


def fold(rows: Rows) -> Array:
    records = np.zeros((rows.count, layouts(rows.p).triangle.size))
    levels: list[list[Array]] = [[]]  # a tree: each level's triangles stand for FAN of the level before
    for segment in segments(rows, at_least=FAN * rows.p):
        levels[0].append(_triangulate(_weighed_tile(segment, records)))
        for depth, level in enumerate(levels):
            if len(level) == FAN:
                if depth + 1 == len(levels):
                    levels.append([])
                levels[depth + 1].append(_merge(level))
                level.clear()
    return _pack_triangles(records, _merge([part for level in levels for part in level]))


def merge(triangles: Array, p: int) -> Array:
    if triangles.shape[1] == 1:
        return triangles[:, 0]
    parts = list(unpack(np, triangles[..., layouts(p).triangle.entries], p + 2).swapaxes(0, 1))
    while len(parts) > 1:
        parts = [_merge(parts[first : first + FAN]) for first in range(0, len(parts), FAN)]
    return _pack_triangles(triangles.sum(axis=1), parts[0])


def gram(rows: Rows) -> Array:
    records = np.zeros((rows.count, layouts(rows.p).triangle.size))
    total = np.zeros((rows.count, rows.p + 2, rows.p + 2))
    for segment in segments(rows):
        tile = _weighed_tile(segment, records)
        total += tile @ tile.mT
    total[:, -2, -1] = 0
    return _pack(records, total)
