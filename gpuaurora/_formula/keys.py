"""The columns that say which model a row belongs to, and where it comes in a series."""

from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from gpuaurora._device.backend import Backend
from gpuaurora._device.host import NUMPY
from gpuaurora._formula.storage import take_native
from gpuaurora._formula.table import Column, FrameReader
from gpuaurora._layouts.labels import Labels
from gpuaurora._layouts.rolling import Rolling
from gpuaurora._layouts.timeline import Timeline, sort_series
from gpuaurora._layouts.times import MISSING, Times, as_numpy_times, as_times, spells_date
from gpuaurora._types import Array


def _numbered(values: Any) -> tuple[Array, int]:
    """Each value's rank among the distinct values, and the number of those."""
    values = values.codes if isinstance(values, pd.Categorical) else values
    if values.dtype.kind == "i" and len(values) and int(values.max()) - int(least := values.min()) < len(values):
        steps = np.subtract(values, least, dtype=np.int64)  # in so short a range, counting beats hashing
        places = np.cumsum(np.bincount(steps) > 0) - 1
        return steps if places[-1] == len(places) - 1 else places.take(steps), int(places[-1]) + 1
    places, distinct = pd.factorize(values, sort=True)
    return places, len(distinct)


def number_rows(table: FrameReader, columns: list[Column]) -> tuple[Array, Array]:
    """Each row's rank among the distinct keys, or -1 if its key is missing; and the index of a row for each key."""
    rows = table.complete(columns)
    codes, count = np.zeros(np.count_nonzero(rows), np.int64), int(rows.any())
    for position, column in enumerate(columns):
        places, count = _numbered(column.at(rows))
        if position:  # numbered afresh at each step, so that the product cannot overflow
            places, count = _numbered(codes * count + places)
        codes = places
    examples = np.empty(count, np.int64)
    examples[codes] = present = np.flatnonzero(rows)
    if len(present) == table.length:
        return codes, examples
    numbers = np.full(table.length, -1)
    numbers[present] = codes
    return numbers, examples


def as_group_labels(numbers: Array) -> Array:
    """Group numbers as labels for `Groups`: NaN for -1, or else the narrowest integer type, which sorts fastest."""
    if numbers.min(initial=0) < 0:
        return np.where(numbers < 0, np.nan, numbers)
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _index(columns: list[Column], rows: Array) -> pd.Index:
    """The keys at these row numbers."""
    values = [
        np.asarray(column.values[rows if column.complete else np.cumsum(column.present)[rows] - 1])
        for column in columns
    ]
    return pd.MultiIndex.from_arrays(values) if len(values) > 1 else pd.Index(values[0])


@dataclass(frozen=True)
class GroupKeys:
    kinds: dict[str, str]  # of each column
    index: pd.Index  # the key of each group

    @classmethod
    def at(cls, columns: list[Column], rows: Array) -> "GroupKeys":
        return cls({column.name: column.kind for column in columns}, _index(columns, rows))

    def find(self, table: FrameReader) -> Array:
        """The group of each row of another table, or -1."""
        columns = [table.column(name, "by") for name in self.kinds]
        for column in columns if len(self.index) else ():
            column.require(self.kinds[column.name], "the fit")
        numbers, examples = number_rows(table, columns)
        return np.append(self.index.get_indexer(_index(columns, examples)), -1)[numbers]


def with_dates_read(column: Column) -> Column:
    """The column, with ISO 8601 text as the dates that it spells, unless its categories are ordered."""
    levels = column.values.categories if column.kind == "labels" and not column.values.ordered else pd.Index([])
    if not len(levels) or not all(map(spells_date, levels.tolist())):
        return column
    return Column(column.name, as_numpy_times(levels, f"column {column.name!r}")[column.values.codes], column.present)


def as_order(column: Column) -> Column:
    """A column of `order_by`. Text is refused, unless it is ISO dates or months, or has a declared order.

    Text sorts alphabetically. So do the categories that pandas infers from text, so that order is not taken as declared
    if they spell numbers or dates.
    """
    column = with_dates_read(column)
    levels = column.values.categories if column.kind == "labels" and not column.values.ordered else pd.Index([])
    is_text = levels.inferred_type == "string" and not levels.str.fullmatch(r"\d{4}-\d\d").all()
    if is_text and (not column.has_order or (levels.is_monotonic_increasing and column.spelling())):
        if odd := spells_date(levels[len(levels) // 2]) and next(each for each in levels if not spells_date(each)):
            raise TypeError(f"column {column.name!r} holds {odd!r} among its dates, so order_by cannot sort it")
        cause = column.misread_as_text() or f"column {column.name!r} holds text"
        raise TypeError(f"{cause}, but order_by needs numbers, dates or ordered categories: convert the column")
    return column


def key_series(table: FrameReader, column: Column, rows: Array) -> Any:
    """A key column at these row numbers, as a native series. Text that was trimmed is returned trimmed."""
    native = take_native(table.frame.get_column(column.name), rows)
    if not column.is_trimmed:
        return native
    codes = np.full(table.length, -1)
    codes[column.present] = column.values.codes
    text = np.array([*column.values.categories, None], object)[codes[rows]].tolist()
    if table.frame.implementation.is_pandas():
        return pd.Series(text)
    return nw.new_series(column.name, text, nw.String, backend=table.frame.implementation).to_native()


def _ranks(table: FrameReader, columns: list[Column], missing: int) -> Array:
    """Whole numbers that sort as the keys do, with `missing` for a row that lacks one."""
    if len(columns) == 1 and columns[0].complete:
        values = columns[0].values.codes if columns[0].kind == "labels" else columns[0].values
        if values.dtype.kind in "iMm" and values.dtype.isnative:
            ranks = values if values.dtype.kind == "i" else values.view(np.int64)
            if ranks.min(initial=0) > missing:
                return ranks
    numbers = number_rows(table, columns)[0]
    return np.where(numbers < 0, missing, numbers)


def _times(column: Column) -> Times:
    """The times of every row. Those of rows that have none are never read."""
    what = f"column {column.name!r}, the first of order_by,"
    if column.kind == "labels":
        ticks, tick = as_times(column.values.categories, what)
        ticks = ticks[column.values.codes]
    else:
        ticks, tick = as_times(column.values, what)
    if column.complete or not len(ticks):
        return Times(ticks if column.complete else np.zeros(len(column.present), np.int64), tick)
    return Times(ticks[np.cumsum(column.present) - 1], tick)


class OrderedRolling(Rolling):
    """Windows that follow `order_by` within each `by`. The rows stay where they are, and so do their models."""

    def __init__(self, rolling: Rolling, table: FrameReader, by: list[Column], order_by: list[Column]) -> None:
        if rolling.arrays():
            raise ValueError("with a frame, name the groups' column in by=, and give Rolling no groups")
        if not rolling.follows_rows:
            raise ValueError("with a frame, name the times' column in order_by=, and give Rolling no times")
        order_by = list(map(as_order, order_by))
        super().__init__(rolling.window, rolling.min_rows, halflife=rolling.halflife)
        if self._seconds is not None and order_by:
            self._times = _times(order_by[0])
            if order_by[0].kind == "labels":  # a declared order need not be that of the dates
                order_by = [replace(order_by[0], values=self._times.ticks[order_by[0].present]), *order_by[1:]]
        self._sort_keys = _ranks(table, order_by, MISSING) if order_by else None
        groups = Labels(_ranks(table, by, -1), np.empty(0)) if by else None
        self._sorted = sort_series(NUMPY, table.length, groups, self._sort_keys)

    def _timeline(self, backend: Backend, n: int) -> Timeline:
        return self._sorted.on(backend)
