"""The products of ``[X | y]`` with itself to about 75 bits, in one pass over the rows and two calls of BLAS.

Each column of a segment is scaled by a power of two to a norm just under 2^26.5, and cut into whole numbers H and
fractions L. By Cauchy-Schwarz no partial sum of ``H'H`` passes 2^53, so BLAS forms it exactly, in whatever order.
Only the rest, ``L'H + H'L + L'L``, is rounded, and that is smaller by 26 bits.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._backend.numpy.compensated import halves
from gpuaurora._backend.numpy.stacks import Across, Each, Stacks
from gpuaurora._backend.numpy.tiles import clear_unused
from gpuaurora._pieces import across, added
from gpuaurora._rows import Rows
from gpuaurora._rules import TINY_VALUE
from gpuaurora._types import Array

TILE = 2**17  # numbers worked on at a time
FEW_PRODUCTS = 200  # in a model whose arithmetic costs less than a call of BLAS
STRETCH = 512  # segments whose products are held at a time

# The tallies, which add up over segments. The weighted sums of the columns come last, and may be left at 0 if the
# first column is all ones.
NOBS, LOG_WEIGHTS, WEIGHT, NOT_ONES, SUMS = range(5)


class Products(NamedTuple):
    """``hi + lo`` stands for ``(A * unit_a)' W (B * unit_b)``, and `hi` is whole. Data out of range give NaN."""

    hi: Array
    lo: Array
    unit_a: Array
    unit_b: Array


def segment_rows(p: int) -> int:
    """Longer segments would leave H fewer bits. A narrow tile needs many, for the reason given in `_squares`."""
    return 256 if p <= 3 else max(1024, 8 * p)


