"""The cross records of overlapping windows, at a cost that does not grow with their length.

Each series is cut into blocks. The windows that end in one block share a core of whole blocks, which comes from a
tree. One running sum goes forward from the core's end, and another backward from its start, and a window adds one of
each. Nothing is ever subtracted, so a row outside a window leaves no trace in it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuaurora._backend.numpy.compensated import Pair, halves, two_product
from gpuaurora._backend.numpy.printed import flag_bits, masked
from gpuaurora._records import layouts
from gpuaurora._rows import Rows, batch_of, cut, take, windows
from gpuaurora._rules import TINY_VALUE
from gpuaurora._types import Array

_TILE = 2**17  # products in one step


def _block_rows(window: int) -> int:
    """Near 16, and with the least remainder, since those rows lengthen the backward sums."""
    return window if window <= 24 else min(range(12, 25), key=lambda rows: (window % rows + 4) / rows)


def row_products(columns: Array, weights: Array | None, live: Array | None, omit: bool) -> Pair:
    """Each row's own triangle record in two doubles, along the second axis, as `columns` has ``[X | y]`` there.

    `weights` and `live`, which flags the rows that are there at all, lack that axis. Overwrites `columns`.
    """
    steps, q, lanes = columns.shape
    layout, finite = layouts(q - 1).triangle, bool(np.isfinite(columns).all())
    counts = np.ones((steps, lanes), bool) if live is None else live
    if weights is not None:
        counts = counts & (weights != 0) & ~(omit & np.isnan(weights))
    if omit and not finite:
        counts = counts & ~np.isnan(columns).any(axis=1)
    if not counts.all():
        bits = flag_bits(counts)
        columns.view(np.int64)[...] &= bits[:, None]
        weights = weights if weights is None else masked(weights, bits)

    hi, lo = np.empty((2, steps, layout.size, lanes))
    hi[:, layout.nobs], lo[:, layout.nobs :] = counts, 0
    hi[:, layout.invalid] = 0 if finite else ~np.isfinite(columns).all(axis=1)
    hi[:, layout.tiny] = ((abs(columns) < TINY_VALUE) & (columns != 0)).any(axis=1)
    hi[:, layout.log_weights] = 0 if weights is None else np.log(weights + ~counts)
    top, bottom = weighed_top, weighed_bottom = halves(columns)
    weighed, lost = columns, None
    if weights is not None:
        hi[:, layout.invalid] += ~((weights >= 0) & (weights < np.inf))
        hi[:, layout.tiny] += (weights < TINY_VALUE) & counts
        weighed, lost = two_product(weights[:, None], columns)
        weighed_top, weighed_bottom = halves(weighed)

    first = 0
    for j in range(q):
        ones = first + q - j
        product, error = hi[:, first:ones], lo[:, first:ones]
        np.multiply(weighed[:, j, None], columns[:, j:], out=product)
        np.multiply(weighed_top[:, j, None], top[:, j:], out=error)
        error -= product
        error += weighed_top[:, j, None] * bottom[:, j:]
        error += weighed_bottom[:, j, None] * top[:, j:]
        error += weighed_bottom[:, j, None] * bottom[:, j:]
        if lost is not None:
            error += lost[:, j, None] * columns[:, j:]
        hi[:, ones], lo[:, ones], first = weighed[:, j], 0 if lost is None else lost[:, j], ones + 1
    hi[:, first], lo[:, first] = counts if weights is None else weights, 0
    return hi, lo


def _add_to(total: Pair, terms: Pair) -> None:
    """In place."""
    (hi, lo), (other, other_lo) = total, terms
    rounded = hi + other
    kept = rounded - hi
    lo += other_lo
    lo += other - kept
    np.subtract(rounded, kept, out=kept)
    hi -= kept
    lo += hi
    hi[...] = rounded


def _running(rows: Rows, places: Array, live: Array, carried: Pair | None = None) -> Pair:
    """The running sums ``(steps, size, series * blocks)`` of the rows at ``(steps, blocks)`` places."""
    series, (steps, blocks), p = rows.batch[:-1], places.shape, rows.p
    places = np.where(live, places, 0)
    places = places if rows.order is None else rows.order.take(places)

    def read(array: Array, inner: int) -> Array:
        """As ``(steps, columns, *series, blocks)``."""
        table = array.reshape((1,) * (len(series) + 1 + inner - array.ndim) + array.shape)
        table = table[..., 0, :, :] if inner == 2 else table[..., 0, :, None]
        return np.moveaxis(take(table, places, -2), (-3, -1), (0, 1))

    def lanes(values: Array) -> Array:
        return np.ascontiguousarray(np.broadcast_to(values, (steps, 1, *series, blocks))).reshape(steps, -1)

    columns = np.empty((steps, p + 1, *series, blocks))
    columns[:, :p], columns[:, p:] = read(rows.X, 2), read(rows.y, 1)
    weights = None if rows.weights is None else lanes(read(rows.weights, 1).astype(float))
    live = lanes(live.reshape(steps, 1, *[1] * len(series), blocks))
    hi, lo = row_products(columns.reshape(steps, p + 1, -1), weights, live, rows.omit)
    for step in range(steps):
        if carried is not None:
            _add_to((hi[step], lo[step]), carried)
        carried = hi[step], lo[step]
    return hi, lo


class _Blocks(NamedTuple):
    first: Array  # place
    stop: Array
    origin: Array  # the first place of its series


class Windows:
    """What the windows of a call share. Adds to ``rows.extras`` what each run of them needs."""

    def __init__(self, rows: Rows) -> None:
        begin, end = (rows.extras[name][:, 0] for name in ("begin", "end"))
        self.window, n = rows.n, len(end)
        self.length = _block_rows(rows.n)
        places, starts = np.arange(n), np.empty(n, bool)
        starts[end - 1] = end - begin <= 1
        origins = np.maximum.accumulate(places * starts)
        opens = (places - origins) % self.length == 0
        first = np.flatnonzero(opens)
        self.blocks = _Blocks(first, np.append(first[1:], n), origins[first])
        rows.extras["block"] = (np.cumsum(opens) - 1)[end - 1, None]
        # A core is at most this many blocks, and each level of the tree has half the nodes of the last.
        self.core = min(rows.n // self.length - 1, int((first - self.blocks.origin).max()) // self.length)
        self.levels = np.cumsum([0, *(len(first) >> level for level in range(self.core.bit_length()))])
        rows.extras["tree"] = self._tree(rows)

    def _forward(self, rows: Rows, blocks: Array, carried: Pair | None = None) -> Pair:
        places = self.blocks.first[blocks] + np.arange(self.length)[:, None]
        return _running(rows, places, places < self.blocks.stop[blocks], carried)

    def _tree(self, rows: Rows) -> Array:
        """Each series' nodes ``(2, size)``, level by level and then one of zeros, flattened along the last axis."""
        series, size = batch_of((rows.X, 2), (rows.y, 1), (rows.weights, 1))[:-1], layouts(rows.p).triangle.size
        nodes = np.zeros((*series, self.levels[-1] + 1, 2, size))
        table, count = replace(rows, extras={}), len(self.blocks.first) * bool(self.core)
        for _, window in windows((*series, count), _TILE // (size * self.length)) if count else ():
            leaves = cut(nodes[..., :count, :, :], 2, window)
            sums = self._forward(table.within(window), np.arange(count)[window[-1]])
            for half, values in enumerate(sums):
                leaves[..., half, :] = values[-1].T.reshape(*leaves.shape[:-2], size)
        for below, start, stop in zip(self.levels, self.levels[1:], self.levels[2:], strict=False):
            left, right = (nodes[..., below + side : below + 2 * (stop - start) : 2, :, :] for side in (0, 1))
            level = nodes[..., start:stop, :, :]
            level[...] = left
            _add_to((level[..., 0, :], level[..., 1, :]), (right[..., 0, :], right[..., 1, :]))
        return nodes.reshape(*series, 1, -1)

    def _core(self, rows: Rows, blocks: Array) -> Pair | None:
        """The sums ``(size, series * blocks)`` of the whole blocks that precede each of `blocks` in all its windows."""
        size, total = layouts(rows.p).triangle.size, None
        nodes = rows.extras["tree"].reshape(*rows.extras["tree"].shape[:-2], -1, 2 * size)
        earlier = (self.blocks.first[blocks] - self.blocks.origin[blocks]) // self.length
        low, high = blocks - np.minimum(earlier, self.core), blocks
        for level in self.levels[:-1]:
            left, right = (low < high) & (low % 2 == 1), (low + low % 2 < high) & (high % 2 == 1)
            for node, taken in (low, left), (high - 1, right):
                if taken.any():
                    found = nodes[..., np.where(taken, level + node, -1), :]
                    found = np.broadcast_to(found, (*rows.batch[:-1], len(blocks), 2 * size)).reshape(-1, 2 * size)
                    terms = np.array(found.T, order="C").reshape(2, size, -1)
                    if total is None:
                        total = terms[0], terms[1]
                    else:
                        _add_to(total, (terms[0], terms[1]))
            low, high = (low + 1) // 2, high // 2
        return total

    def cross(self, rows: Rows) -> Array:
        """The cross records of a run of the windows, in Fortran's order. It is fastest if they are neighbours."""
        begin, end, block = (rows.extras[name][:, 0] for name in ("begin", "end", "block"))
        blocks, lane = np.unique(block, return_inverse=True)
        first, length, layout = self.blocks.first[blocks], self.length, layouts(rows.p)
        sums = self._forward(rows, blocks, self._core(rows, blocks))

        # The window that ends at a block's row k reaches back over `reach - k` rows before the core.
        whole = self.window // length - 1
        reach = self.window - whole * length - 1
        places = first - whole * length - 1 - np.arange(reach)[:, None]
        if (live := places >= self.blocks.origin[blocks]).any():
            hi, lo = _running(rows, places, live)
            for k in range(min(length, reach)):
                _add_to((sums[0][k], sums[1][k]), (hi[reach - k - 1], lo[reach - k - 1]))

        size, lanes = sums[0].shape[1:]
        at = (end - 1 - first[lane]) * (size * lanes) + lane + np.arange(0, lanes, len(blocks))[:, None]
        cross, at = np.empty((layout.cross.size, rows.count)), at.ravel()
        for field, values in enumerate(cross):
            sums[field // size].ravel()[field % size * lanes :].take(at, out=values, mode="clip")
        cross.reshape(len(cross), -1, len(end))[..., begin == end] = 0
        return cross.T
