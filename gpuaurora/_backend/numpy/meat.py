"""The meat of a robust covariance, summed in the basis in which the bread is the identity."""

from typing import Any

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._backend.numpy.exact_gram import TILE, padded, tiles
from gpuaurora._backend.numpy.quick_products import combination
from gpuaurora._backend.numpy.stacks import Each, for_width
from gpuaurora._backend.numpy.tiles import clear_unused
from gpuaurora._rows import Rows
from gpuaurora._types import Array

SEGMENT_ROWS = 2048


def sums(_: Any, rows: Rows, coef: Array, low: Array, unit: Array, root: Array, power: float) -> Array:
    """Records of the meat, for residuals over `unit`, and of a bound on the sum of their squared errors."""
    rows, p, count = rows.flat(np), rows.p, rows.count
    width, height = p if p <= 2 else padded(p), max(min(rows.n, max(SEGMENT_ROWS, 8 * p)), 1)
    models = max(min(count, TILE // (width * height)), 1)
    records = np.zeros((count, max(-(-rows.n // height), 1), p * p + 1))
    buffers = np.zeros((3, width + 1, models, height)).swapaxes(1, 2)
    for first, start, part in tiles(rows, models, height):
        at = slice(first, first + models)
        tile, spare, scores = buffers[:, : part.count, :, : part.n]
        X, y = tile[:, :p], tile[:, p]
        X[...], y[...] = part.X.mT, part.y
        weights = clear_unused([tile[:, : p + 1]], part)
        (hi, lo, error), scale = combination(Each, X, spare[:, :p], coef[at], low[at])
        factor = y - hi
        factor -= lo
        factor *= 1 / unit[at, None]
        basis = (root if len(root) == 1 else root[at]) / scale[..., None]
        whitened = np.matmul(basis.mT, X, out=scores[:, :p])
        if power:
            left = np.einsum("mjn,mjn->mn", whitened, whitened)
            left = 1 - (left if weights is None else weights * left)
            # A row that is nearly fitted by force is left to the route that knows what to make of it.
            factor[left.min(axis=1) < 1e-6] = np.nan
            factor /= left if power > 1 else np.sqrt(left)
        if weights is not None:
            factor *= weights
        whitened *= factor[:, None]
        meat = scores[:, :width] @ scores[:, :width].mT
        weight = part.n if weights is None else weights.sum(axis=1)
        records[at, start // height, :-1] = meat[:, :p, :p].reshape(-1, p * p)
        records[at, start // height, -1] = (error[:, 0] / unit[at]) ** 2 * weight
    return records


def factors(records: Array, kept: Array) -> tuple[Array, Array]:
    """Triangular factors of summed records, and flags for those that a fold of the rows would not improve on."""
    (count, p), stacks = kept.shape, for_width(kept.shape[1])
    meat = records[:, :-1].reshape(count, p, p)
    squares = meat.diagonal(0, 1, 2)
    largest = squares.max(axis=1, keepdims=True)
    squares = np.where(kept, squares, largest)
    good = (records[:, -1] <= (64 * rules.EPS) ** 2) & (squares > 1e-4 * largest).all(axis=1) & (largest[:, 0] < np.inf)
    good &= largest[:, 0] > rules.TINY_VALUE
    meat = meat.copy()
    np.einsum("mii->mi", meat)[...] = squares
    meat[~good] = np.eye(p)
    inverse = stacks.inverse_root(stacks.arranged(meat))
    frobenius = np.sqrt(stacks.inner(stacks.inner(inverse, inverse), stacks.arranged(squares)))[:count]
    good &= rules.meat_suffices(frobenius, p)
    meat[~good] = np.eye(p)
    return np.linalg.cholesky(meat).mT * kept[:, None], good
