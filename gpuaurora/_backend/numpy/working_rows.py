"""The sums over the working rows of IRLS."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._backend.numpy.compensated import power_above, split, split_product, two_sum
from gpuaurora._backend.numpy.printed import flag_bits, masked, pick, printed, selector
from gpuaurora._backend.numpy.tiles import segments
from gpuaurora._irls.rows import ROWS
from gpuaurora._irls.state import MOST_TOTALS, Limits, Observation, Phase, Progress, Scheme, records
from gpuaurora._records import packed_places
from gpuaurora._rows import Rows
from gpuaurora._types import Array

_BITS, _LEVELS = 20, 2  # of the careful route's split products
_TILE_ROWS, _TILE_ENTRIES = 2**15, 2**18  # in one step, whose temporaries then stay in cache
_PAIRED = 4  # columns; up to here, a product with the vector of weights beats one of two small matrices
_SYMMETRIC = 16  # columns; from here, half a matrix product repays a square root
_ONES, _ZERO = np.ones(1024), np.float64(0)


class Tile(NamedTuple):
    """A segment of rows in float64. The models' axis, the last but one, has length 1 in an array that they share."""

    X: Array  # (p, models, n), so that weighing a column is one long loop
    pairs: Array | None  # the products of narrow columns, as a packed triangle along the first axis
    y: Array
    prior: Array | None
    offset: Array | None
    live: Array | None  # the `flag_bits` of the rows that count, unless all do
    finite: bool  # whether all of X is

    def of(self, models: Array) -> "Tile":
        """The rows of a slice or an array of the models."""
        cut = [a if a is None or a.shape[-2] == 1 else _of_models(a, models) for a in self[:-1]]
        return Tile._make((*cut, self.finite))


class Sums(NamedTuple):
    gram: Array  # (models, p + 2, p): the information, then the score and X'W1
    low: Array  # (models, p): of the score
    totals: Array  # (MOST_TOTALS, models)


def total(terms: Array) -> Array:
    """Over the first axis, from first to last, which `sum` does not keep to when that is the only axis."""
    return terms.sum(axis=0) if terms.size > len(terms) else terms.cumsum(axis=0)[-1]


def _of_models(array: Array, models: Array) -> Array:
    return array[..., models, :] if isinstance(models, slice) else array.take(models, -2)


