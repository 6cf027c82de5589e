"""Gram matrices in two doubles, for models that have most of their rows or columns in common.

Each series has a segment tree of partial Gram matrices. A leaf sums `LEAF_ROWS` rows, and any other node `fan` nodes of
the level below. A window adds up the nodes inside it and the rows at its ends. Nothing is downdated, so a row that has
left the window leaves no rounding error behind.
"""

from collections.abc import Callable
from dataclasses import replace

from gpuaurora._batch.rows import Rows, as_float64, batch_chunks, batch_of, chunk_shape
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.kernels.cross import scan_cross, span_cross
from gpuaurora._least_squares.records import LEAF_ROWS, schemas
from gpuaurora._least_squares.rules import LONG_WINDOW
from gpuaurora._types import Array

WIDEST_SCAN = 30  # columns; beyond, a lane cannot hold the sums of a scanned one
LARGEST_SCAN = 2**30  # bytes in the tree of the covariates, which has a record of doubles for every 8 rows
_WINDOW_FAN, _SCAN_FAN = 3, 64


def largest_node(window: int) -> int:
    """The number of rows in the largest node that fits in a window.

    To drop a multiple of this from the start of a series changes no bit of the later windows' sums.
    """
    rows = LEAF_ROWS
    while rows * _WINDOW_FAN <= window:
        rows *= _WINDOW_FAN
    return rows


def _levels(rows: Rows, fan: int) -> list[int]:
    """The number of nodes on each level of a series' tree, up to the largest node that fits in a model."""
    counts: list[int] = []
    while (node := LEAF_ROWS * fan ** len(counts)) <= min(rows.n, rows.X.shape[-2]):
        counts.append(rows.X.shape[-2] // node)
    return counts


def _room_for_tree(backend: Backend, rows: Rows, fan: int, words: int) -> Array:
    """An unfilled tree for each series, with its nodes along the last axis, leaves first."""
    series = batch_of((rows.X, 2), (rows.y, 1), (rows.weights, 1))[:-1]
    return backend.xp.empty((*series, 1, max(sum(_levels(rows, fan)), 1) * schemas(rows.p).cross_size(words)))


def _build_trees(
    backend: Backend, rows: Rows, fan: int, words: int = 2, tree: Array | None = None
) -> tuple[Array, int]:
    """Sum the trees level by level, into `tree` if that is given. Returns them and their number of levels."""
    xp, size, counts = backend.xp, schemas(rows.p).cross_size(words), _levels(rows, fan)
    tree = _room_for_tree(backend, rows, fan, words) if tree is None else tree
    series, done = tree.shape[:-2], 0
    for level, count in enumerate(counts):
        length = LEAF_ROWS * fan**level
        begin = xp.arange(0, count * length, length)[:, None]
        spans = replace(
            rows.without_inputs(), batch=(*series, count), begin=begin, end=begin + length, tree=tree, models=None
        )
        for _, chunk in batch_chunks(spans.batch, backend.scratch_size // (2 * size)):
            sums = span_cross(backend, spans.within(chunk), fan, level, words)
            own = slice((done + chunk[-1].start) * size, (done + chunk[-1].stop) * size)
            tree[(*chunk[:-1], 0, own)] = sums.reshape(*chunk_shape(chunk)[:-1], -1)
        done += count
    return tree, len(counts)


def in_three_doubles(backend: Backend, windows: Rows) -> Array:
    """The Gram matrices of these windows in three doubles. Their trees are built on first use."""
    tree, planted = windows.fine_tree, windows.planted
    if not planted.all():
        _build_trees(backend, windows, _WINDOW_FAN, 3, tree)
        planted[...] = True
    spans = replace(windows, tree=tree)
    return span_cross(backend, spans, *shape_of_tree(windows), 3)


def scan_products(backend: Backend, rows: Rows, min_rows: int) -> Callable[[Rows], Array] | None:
    xp, n = backend.xp, rows.n
    # These are needed whole, even where the fit would otherwise read them a piece at a time.
    prior = None if rows.weights is None else backend.put(rows.weights)
    rows = replace(rows, X=backend.put(rows.X), y=backend.put(rows.y), weights=prior, reader=None)
    span = {"begin": xp.zeros((1, 1), "int64"), "end": xp.full((1, 1), n, "int64")}
    covariates = replace(rows, X=rows.X[None], column=None, batch=(1,), height=n, **span)
    covariates.tree, levels = _build_trees(backend, covariates, _SCAN_FAN)
    shared = span_cross(backend, covariates, _SCAN_FAN, levels)
    tallies, schema = backend.get(shared)[0], schemas(rows.p - 1).triangle
    if (rows.omit and tallies[schema.invalid]) or tallies[schema.nobs] < min_rows:
        return None  # that would be every model's verdict, but a column's own gaps can change it

    others = xp.ones((rows.p + 1, n))
    others[:-2], others[-2] = as_float64(rows.X).T, as_float64(rows.y)
    weights = None
    if rows.weights is not None or rows.omit:
        weights = xp.ones(n) if rows.weights is None else as_float64(rows.weights)
        if rows.omit:
            weights = xp.where(xp.isnan(others).any(axis=0) | xp.isnan(weights), 0.0, weights)
        others = xp.where(weights == 0, 0.0, others)
    return lambda part: scan_cross(
        backend, replace(rows, batch=part.batch, column=backend.put(part.column)), others, weights, shared
    )


def build_window_trees(backend: Backend, rows: Rows) -> None:
    """Set ``rows.tree``. Long windows also get room for trees in three doubles."""
    rows.tree = _build_trees(backend, rows, _WINDOW_FAN)[0]
    if rows.n > LONG_WINDOW:
        rows.fine_tree = tree = _room_for_tree(backend, rows, _WINDOW_FAN, 3)
        rows.planted = backend.xp.zeros((*tree.shape[:-1], 1), bool)


def shape_of_tree(windows: Rows) -> tuple[int, int]:
    """The fan-out and the number of levels of these windows' trees."""
    return _WINDOW_FAN, len(_levels(windows, _WINDOW_FAN))
