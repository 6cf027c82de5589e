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
from gpuaurora._backend.numpy.tiles import clear_unused, load, segments
from gpuaurora._pieces import across, added
from gpuaurora._rows import Rows
from gpuaurora._rules import TINY_VALUE
from gpuaurora._types import Array

TILE = 2**16  # numbers worked on at a time
STRETCH = 128  # segments whose products are held at a time
BLOCK = 8  # responses in a product with a shared design. With fewer there are zeros, so that BLAS sees one shape

# The tallies, which add up over segments. The weighted sums of the columns come last.
NOBS, LOG_WEIGHTS, WEIGHT, NOT_ONES, SUMS = range(5)


class Products(NamedTuple):
    """``hi + lo`` stands for ``(A * unit_a)' W (B * unit_b)``, and `hi` is whole. Data out of range give NaN."""

    hi: Array
    lo: Array
    unit_a: Array
    unit_b: Array


def segment_rows(p: int) -> int:
    """Longer segments would leave H fewer bits."""
    return max(1024, 8 * p)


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


def _cut(stacks: Stacks, tile: Array, weights: Array | None, whole: Array, fraction: Array) -> Array:
    """Weigh and scale a ``(..., columns, rows)`` tile in place, and fill in its two parts. Returns the units."""
    squares = stacks.inner(tile, tile)
    if not squares.min() > TINY_VALUE**2:
        tiny = squares <= TINY_VALUE**2
        tile[tiny] *= np.where(tile[tiny].any(axis=-1, keepdims=True), np.nan, 1)
    lost = None
    if weights is not None:
        lost = _weigh(tile, weights[..., None, :], whole)
        squares = stacks.inner(tile, tile)
    unit = unit_of(squares)
    tile *= unit[..., None]
    np.rint(np.add(tile, _dither(tile.shape[-1]), out=whole), out=whole)
    np.subtract(tile, whole, out=fraction)
    if lost is not None:
        lost *= unit[..., None]
        fraction += lost
    return unit


def _proper(weights: Array | None) -> Array | None:
    """None if the weights only tell which rows count. Otherwise NaN in place of any that is negative or tiny."""
    if weights is None or ((weights == 0) | (weights == 1)).all():
        return None
    return np.where((weights > TINY_VALUE) | (weights == 0), weights, np.nan)


def _in_segments(array: Array, length: int) -> Array:
    """``(models, ..., rows)`` as ``(models, segments, ..., length)``."""
    cut = array.reshape(*array.shape[:-1], -1, length)
    return cut if cut.ndim == 3 else cut.swapaxes(1, 2)


