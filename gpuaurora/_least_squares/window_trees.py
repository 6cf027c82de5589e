"""Gram matrices in two doubles, for windows, which have most of their rows in common.

Each series has a segment tree of partial Gram matrices. A leaf sums `LEAF_ROWS` rows, and any other node `_FAN`
nodes of the level below. A window adds up the nodes inside it and the rows at its ends. Nothing is downdated, so a row
that has left the window leaves no rounding error behind.
"""

from dataclasses import replace

from gpuaurora._batch.broadcasting import batch_chunks, batch_of, chunk_shape
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.kernels.cross import span_cross
from gpuaurora._least_squares.records import LEAF_ROWS, schemas
from gpuaurora._least_squares.rules import LONG_WINDOW
from gpuaurora._types import Array

_FAN = 3  # the children of a node


def largest_node(window: int) -> int:
    """The number of rows in the largest node that fits in a window.

    To drop a multiple of this from the start of a series changes no bit of the later windows' sums.
    """
    rows = LEAF_ROWS
    while rows * _FAN <= window:
        rows *= _FAN
    return rows


def _levels(rows: Rows) -> list[int]:
    """The number of nodes on each level of a series' tree, up to the largest node that fits in a model."""
    counts: list[int] = []
    while (node := LEAF_ROWS * _FAN ** len(counts)) <= min(rows.n, rows.X.shape[-2]):
        counts.append(rows.X.shape[-2] // node)
    return counts


def _room_for_tree(backend: Backend, rows: Rows, words: int) -> Array:
    """An unfilled tree for each series, with its nodes along the last axis, leaves first."""
    series = batch_of((rows.X, 2), (rows.y, 1), (rows.weights, 1))[:-1]
    return backend.xp.empty((*series, 1, max(sum(_levels(rows)), 1) * schemas(rows.p).cross_size(words)))


def _build_trees(backend: Backend, rows: Rows, words: int = 2, tree: Array | None = None) -> Array:
    """Sum the trees level by level, into `tree` if that is given."""
    xp, size, counts = backend.xp, schemas(rows.p).cross_size(words), _levels(rows)
    tree = _room_for_tree(backend, rows, words) if tree is None else tree
    series, done = tree.shape[:-2], 0
    for level, count in enumerate(counts):
        length = LEAF_ROWS * _FAN**level
        begin = xp.arange(0, count * length, length)[:, None]
        spans = replace(
            rows.without_inputs(), batch=(*series, count), begin=begin, end=begin + length, tree=tree, models=None
        )
        for _, chunk in batch_chunks(spans.batch, backend.scratch_size // (2 * size)):
            sums = span_cross(backend, spans.within(chunk), _FAN, level, words)
            own = slice((done + chunk[-1].start) * size, (done + chunk[-1].stop) * size)
            tree[(*chunk[:-1], 0, own)] = sums.reshape(*chunk_shape(chunk)[:-1], -1)
        done += count
    return tree


def in_three_doubles(backend: Backend, windows: Rows) -> Array:
    """The Gram matrices of these windows in three doubles. Their trees are built on first use."""
    tree, fine_tree_built = windows.fine_tree, windows.fine_tree_built
    if not fine_tree_built.all():
        _build_trees(backend, windows, 3, tree)
        fine_tree_built[...] = True
    spans = replace(windows, tree=tree)
    return span_cross(backend, spans, *shape_of_tree(windows), 3)


def build_window_trees(backend: Backend, rows: Rows) -> None:
    """Set ``rows.tree``. Long windows also get room for trees in three doubles."""
    rows.tree = _build_trees(backend, rows)
    if rows.n > LONG_WINDOW:
        rows.fine_tree = tree = _room_for_tree(backend, rows, 3)
        rows.fine_tree_built = backend.xp.zeros((*tree.shape[:-1], 1), bool)


def shape_of_tree(windows: Rows) -> tuple[int, int]:
    """The fan-out and the number of levels of these windows' trees."""
    return _FAN, len(_levels(windows))
