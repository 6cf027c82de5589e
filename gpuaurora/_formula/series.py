"""Puts a frame's rows in the order of time, for errors that are correlated along it, or warns that they are not."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuaurora._batch.arguments import is_sparse
from gpuaurora._batch.axes import kind_of, take_labelled, times_of
from gpuaurora._device.host import NUMPY
from gpuaurora._formula.keys import as_order, number_rows, series_of, with_dates_read
from gpuaurora._formula.table import Column, FrameReader
from gpuaurora._layouts.scan import Scan
from gpuaurora._layouts.times import spells_date
from gpuaurora._status import callers_level
from gpuaurora._types import Array


def time_order(table: FrameReader, by: list[Column], order_by: list[Column]) -> Array:
    """The row numbers by group and then by time. A time may occur only once in a group."""
    keys, distinct = number_rows(table, [*by, *map(as_order, order_by)])
    order = np.argsort(keys, kind="stable")
    if len(distinct) < np.count_nonzero(keys >= 0):
        at = np.flatnonzero((np.diff(keys[order]) == 0) & (keys[order][1:] >= 0))[0]
        raise ValueError(
            f"rows {order[at]} and {order[at + 1]} (counting from 0) have the same {order_by[-1].name!r}, so they have "
            'no order in time: name the series in by=, or for a pooled panel use cov_type="cluster"'
        )
    return order


def _dates(table: FrameReader) -> Iterator[tuple[str, Any, Array]]:
    """The dates in the index, or if it has none those in each column: name, values, and ranks with -1 for a gap."""
    index = nw.maybe_get_index(table.frame)
    if levels := () if index is None else times_of(index):
        yield from (("the index", index, ranks) for ranks in levels)
        return
    for name, dtype in table.frame.schema.items():
        is_text = dtype in (nw.String, nw.Categorical, nw.Object)
        first = table.frame.get_column(name).head(100).to_list() if is_text else []
        if dtype in (nw.Date, nw.Datetime) or any(spells_date(str(each)) for each in first):
            try:
                column = with_dates_read(table.column(name, "order_by"))
            except (TypeError, ValueError):  # the call does not use this column, so anything may be in it
                continue
            yield f"column {name!r}", table.frame.get_column(name), number_rows(table, [column])[0]


def warn_of_disorder(table: FrameReader, by: list[Column], windows: bool) -> None:
    """For a fit that follows the order of the rows: warn if the frame has dates, and none of them follow that order.

    Serial errors are the same when time runs backwards. Dates that are constant within each series say nothing.
    """
    before, problems = None, []
    for what, values, ranks in _dates(table):
        before = series_of(table, by).shifted(NUMPY, -1) if before is None else before
        rows = np.flatnonzero((before >= 0) & (ranks >= 0) & (ranks[before] >= 0))
        steps = ranks[rows] - ranks[before[rows]]
        if (steps < 0).any() and (windows or (steps > 0).any()):
            row = rows[(steps < 0).argmax()]
            problems.append(f"{what} goes back in time, from {values[int(before[row])]} to {values[int(row)]}")
        elif what == "the index" and not windows and not steps.all():
            problems.append(f"the index repeats {values[rows[(steps == 0).argmax()]]}")
        elif steps.any():
            return
    if problems:
        harm = "some windows hold dates after their own" if windows else "each series has dates out of order"
        message = (
            f"the fit follows the order of the rows, but {problems[0]}, so {harm}. Pass order_by=, and give several "
            "series by=; or leave those dates out of the frame if this order is meant"
        )
        warnings.warn(message, UserWarning, stacklevel=callers_level())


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
