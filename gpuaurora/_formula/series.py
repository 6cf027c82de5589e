"""Puts a frame's rows in the order of time, for errors that are correlated along it."""

import copy
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import is_sparse
from gpuaurora._batch.axes import kind_of, take_labelled
from gpuaurora._formula.keys import _require_order, number_rows
from gpuaurora._formula.table import Column, FrameReader
from gpuaurora._layouts.scan import Scan
from gpuaurora._types import Array


def time_order(table: FrameReader, by: list[Column], order_by: list[Column]) -> Array:
    """The row numbers by group and then by time. A time may occur only once in a group."""
    for column in order_by:
        _require_order(column)
    keys, distinct = number_rows(table, [*by, *order_by])
    order = np.argsort(keys, kind="stable")
    if len(distinct) < np.count_nonzero(keys >= 0):
        at = np.flatnonzero((np.diff(keys[order]) == 0) & (keys[order][1:] >= 0))[0]
        raise ValueError(
            f"rows {order[at]} and {order[at + 1]} (counting from 0) have the same {order_by[-1].name!r}, so they have "
            'no order in time: name the series in by=, or for a pooled panel use cov_type="cluster"'
        )
    return order


def in_order(arguments: dict[str, Any], order: Array) -> dict[str, Any]:
    """The arguments of `lstsq` or `glm`, with the rows of their arrays, and of a scan's columns, in this order."""

    def taken(vectors: Any) -> Any:
        if kind_of(vectors):
            return take_labelled(vectors, order, np.ndim(vectors) - 1)
        return vectors.tocsr()[:, order] if is_sparse(vectors) else vectors[..., order]

    moved = {name: taken(arguments[name]) for name in ("y", "weights", "offset") if arguments.get(name) is not None}
    if isinstance(over := arguments["over"], Scan):
        moved["over"] = copy.copy(over)
        moved["over"]._columns = taken(over._columns)
        vars(moved["over"]).pop("_made_from", None)  # its labels have been aligned
    X = arguments["X"]
    return arguments | moved | {"X": take_labelled(X, order, 0) if kind_of(X) else X[order]}
