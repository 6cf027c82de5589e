"""Gram matrices in two doubles, for windows, which have most of their rows in common.

Each series has a segment tree of partial Gram matrices. A leaf sums a few rows, and any other node `_FAN` nodes of the
level below. A window adds up the nodes inside it and the rows at its ends. Nothing is downdated, so a row that has left
the window leaves no rounding error behind. Where rows are discounted by their age, a node is discounted to its own last
row, and a second tree follows the first, with the squares of the discounts. Only its entries for X are defined.
"""

from dataclasses import replace

from gpuaurora._batch.broadcasting import batch_chunks, batch_of, chunk_shape
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.kernels.cross import span_cross, span_cross_in_place
from gpuaurora._least_squares.records import Tree, schemas
from gpuaurora._least_squares.rules import LONG_WINDOW
from gpuaurora._types import Array

_FAN = 3  # the children of a node
_LEAF = 8  # the rows of a leaf, where each window reads the rows at its own ends
_WALKED_LEAF = 32  # where a run of windows shares that work
LONGEST_RUN = 4 * _WALKED_LEAF  # a multiple of every other


def largest_node(window: int) -> int:
    """The number of rows in the largest node that fits in a window, on a GPU.

    To drop a multiple of this from the start of a series changes no bit of the later windows' sums.
    """
    rows = _LEAF
    while rows * _FAN <= window:
        rows *= _FAN
    return rows


def shape_of_tree(backend: Backend, windows: Rows, words: int = 2) -> Tree:
    """It goes up to the largest node that fits in a window.

    A walk holds a matrix for each window of its run, in cache. A run should be no longer than a window.
    """
    walks = words == 2 and windows.p <= min(backend.widest_pack, 12)
    leaf, levels = _WALKED_LEAF if walks else _LEAF, 0
    while leaf * _FAN**levels <= min(windows.n, windows.X.shape[-2]):
        levels += 1
    return Tree(leaf, _FAN, levels, leaf * (4 if windows.is_discounted else 1), words)


def _counts(rows: Rows, shape: Tree) -> list[int]:
    """The number of nodes on each level."""
    return [rows.X.shape[-2] // (shape.leaf * _FAN**level) for level in range(shape.levels)]


def _room(backend: Backend, rows: Rows, shape: Tree, trees: int = 1) -> Array:
    """Unfilled trees for each series, with their nodes along the last axis, leaves first."""
    series, nodes = batch_of((rows.X, 2), (rows.y, 1), (rows.weights, 1))[:-1], max(sum(_counts(rows, shape)), 1)
    return backend.xp.empty((*series, 1, trees * nodes * schemas(rows.p).cross_size(shape.words)))


def _fill(backend: Backend, rows: Rows, shape: Tree) -> None:
    """Sum ``rows.tree`` level by level, and in two doubles any tree of squared discounts too."""
    xp, tree, size = backend.xp, rows.tree, schemas(rows.p).cross_size(shape.words)
    series, done = tree.shape[:-2], 0
    for level, count in enumerate(_counts(rows, shape)):
        length = shape.leaf * _FAN**level
        begin = xp.arange(0, count * length, length)[:, None]
        spans = replace(
            rows.without_inputs(), batch=(*series, count), begin=begin, end=begin + length, tree=tree, models=None
        )
        below, trees = shape._replace(levels=level), [spans]
        trees += [squared_discounts(spans)] if rows.is_discounted and shape.words == 2 else []
        for own in () if span_cross_in_place(backend, spans, below, done) else trees:
            for _, chunk in batch_chunks(own.batch, backend.scratch_size // (2 * size)):
                sums = span_cross(backend, own.within(chunk), below)
                nodes = slice((done + chunk[-1].start) * size, (done + chunk[-1].stop) * size)
                own.tree[(*chunk[:-1], 0, nodes)] = sums.reshape(*chunk_shape(chunk)[:-1], -1)
        done += count


def squared_discounts(windows: Rows) -> Rows:
    """The same windows, with the square of each row's discount."""
    tree = None if windows.tree is None else windows.tree[..., windows.tree.shape[-1] // 2 :]
    return replace(windows, halflife=windows.halflife / 2, tree=tree)


def in_three_doubles(backend: Backend, windows: Rows) -> Array:
    """The Gram matrices of these windows in three doubles. Their trees are built on first use."""
    windows, shape = replace(windows, tree=windows.fine_tree), shape_of_tree(backend, windows, 3)
    if not windows.fine_tree_built.all():
        _fill(backend, windows, shape)
        windows.fine_tree_built[...] = True
    return span_cross(backend, windows, shape)


def build_window_trees(backend: Backend, rows: Rows) -> None:
    """Set ``rows.tree``. Long windows also get room for trees in three doubles."""
    shape = shape_of_tree(backend, rows)
    rows.tree = _room(backend, rows, shape, 1 + rows.is_discounted)
    _fill(backend, rows, shape)
    if rows.n > LONG_WINDOW:
        rows.fine_tree = tree = _room(backend, rows, shape_of_tree(backend, rows, 3))
        rows.fine_tree_built = backend.xp.zeros((*tree.shape[:-1], 1), bool)
