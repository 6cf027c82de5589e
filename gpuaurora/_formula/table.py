"""Reads the columns of any frame into one form, so that neither its library nor its dtypes can change a fit."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from gpuaurora._formula.storage import as_numpy, decode_column
from gpuaurora._types import Array

_KINDS = {"f": "numbers", "i": "numbers", "u": "numbers", "b": "numbers", "M": "dates", "m": "durations"}
_DATE = re.compile(r"\s*(\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]|[A-Za-z]{3,9}\.? \d\d?, )\d{1,4}([ T]\d.*)?\s*")
_NUMBER = re.compile(r"[\s'(<>+\-−$€£¥]*[.,]?\d[\d\s.,'’_]*([eE][-+]?\d+)?[\s)%$€£¥-]*")
_MEASUREMENT = re.compile(r"[<>~+\-−]?\s*[.,]?\d[\d\s.,]*([^\d\s.,][^\d]{0,12}[23]?)|([A-Z]{3}) ?-?[\d,]+[.,]\d\d")
_SAMPLED = 1000  # the most distinct strings of a column that are examined to guess what they spell
_MOST_DOSES = 12  # with more levels than this, text such as "5 mg" is taken for measurements


def in_days(times: Array) -> Array:
    """Durations, or dates since 1970."""
    return (times - np.datetime64(0, "D") if times.dtype.kind == "M" else times) / np.timedelta64(1, "D")


@dataclass(frozen=True)
class Column:
    """The `values` of the rows that are `present`: a NumPy array, or a `Categorical` of levels in their order."""

    name: str
    values: Any
    present: Array
    is_text: bool = False  # levels that the frame did not declare as categories
    has_order: bool = False  # whether it declared the order of the levels
    is_trimmed: bool = False  # whether some text has lost spaces at its ends
    zone: str | None = None  # in which the frame shows its dates; the `values` are in UTC

    @property
    def kind(self) -> str:
        return _KINDS.get(self.values.dtype.kind, "labels")

    @property
    def complete(self) -> bool:
        return len(self.values) == len(self.present)

    def at(self, rows: Array) -> Any:
        """The values under a mask of rows, all of which are present."""
        if np.count_nonzero(rows) == len(self.values):
            return self.values
        return self.values.take(np.flatnonzero(rows if self.complete else rows[self.present]))

    def numbers(self, rows: Array) -> Array:
        """As floats. Time is in days, whatever its unit."""
        values = self.at(rows)
        return in_days(values) if values.dtype.kind in "Mm" else values.astype(float, copy=False)

    def typed(self, rows: Array) -> pd.Series:
        """The values as an expression sees them: in their own type, but with numbers widened to 64 bits."""
        values = self.at(rows)
        if self.is_text:
            values = values.categories.take(values.codes)
        elif self.kind == "labels":
            values = without_unused_levels(values)
        elif values.dtype.kind == "f":
            values = values.astype(float, copy=False)
        elif values.dtype.kind == "i" or (values.dtype.kind == "u" and values.max(initial=0) < 2**63):
            values = values.astype(np.int64, copy=False)
        series = pd.Series(values, name=self.name, copy=True)  # a function may write to it
        return series.dt.tz_localize("UTC").dt.tz_convert(self.zone) if self.zone else series

    def as_floats(self) -> Array:
        """A float for each row, which is NaN where there is no value."""
        if not len(self.values):
            return np.full(len(self.present), np.nan)
        values = self.numbers(self.present)
        if self.complete:
            return values
        full = np.full(len(self.present), np.nan)
        full[np.flatnonzero(self.present)] = values
        return full

    def compare(self, other: "Column") -> Array:
        """-1, 0 or 1 where a row's value comes before the other's, equals it or follows it; NaN if only one has any."""
        signs, both = np.where(self.present == other.present, 0.0, np.nan), self.present & other.present
        if both.any():
            other.require(self.kind, "the fit")
            mine, theirs = self.at(both), other.at(both)
            if self.kind == "labels":
                levels = mine.categories if self.has_order else mine.categories.union(theirs.categories)
                mine, theirs = (levels.get_indexer(each.categories)[each.codes] for each in (mine, theirs))
            signs[both] = (mine > theirs).astype(float) - (mine < theirs)
        return signs

    def spelling(self) -> str | None:
        """The word "dates" or "numbers", if at least half of the sampled levels spell such. Else None."""
        levels = self.values.categories if self.kind == "labels" else pd.Index([])
        sample = levels[:: len(levels) // _SAMPLED + 1] if levels.inferred_type == "string" else ()
        for what, pattern in (("dates", _DATE), ("numbers", _NUMBER)):
            if 2 * sum(bool(pattern.fullmatch(level)) for level in sample) >= max(len(sample), 1):
                return what
        return None

    def misread_as_text(self) -> str | None:
        """If this is text that mostly spells numbers or dates, a message that says so. Else None."""
        if not self.is_text or not (what := self.spelling()):
            return None
        odd = np.flatnonzero(pd.isna(pd.to_numeric(self.values.categories, errors="coerce"))[self.values.codes])
        if what == "dates" or not len(odd):
            return f"column {self.name!r} holds {what} as text, such as {self.values[0]!r}"
        return (
            f"column {self.name!r} holds numbers as text, because of values such as {self.values[odd[0]]!r} "
            f"in row {np.flatnonzero(self.present)[odd[0]]} (counting from 0)"
        )

    def unfit_for_levels(self) -> str | None:
        """If this is text with units, or nearly unique to each row, a message that says so. Else None."""
        if not self.is_text:
            return None
        levels, rows = self.values.categories, len(self.values)
        if len(levels) > _MOST_DOSES or rows < 2 * len(levels):
            sample = levels[:: len(levels) // _SAMPLED + 1]
            units = Counter(match[1] or match[2] for match in map(_MEASUREMENT.fullmatch, sample) if match)
            if units and 2 * sum(count for _, count in units.most_common(2)) > len(sample):
                return f"column {self.name!r} holds numbers with a unit as text, such as {self.values[0]!r}"
        if rows > 4 and len(levels) > 0.9 * rows:
            return (
                f"column {self.name!r} has {len(levels):,} levels in {rows:,} rows, such as {self.values[0]!r}, "
                "and would give nearly every row a coefficient of its own"
            )
        return None

    def require(self, kind: str, role: str, other_mend: str = "") -> None:
        if self.kind != kind and self.present.any():
            if cause := self.misread_as_text():
                raise TypeError(f"{cause}, but {role} needs {kind}: convert the column")
            held = "text" if self.is_text else self.kind
            raise TypeError(
                f"column {self.name!r} holds {held}, but {role} needs {kind}: convert the column{other_mend}"
            )


def sorted_levels(values: Any) -> pd.Categorical:
    """Whole numbers become integers, since a missing value is enough to make a frame hold them as floats."""
    codes, levels = pd.factorize(values, sort=True)
    if levels.dtype.kind == "f" and (abs(levels) < 2**53).all() and (levels % 1 == 0).all():
        levels = levels.astype(np.int64)
    return pd.Categorical.from_codes(codes, pd.Index(levels), validate=False)


def _from_objects(name: str, values: Array) -> Any:
    kind = pd.api.types.infer_dtype(values)
    if kind in ("integer", "boolean"):
        return np.array(values.tolist())
    if kind in ("floating", "mixed-integer-float", "decimal", "empty"):
        return values.astype(float)
    if kind in ("date", "datetime"):
        return pd.to_datetime(values, utc=True).tz_localize(None).to_numpy()
    if kind == "timedelta":
        return pd.to_timedelta(values).to_numpy()
    if kind in ("string", "period", "interval", "time"):
        return sorted_levels(values)
    types = {type(value).__name__: value for value in values[::-1]}
    found = " and ".join(f"{value!r:.40} ({kind})" for kind, value in sorted(types.items()))
    raise TypeError(f"column {name!r} must hold one of numbers, text, dates or booleans, but holds {found}")


def is_frame(data: object) -> bool:
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)


class FrameReader:
    """A caller's frame. Only the columns that are asked for are read."""

    def __init__(self, data: Any) -> None:
        frame = nw.from_native(data, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            mend = ": collect it first" if isinstance(frame, nw.LazyFrame) else ""
            raise TypeError(f"data must be a pandas or Polars frame or an Arrow table, not {type(data).__name__}{mend}")
        self.frame, self.names, self.length = frame, frame.columns, len(frame)
        self._names, self._read = set(self.names), dict[str, Column]()

    def absent(self, name: str, role: str) -> str:
        """The error message for a name that is not a column."""
        message = f"{role} names {name!r}, but the frame has no such column"
        if name in getattr(nw.maybe_get_index(self.frame), "names", ()):
            return f"{message}: it is in the index, so pass data.reset_index()"
        if len(self.names) == 1 and str(name) in (parts := re.split(r"[;,\t|]", str(self.names[0]))) and parts[1:]:
            return f"{message}: its only one is {self.names[0]!r:.80}, so the file was read with the wrong separator"
        plain = {str(other).strip().lower(): other for other in self.names}
        if close := difflib.get_close_matches(str(name).lower(), plain, n=1):
            meant = plain[close[0]]
            quote = role == "the formula" and not str(meant).isidentifier()
            return f"{message}; did you mean {meant!r}{', which a formula writes in `backticks`' if quote else ''}?"
        return f"{message}; it has {', '.join(map(repr, self.names[:20]))}{', ...' if len(self.names) > 20 else ''}"

    def column(self, name: str, role: str) -> Column:
        if name not in self._names:
            raise ValueError(self.absent(name, role))
        if name not in self._read:
            self._read[name] = read_column(name, self.frame.get_column(name))
        return self._read[name]

    def complete(self, columns: Iterable[Column]) -> Array:
        """Which rows have a value in every one of `columns`."""
        rows = np.ones(self.length, bool)
        for column in columns:
            rows &= column.present
        return rows


def _labels(name: str, values: pd.Categorical, present: Array, declared: bool, has_order: bool = False) -> Column:
    """A categorical `Column`. Text is trimmed, and counts as missing if empty, as some readers give for empty cells."""
    if values.categories.inferred_type != "string":
        return Column(name, values, present, has_order=has_order)
    trimmed = values.categories.str.strip()
    if (is_trimmed := not trimmed.equals(values.categories)) or (trimmed == "").any():
        places, levels = pd.factorize(trimmed.where(trimmed != ""), sort=not has_order)
        filled = (codes := places[values.codes]) >= 0
        present[present], values = filled, pd.Categorical.from_codes(codes[filled], levels, values.ordered)
    return Column(name, values, present, not declared, has_order, is_trimmed)


def without_unused_levels(values: pd.Categorical) -> pd.Categorical:
    """To find that all are used, pandas would sort the rows."""
    counts = np.bincount(np.add(values.codes, 1, dtype=np.intp), minlength=len(values.categories) + 1)
    return values if counts[1:].all() else values.remove_unused_categories()


def _distinct(series: nw.Series) -> tuple[Array, Array]:
    """The distinct labels, and each row's index among them, found without a Python object for each row."""
    if series.implementation.is_pandas():
        places, labels = pd.factorize(series.to_native())
        return np.asarray(labels), places
    text = series.cast(nw.String)
    labels = as_numpy(text.unique())
    return labels, text.replace_strict(list(labels), range(len(labels)), return_dtype=nw.Int64).to_numpy()


def read_column(name: str, series: nw.Series) -> Column:
    series, declared, order = decode_column(series)
    dtype = series.dtype
    # Drop nulls before converting, or integers would become floats, and large keys would collide.
    has_nulls = not dtype.is_float() and series.null_count()
    present = ~series.is_null().to_numpy().astype(bool) if has_nulls else np.ones(len(series), bool)
    series = series if present.all() else series.drop_nulls()
    coded = len(series) and isinstance(dtype, nw.String | nw.Categorical | nw.Enum)
    values, places = _distinct(series) if coded else (series.to_numpy(), slice(None))
    if values.dtype.kind in "OUT" and not declared:
        values = _from_objects(name, values.astype(object, copy=False))[places]
    if not isinstance(values, pd.Categorical) and (values.ndim != 1 or not (declared or values.dtype.kind in _KINDS)):
        raise TypeError(f"column {name!r} must hold real numbers, text, dates or booleans, but holds {series.dtype}")
    if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
        present[present if has_nulls else slice(None)], values = ~gaps, values.take(np.flatnonzero(~gaps))
    if values.dtype == np.float16:  # of which pandas makes no index
        values = values.astype(float)
    if order is not None:
        return _labels(name, pd.Categorical(values, dtype=order)[places], present, declared, has_order=True)
    if declared:
        return _labels(name, sorted_levels(values)[places], present, declared)
    if isinstance(values, pd.Categorical):
        return _labels(name, values, present, declared=False)
    return Column(name, values, present, zone=getattr(series.dtype, "time_zone", None))