def segment_length(n: int, p: int) -> int:
    """Equal shares of the rows."""
    return -(-n // -(-n // segment_rows(p)))


def padded(width: int) -> int:
    """BLAS is much slower on the columns beyond a multiple of 4."""
    return -(-width // 4) * 4


def unit_of(squares: Array) -> Array:
    """The power of two that brings a column with this sum of squares to a little under 2^53."""
    return np.ldexp(1.0, (53 - np.frexp(squares * 1.001)[1]) >> 1)


@lru_cache(64)
def _dither(rows: int) -> Array:
    """What is added to each row before it is rounded.

    Without it, a value that repeats would leave the same fraction each time. The sums of the rest would then grow
    steadily, and their rounding errors would all lean one way. Multiples of the golden ratio keep to no period.
    """
    return (np.arange(rows) * 0.6180339887498949 + 0.5) % 1 - 0.5


def _weigh(tile: Array, weights: Array, spare: Array) -> Array:
    """Multiply the rows of a tile by the roots of their weights, and return what rounding lost."""
    if not (proper := (weights > TINY_VALUE) | (weights == 0)).all():
        weights = np.where(proper, weights, np.inf)
    root = halves(np.sqrt(weights))[0]
    # One Newton step, with the square of its error put back, takes the root to 80 bits.
    inverse = 0.5 / np.maximum(root, TINY_VALUE)
    rest = (weights - root * root) * inverse
    rest -= rest * rest * inverse
    top = np.bitwise_and(tile.view(np.int64), -(2**27), out=spare.view(np.int64)).view(float)
    lost = tile - top
    lost *= root
    tile *= rest
    lost += tile
    top *= root
    np.add(top, lost, out=tile)
    top -= tile
    lost += top
    return lost


def _squares(stacks: Stacks, tile: Array) -> Array:
    """`vecdot` and `matmul` hold the interpreter's lock unless they give over 500 numbers, which long rows do not."""
    return (stacks if tile.shape[-1] <= 128 else Across).inner(tile, tile)


def cut(stacks: Stacks, tile: Array, weights: Array | None, whole: Array, fraction: Array) -> Array:
    """Weigh and scale a ``(..., columns, rows)`` tile in place, and fill in its two parts. Returns the units."""
    squares = _squares(stacks, tile)
    if not squares.min() > TINY_VALUE**2:
        tiny = squares <= TINY_VALUE**2
        tile[tiny] *= np.where(tile[tiny].any(axis=-1, keepdims=True), np.nan, 1)
    lost = None
    if weights is not None:
        lost = _weigh(tile, weights[..., None, :], whole)
        squares = _squares(stacks, tile)
    unit = unit_of(squares)
    tile *= unit[..., None]
    np.rint(np.add(tile, _dither(tile.shape[-1]), out=whole), out=whole)
    np.subtract(tile, whole, out=fraction)
    if lost is not None:
        lost *= unit[..., None]
        fraction += lost
    return unit


def is_weighted(weights: Array | None) -> bool:
    """Weights of 1 change no bit, so they can be skipped."""
    return weights is not None and not ((weights == 0) | (weights == 1)).all()


def _in_segments(array: Array, length: int) -> Array:
    """``(models, ..., rows)`` as ``(models, segments, ..., length)``."""
    split = array.reshape(*array.shape[:-1], -1, length)
    return split if split.ndim == 3 else split.swapaxes(1, 2)


def tiles(rows: Rows, models: int, height: int) -> Iterator[tuple[int, int, Rows]]:
    """The first model and the first row of each tile of flat rows, and those rows."""
    arrays = rows.X, rows.target, rows.weights
    for first in range(0, rows.count, models):
        for start in range(0, rows.n, height):
            X, y, weights = (
                a if a is None else a[slice(first, first + models) if len(a) > 1 else slice(1), start : start + height]
                for a in arrays
            )
            yield first, start, Rows(X, y, weights, (min(models, rows.count - first),), rows.omit)


def _tally(stacks: Stacks, X: Array, weights: Array | None, tallies: Array, whole_rows: bool) -> bool:
    """Fill in the tallies of a tile. Returns whether the weights do more than tell which rows count."""
    live, weighted = 1.0 if weights is None else weights != 0, is_weighted(weights)
    tallies[:, NOBS] = tallies[:, WEIGHT] = X.shape[-1] if weights is None else np.count_nonzero(live, axis=-1)
    if weighted and weights is not None:
        tallies[:, WEIGHT] = weights.sum(axis=-1)
        tallies[:, LOG_WEIGHTS] = np.log(weights + (weights == 0)).sum(axis=-1)
    others = X[:, 0] != live
    if others.any() or not whole_rows:
        tallies[:, NOT_ONES] = others.any(axis=-1)
        if X.shape[-1] <= 512:
            tallies[:, SUMS:] = stacks.apply(X, np.ones(X.shape[-1]) if weights is None else weights)
        else:  # as in `_squares`
            tallies[:, SUMS:] = (X * weights[:, None] if weighted and weights is not None else X).sum(axis=-1)
    return weighted


def _segment_products(rows: Rows, whole_rows: bool) -> tuple[Products, Array]:
    """The products of flat rows with themselves, and the tallies, for each of ``(models, segments)``."""
    count, p, q, length = rows.count, rows.p, rows.p + 1, segment_length(rows.n, rows.p)
    total = -(-rows.n // length)
    stacks: Stacks = Across if rows.n * q * q <= FEW_PRODUCTS else Each
    width, least = (q, 2) if stacks is Across else (q if q == 2 else padded(q), 1)
    tile_rows = min(total, max(TILE // (width * length), 1)) * length
    models = max(min(count, TILE // (width * tile_rows)), least)
    if stacks is Across:  # a lone model is loaded twice, and the results have room for its twin
        buffers = np.empty((3, length, width, models)).transpose(0, 3, 2, 1)
    else:
        buffers = np.empty((3, width, models, tile_rows)).swapaxes(1, 2)
        buffers[:, :, q:] = 0
    room = (count + least - 1, total)
    hi, lo = stacks.empty((*room, width, width)), stacks.empty((*room, width, width))
    unit, tallies = stacks.empty((*room, q)), stacks.empty((*room, SUMS + p))
    tallies[...] = 0

    for first, start, part in tiles(rows, models, tile_rows):
        held, n, height = max(part.count, least), part.n, -(-part.n // length) * length
        at, loaded = np.s_[first : first + held, start // length : (start + height) // length], buffers[0, :held, :q]
        loaded[:, :p, :n], loaded[:, p, :n] = part.X.mT, part.y
        loaded[..., n:height] = 0
        if (given := clear_unused([loaded[..., :n]], part)) is not None:
            weights = stacks.empty((held, height))
            weights[:, :n], weights[:, n:] = given, 0
            given = weights[:, :n]
        weighted = _tally(stacks, loaded[:, :p, :n], given, tallies[at][:, 0], whole_rows and n == rows.n)
        parts = [_in_segments(buffer, length) for buffer in buffers[:, :held, :, :height]]
        tile, whole, fraction = (array[:, :, :q] for array in parts)
        unit[at] = cut(stacks, tile, _in_segments(weights, length) if weighted else None, whole, fraction)
        tile += whole  # the symmetric part of (2H + L)'L is the rest
        for left, right, out in [(parts[1], parts[1], hi[at]), (parts[0], parts[2], lo[at])]:
            if width == 2 and stacks is Each:  # four inner products beat a product of matrices
                out[...] = np.vecdot(left[:, :, :, None], right[:, :, None])
            else:
                stacks.times(left, right.mT, out=out)
    return Products(hi[:count, :, :q, :q], lo[:count, :, :q, :q], unit[:count], unit[:count]), tallies[:count]


def _common_unit(squares: Array, units: Array) -> Array:
    """The unit of whole columns, from their ``(models, parts, columns)`` sums of squares in each part's units."""
    return unit_of((squares / units / units).sum(axis=1))


def combined(parts: Products, unit_a: Array | None = None, unit_b: Array | None = None) -> Products:
    """The sum over the second axis. Products of two different matrices need to be told the units."""
    if parts.hi.shape[1] == 1:
        return Products(*(array[:, 0] for array in parts))
    if unit_a is None or unit_b is None:
        unit_a = unit_b = _common_unit(parts.hi.diagonal(0, 2, 3), parts.unit_a)
    ratios = (unit_a[:, None] / parts.unit_a)[..., None] * (unit_b[:, None] / parts.unit_b)[..., None, :]
    hi = parts.hi * ratios
    whole = np.rint(hi)
    hi -= whole
    ratios *= parts.lo
    hi += ratios
    return Products(whole.sum(axis=1), hi.sum(axis=1), unit_a, unit_b)


def _records(_: Any, rows: Rows) -> Array:
    """``(models, parts, size)`` records that add up to the products, in the data's own units, and the tallies."""
    size, step = (rows.p + 1) ** 2, STRETCH * segment_rows(rows.p)
    records = np.zeros((rows.count, max(-(-rows.n // step), 1), 2, size + SUMS + rows.p))
    for number, start in enumerate(range(0, rows.n, step)):
        parts, tallies = _segment_products(rows.between(start, start + step).flat(np), False)
        hi, lo, unit, _ = combined(parts)
        for half, values in enumerate((hi, (lo + lo.mT) / 2)):
            records[:, number, half, :size] = (values / unit[:, None] / unit[..., None]).reshape(-1, size)
        records[:, number, 0, size:] = tallies.sum(axis=1)
    return records.reshape(rows.count, -1, records.shape[-1])


def own_products(backend: Any, rows: Rows) -> tuple[Products, Array]:
    """Each model's products of ``[X | y]`` with itself, and its tallies. Only the symmetric part of `lo` counts."""
    q = rows.p + 1
    if rows.pieces is None and rows.n <= STRETCH * segment_rows(rows.p):
        parts, tallies = _segment_products(rows.flat(np), True)
        return combined(parts), tallies[:, 0] if tallies.shape[1] == 1 else tallies.sum(axis=1)
    records = across(backend, rows, _records, added)
    hi, ones = records[..., : q * q].reshape(rows.count, -1, q, q), np.ones((1, 1, q))
    return combined(Products(hi, 0.0, ones, ones)), records[..., q * q :].sum(axis=1)