def _tile_rows(p: int) -> int:
    return min(_TILE_ROWS, _TILE_ENTRIES // p)


def _load(rows: Rows, scheme: Scheme) -> Tile:
    X = np.array(rows.X.transpose(2, 0, 1), float, order="C")
    y, prior, offset = (a if a is None else np.ascontiguousarray(a, float) for a in (rows.y, rows.weights, rows.offset))
    finite, live = bool(np.isfinite(X).all()), None
    unused = [] if prior is None else [prior == 0]
    if rows.omit:
        unused += [np.isnan(a) for a in (y, prior, offset) if a is not None]
        unused += [] if finite else [np.isnan(X).any(axis=0)]
    if scheme.intercept_only:
        X, finite = np.ones((1, 1, rows.n)), True
    if unused := [flags for flags in unused if flags.any()]:
        live = flag_bits(~np.logical_or.reduce(np.broadcast_arrays(*unused)))
        # Ordinary values keep the formulas off their slow paths. A finite X does no harm once it is weighed by zero.
        y, offset = (
            masked(y, live) + masked(np.float64(1), ~live),
            offset if offset is None else masked(offset, live),
        )
        if scheme.careful or not finite:
            X = masked(X, live)
            finite = finite or bool(np.isfinite(X).all())
    pairs = None
    if len(X) <= _PAIRED and not scheme.careful:
        pairs = np.empty((len(X) * (len(X) + 1) // 2, *X.shape[1:]))
        for j, first in enumerate(np.diagonal(packed_places(len(X)))):
            np.multiply(X[j], X[j:], out=pairs[first : first + len(X) - j])
    return Tile(X, pairs, y, prior, offset, live, finite)


def tiles(rows: Rows, scheme: Scheme) -> Iterator[Tile]:
    return (_load(segment, scheme) for segment in segments(rows, at_least=_tile_rows(rows.p)))


def _row_sums(values: Array, n: int) -> Array:
    if values.shape[-1:] != (n,):
        values = values * np.ones(n)
    return np.vecdot(values, _ONES[:n]) if n <= len(_ONES) else values.sum(axis=-1)


def _weighed_sums(columns: Array, weight: Array) -> Array:
    """``(models, k)`` sums over the rows of ``(k, models, n)`` columns. What the models share is summed once."""
    n = columns.shape[2]
    weight = weight if weight.shape[-1:] == (n,) else weight * np.ones((1, n))
    return (weight[:, None] @ columns.transpose(1, 2, 0))[:, 0]


def _information(X: Array, weight: Array, nonnegative: bool) -> Array:
    plain = weight.shape == () and weight == 1
    if len(X) >= _SYMMETRIC and nonnegative:
        rooted = (X if plain else X * np.sqrt(weight)).transpose(1, 0, 2)
        return rooted @ rooted.mT
    return (X * weight).transpose(1, 0, 2) @ X.transpose(1, 2, 0)


@cache
def _formulas(scheme: Scheme, phase: Phase, weighted: bool) -> Callable[..., Any]:
    known = {} if weighted else {"row.prior": 1.0}
    known |= {} if scheme.has_offset else {"row.offset": 0.0}
    return printed(ROWS[phase], scheme, known=tuple(known.items()))


def _add_tile(
    tile: Tile, iterate: Array, basis: Array, sums: Sums, scheme: Scheme, limits: Limits, phase: Phase
) -> None:
    (p, _, n), (gram, low, totals) = tile.X.shape, sums
    layout = records(p).iterate
    X, in_basis = tile.X.transpose(1, 0, 2), tile.X
    linear = change = reach = extent = _ZERO
    point = iterate[layout.point].T.copy()
    if scheme.careful:
        in_basis = np.empty((p, len(gram), n))
        np.matmul(basis.mT, X, out=in_basis.transpose(1, 0, 2))
    if scheme.careful and phase != Phase.START:
        reach = total(in_basis * in_basis)
    # Every model's sandwich is summed in the basis, but only those that took the careful route need an exact eta.
    exact = selector(iterate[layout.careful, :, None] > 0) if phase == Phase.SANDWICH else scheme.careful
    if exact is not False:
        sizes = abs(X)
        unit = power_above(sizes.max(axis=2, initial=0))
        pieces, left = split(X / unit[:, :, None], 1.0, _BITS, _LEVELS)
        pieces.append(left[-1])
    if phase == Phase.START:
        linear = _ZERO if tile.finite else (0 * tile.X).sum(axis=0)
    elif exact is not True:
        linear = (point[:, None] @ X)[:, 0]
    if phase != Phase.START and exact is not False:
        scaled = point * unit, iterate[layout.point_low].T.copy() * unit
        bound = power_above(abs(scaled[0]).max(axis=1))[:, None]
        linear = pick(exact, np.add(*split_product(pieces, scaled, bound, _BITS)), linear)
    if phase == Phase.STEP and scheme.careful:
        change = (iterate[layout.step].T.copy()[:, None] @ X)[:, 0]
        extent = (np.sqrt(np.vecdot(basis, basis))[:, None] @ sizes)[:, 0]

    row = Observation(tile.y, tile.prior, tile.offset, linear, change, reach, extent)
    model = Progress._make(iterate[records(p).progress, :, None])
    values = _formulas(scheme, phase, tile.prior is not None)(row, model, limits)
    for k, share in enumerate(values[2:], 2):
        if share.shape or share:
            totals[k] += _row_sums(share if tile.live is None else masked(share, tile.live), n)
    weight, score = values[:2] if tile.live is None else (masked(value, tile.live) for value in values[:2])
    if tile.pairs is None:
        gram[:, :p] += _information(in_basis, weight, scheme.canonical or phase != Phase.STEP)
    else:
        gram[:, :p] += _weighed_sums(tile.pairs, weight)[:, packed_places(p)]
    if phase == Phase.START:
        gram[:, p + 1] += _weighed_sums(in_basis, weight)
    if not scheme.careful:
        gram[:, p] += _weighed_sums(tile.X, score)
    elif phase != Phase.SANDWICH:
        score = np.broadcast_to(score, (len(gram), n))
        bound = power_above(abs(score).max(axis=1, initial=0))[:, None]
        hi, lo = split_product([piece.mT for piece in pieces], (score, 0.0), bound, _BITS)
        gram[:, p], lost = two_sum(gram[:, p], hi * unit)
        low += lost + lo * unit


def sum_rows(
    loaded: Iterable[Tile], iterate: Array, basis: Array | None, p: int, scheme: Scheme, limits: Limits, phase: Phase
) -> Sums:
    """`iterate` has the models along its last axis. `basis`, ``(models, p, p)``, is the careful route's."""
    count, limits = iterate.shape[1], Limits._make(np.array(limits, float))
    sums = Sums(np.zeros((count, p + 2, p)), np.zeros((count, p)), np.zeros((MOST_TOTALS, count)))
    for tile in loaded:
        run = max(_tile_rows(p) // max(tile.X.shape[2], 1), 1)
        if count <= run:
            _add_tile(tile, iterate, basis, sums, scheme, limits, phase)
            continue
        for first in range(0, count, run):
            part = slice(first, first + run)
            own = Sums(sums.gram[part], sums.low[part], sums.totals[:, part])
            _add_tile(
                tile.of(part), iterate[:, part], basis if basis is None else basis[part], own, scheme, limits, phase
            )
    return sums
