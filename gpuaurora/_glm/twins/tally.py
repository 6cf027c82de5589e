"""Counts what a direction does to the rows, for the proof of separation."""

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._glm.directions import OPPOSING, SEPARATING, effect_on_row, faintness, is_lost
from gpuaurora._glm.state import Scheme
from gpuaurora._least_squares.twins.tiles import tiles
from gpuaurora._types import Array


def tally(rows: Rows, along: Array, scheme: Scheme) -> Array:
    tallies = np.zeros((rows.count, 2 + 2 * rows.p))
    for at, tile in tiles(rows):
        terms = tile.columns[:, : rows.p] * along[at, :, None]
        change, size = terms.sum(axis=1, keepdims=True), abs(terms).sum(axis=1, keepdims=True)
        effect = effect_on_row(scheme, change, size, tile.y[:, None], tile.weights[:, None], 0.0)
        of_columns = is_lost(abs(terms), change, size, effect), faintness(abs(terms), size, effect)
        tallies[at] += np.concatenate([effect == SEPARATING, effect == OPPOSING, *of_columns], axis=1).sum(axis=2)
    return tallies[:, None]