def _tiles(rows: Rows, length: int, models: int, per_tile: int) -> Iterator[tuple[int, slice, Rows]]:
    """The first model of each tile, its segments, and its rows."""
    for first in range(0, rows.count, models):
        some = rows if rows.count <= models else rows.within((slice(first, min(first + models, rows.count)),))
        for start in range(0, rows.n, per_tile * length):
            part = some if rows.n <= per_tile * length else some.between(start, start + per_tile * length)
            yield first, slice(start // length, start // length + per_tile), part


def _tally(stacks: Stacks, X: Array, weights: Array | None, tallies: Array) -> Array | None:
    """Fill in the tallies of a tile. Returns the weights as `_proper` gives them."""
    live, proper = np.ones(X.shape[-1]) if weights is None else weights != 0, _proper(weights)
    tallies[..., NOT_ONES] = (X[:, :, 0] != live).any(axis=-1)
    tallies[..., NOBS] = tallies[..., WEIGHT] = X.shape[-1] if weights is None else live.sum(axis=-1)
    tallies[..., LOG_WEIGHTS] = 0 if proper is None else np.log(proper + ~live).sum(axis=-1)
    if proper is not None:
        tallies[..., WEIGHT] = proper.sum(axis=-1)
    tallies[..., SUMS:] = stacks.apply(X, live if weights is None else weights)
    return proper


def _segment_products(rows: Rows) -> tuple[Products, Array]:
    """The products of flat rows with themselves, and the tallies, for each of ``(models, segments)``."""
    count, p, q = rows.count, rows.p, rows.p + 1
    length = -(-rows.n // -(-rows.n // segment_rows(p)))
    total = -(-rows.n // length)
    stacks: Stacks = Across if rows.n * q * q <= 400 else Each
    # BLAS is much slower on the columns beyond a multiple of 4.
    width = q if stacks is Across or q == 2 else -(-q // 4) * 4
    per_tile = min(total, max(TILE // (width * length), 1))
    least = 2 if stacks is Across else 1
    models = max(min(count, TILE // (width * length * per_tile)), least)
    if stacks is Across:
        buffers = np.empty((3, length, width, models)).transpose(0, 3, 2, 1)
    else:
        buffers = np.empty((3, width, models, per_tile * length)).swapaxes(1, 2)
        buffers[:, :, q:] = 0
    room = (count + least - 1, total)
    hi, lo = stacks.empty((*room, width, width)), stacks.empty((*room, width, width))
    unit, tallies = stacks.empty((*room, q)), stacks.empty((*room, SUMS + p))

    for first, run, part in _tiles(rows, length, models, per_tile):
        held, n, height = max(part.count, least), part.n, -(-part.n // length) * length
        at, loaded = (slice(first, first + held), run), buffers[0, :held, :q, :height]
        loaded[:, :p, :n], loaded[:, p, :n], loaded[..., n:] = part.X.mT, part.target, 0
        given, weights = clear_unused([loaded[..., :n]], part), None
        if given is not None or n < height:
            weights = stacks.empty((held, height))
            weights[:, :n], weights[:, n:] = 1 if given is None else given, 0
            weights = _in_segments(weights, length)
        tile, whole, fraction = (_in_segments(buffer[:held, :, :height], length) for buffer in buffers)
        weights = _tally(stacks, tile[:, :, :p], weights, tallies[at])
        unit[at] = _cut(stacks, tile[:, :, :q], weights, whole[:, :, :q], fraction[:, :, :q])
        # The symmetric part of (2H + L)'L is the rest.
        np.add(tile[:, :, :q], whole[:, :, :q], out=tile[:, :, :q])
        for left, right, out in [(whole, whole, hi[at]), (tile, fraction, lo[at])]:
            if width == 2 and stacks is Each:
                out[...] = np.vecdot(left[:, :, :, None], right[:, :, None])
            else:
                stacks.times(left, right.mT, out=out)
    lo = lo[:count, :, :q, :q]
    lo = lo + lo.mT
    lo *= 0.5
    return Products(hi[:count, :, :q, :q], lo, unit[:count], unit[:count]), tallies[:count]


def _common_unit(squares: Array, units: Array) -> Array:
    """The unit of whole columns, from their ``(models, parts, columns)`` sums of squares in each part's units."""
    return unit_of((squares / units / units).sum(axis=1))


def _combined(parts: Products, unit_a: Array | None = None, unit_b: Array | None = None) -> Products:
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
        parts, tallies = _segment_products(rows.between(start, start + step).flat(np))
        hi, lo, unit, _ = _combined(parts)
        for half, values in enumerate((hi, lo)):
            records[:, number, half, :size] = (values / unit[:, None] / unit[..., None]).reshape(-1, size)
        records[:, number, 0, size:] = tallies.sum(axis=1)
    return records.reshape(rows.count, -1, records.shape[-1])


def own_products(backend: Any, rows: Rows) -> tuple[Products, Array]:
    """Each model's products of ``[X | y]`` with itself, and its tallies."""
    q = rows.p + 1
    if rows.pieces is None and rows.n <= STRETCH * segment_rows(rows.p):
        parts, tallies = _segment_products(rows.flat(np))
        return _combined(parts), tallies.sum(axis=1)
    records = across(backend, rows, _records, added)
    hi, ones = records[..., : q * q].reshape(rows.count, -1, q, q), np.ones((1, 1, q))
    return _combined(Products(hi, 0.0, ones, ones)), records[..., q * q :].sum(axis=1)


def shared_products(rows: Rows) -> tuple[Products, Products, Products]:
    """For flat rows with one design: ``[X | 1]`` with itself, each y with ``[X | 1]``, and each y with itself."""
    count, n, p = rows.count, rows.n, rows.p
    length = -(-n // -(-n // segment_rows(p)))
    total, width = -(-n // length), -(-(p + 1) // 4) * 4
    room, models = -(-count // BLOCK) * BLOCK, max(TILE // (BLOCK * length), 1) * BLOCK
    design, responses = np.zeros((3, width, length)), np.empty((3, min(models, room), length))
    xx, xy, yy = np.empty((2, 1, total, width, width)), np.empty((2, total, room, width)), np.empty((2, room, total))
    unit_x, unit_y = np.empty((1, total, p + 1)), np.empty((room, total))
    target = np.broadcast_to(rows.target, (count, n))

    for segment in range(total):
        span = slice(segment * length, (segment + 1) * length)
        part = rows if total == 1 else rows.between(span.start, span.stop)
        X, X_whole, X_fraction = design[..., : part.n]
        X[:p], X[p] = part.X[0].T, 1
        # A gap in a response stays NaN, which sends that model on to a factor of its own.
        given = clear_unused([X[None]], part)
        weights = None if given is None else _proper(given[0])
        unit_x[0, segment] = _cut(Each, X[: p + 1], weights, X_whole[: p + 1], X_fraction[: p + 1])
        xx[:, 0, segment] = X_whole @ X_whole.T, (X + X_whole) @ X_fraction.T
        for first in range(0, count, models):
            at, some = slice(first, first + models), target[first : first + models, span]
            y, whole, fraction = responses[:, : -(-len(some) // BLOCK) * BLOCK, : part.n]
            y[: len(some)], y[len(some) :] = some, 0
            if given is not None:
                y[:, given[0] == 0] = 0
            unit_y[at, segment] = _cut(Each, y, weights, whole, fraction)
            hi, lo = (half[segment, at].reshape(-1, BLOCK, width) for half in xy)
            np.matmul(whole.reshape(-1, BLOCK, part.n), X_whole.T, out=hi)
            np.matmul(whole.reshape(-1, BLOCK, part.n), X_fraction.T, out=lo)
            lo += fraction.reshape(-1, BLOCK, part.n) @ X.T
            yy[:, at, segment] = np.vecdot(whole, whole), np.vecdot(y, fraction) + np.vecdot(whole, fraction)

    xx, xy, yy = xx[..., : p + 1, : p + 1], xy[:, :, :count, None, : p + 1].swapaxes(1, 2), yy[:, :count, :, None, None]
    unit_y = unit_y[:count, :, None]
    of_design = _combined(Products(xx[0], (xx[1] + xx[1].mT) / 2, unit_x, unit_x))
    of_response = _combined(Products(yy[0], yy[1], unit_y, unit_y))
    both = _combined(Products(xy[0], xy[1], unit_y, unit_x), of_response.unit_a, of_design.unit_a)
    return of_design, both, of_response


def leftovers(_: Any, rows: Rows, vectors: Array, targets: Array, center: Array) -> Array:
    """Records of the weighted sums of ``y - center``, of its square, and of the squares of ``X v - target``.

    Each model has ``(k, p)`` vectors v, and k targets.
    """
    sums = np.zeros((rows.count, 1, 2 + vectors.shape[1]))
    for segment in segments(rows):
        tile, weights = load(segment, ones=False)
        for k in range(-1, vectors.shape[1]):
            left = tile[:, -1] - center[:, None] if k < 0 else (vectors[:, k, None] @ tile[:, :-1])[:, 0]
            left -= 0 if k < 0 else targets[:, k, None]
            weighed = left if weights is None else weights * left
            sums[:, 0, 2 + k] += np.vecdot(weighed, left)
            if k < 0:
                sums[:, 0, 0] += weighed.sum(axis=1)
    return sums
