"""Puts a frame's rows in the order of time, for errors that are correlated along it, or warns that they are not."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from gpuaurora._batch.arguments import is_sparse
from gpuaurora._batch.axes import kind_of, take_labelled, times_of
from gpuaurora._device.host import NUMPY
from gpuaurora._formula.keys import as_order, number_rows
from gpuaurora._formula.storage import take_native
from gpuaurora._formula.table import Column, FrameReader, read_column
from gpuaurora._layouts.labels import Labels
from gpuaurora._layouts.scan import Scan
from gpuaurora._layouts.timeline import sort_series
from gpuaurora._status import callers_level
from gpuaurora._types import Array

_SAMPLED = 1000  # a column's order is judged from this many rows at its start, and as many that are spread over it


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


def _readings(column: Column) -> list[Any]:
    """The column's values as dates, if they are such. Text may have the month or the day first, so it is read twice."""
    if column.spelling() == "dates":
        text, options = np.asarray(column.values), {"format": "mixed", "errors": "coerce", "utc": True}
        return [pd.to_datetime(text, dayfirst=first, **options) for first in (False, True)]
    is_dates = column.kind == "dates" or (column.kind == "labels" and times_of(column.values.categories))
    return [np.asarray(column.values)] if is_dates else []


def _dates(table: FrameReader) -> Iterator[tuple[str, Any, Array, Array]]:
    """Yield ``(name, values, rows, ranks at those rows)`` for the index's dates, or if it has none for each column's.

    The columns are sampled, since the call may have no other use for them. A missing date has the rank -1.
    """
    index, n = nw.maybe_get_index(table.frame), table.length
    if levels := () if index is None else times_of(index):
        yield from (("the index", index, np.arange(n), ranks) for ranks in levels)
        return
    rows = np.union1d(np.arange(min(n, _SAMPLED)), np.arange(0, n, n // _SAMPLED + 1))
    for name in (name for name, dtype in table.frame.schema.items() if not dtype.is_numeric()):
        series = table.frame.get_column(name)
        with suppress(TypeError, ValueError, NotImplementedError):  # an unused column may hold anything
            column = read_column(name, nw.from_native(take_native(series, rows), series_only=True))
            for dates in _readings(column):
                yield f"column {name!r}", series, rows[column.present], pd.factorize(dates, sort=True)[0]


def warn_of_disorder(table: FrameReader, by: list[Column], windows: bool) -> None:
    """For a fit that follows the order of the rows: warn if the frame has dates, and none of them follow that order.

    Serial errors are the same when time runs backwards. Dates that are constant within each series say nothing.
    """
    groups, problems = None, []
    for what, values, rows, ranks in _dates(table):
        groups = number_rows(table, by)[0] if groups is None else groups
        keys = Labels(np.where(ranks < 0, -1, groups[rows]), np.empty(0))
        before = sort_series(NUMPY, len(rows), keys, None).shifted(NUMPY, -1)
        earlier, later = before[before >= 0], np.flatnonzero(before >= 0)
        steps = ranks[later] - ranks[earlier]
        if (steps < 0).any() and (windows or (steps > 0).any()):
            first, second = (values[int(rows[each[(steps < 0).argmax()]])] for each in (earlier, later))
            problems.append(f"{what} goes back in time, from {first} to {second}")
        elif what == "the index" and not windows and not steps.all():
            problems.append(f"the index repeats {values[later[(steps == 0).argmax()]]}")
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
