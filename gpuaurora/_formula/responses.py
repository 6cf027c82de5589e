"""Matches the columns of a table of responses, weights, offsets or scanned values with the rows of a frame."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.axes import are_equal, is_default, kind_of, places
from gpuaurora._formula.factor import NUMBERS
from gpuaurora._formula.grammar import NAMELESS
from gpuaurora._formula.storage import decode_column
from gpuaurora._formula.table import Column, FrameReader, is_frame, read_column
from gpuaurora._layouts.scan import Scan
from gpuaurora._types import Array


def _as_text(labels: Iterable[Any]) -> list[str]:
    """Labels as a file's header spells them, since a reader takes the same names for numbers or dates in a column."""
    whole = (int(label) if isinstance(label, float) and label.is_integer() else label for label in labels)
    return [str(label).strip().removesuffix(" 00:00:00") for label in whole]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _row_labels(table: FrameReader) -> pd.Index:
    index = nw.maybe_get_index(table.frame)
    return pd.RangeIndex(table.length) if index is None else index


def _words(label: str) -> list[str]:
    """Its runs of letters and of digits, without what a program changes: case, punctuation and leading zeros."""
    return [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", label.lower())]


def _are_misplaced(names: list[str], header: list[str]) -> bool:
    """Whether pairing by position would be wrong, since a name is part of another's label, as s1 is of ``S1.bam``."""
    names, header = ([f" {' '.join(_words(each))} " for each in labels] for labels in (names, header))
    whole = "|".join(header)
    return any(name not in label and name in whole for name, label in zip(names, header, strict=False))


def _sample_names(table: FrameReader, labels: pd.Index) -> list[str] | None:
    """The names by which the frame's rows are sought among `labels`, or None if they pair by position.

    They are its index, or the column that has most of the labels: `read_csv` and Polars leave the names in a column.
    """
    index, header = _row_labels(table), set(_as_text(labels))
    own = _as_text(index)
    if is_default(labels):
        return own if set(own) == header else None
    if not is_default(index) and set(own) <= header:
        return own
    columns = {name: _as_text(table.frame.get_column(name).to_list()) for name in table.names}
    shared = {name: len(header.intersection(values)) for name, values in columns.items()}
    if whole := {tuple(columns[name]): name for name in columns if shared[name] == table.length}:
        if len(whole) > 1:
            raise ValueError(
                f"the columns {_listed(list(whole.values()))} of data could each name the samples, in different "
                "orders: make the right one the index, or drop the others"
            )
        return list(next(iter(whole)))
    if set(own) <= header or not (is_default(index) or header.isdisjoint(own)):
        return own
    words = {word for label in header for word in _words(label)}
    for name, values in columns.items():
        is_name = len(set(values)) > 0.75 * table.length and values != own
        if table.frame[name].dtype.is_numeric():  # it may be a covariate, unless the header spells its numbers
            is_name &= shared[name] > 0.75 * table.length or len(words.intersection(values)) == table.length
        if is_name and _are_misplaced(values, _as_text(labels)):
            return values
    return None if is_default(index) else own


def _order(name: str, samples: list[str], header: list[str]) -> Array:
    """The place of each sample in the header. It raises unless the two have the same names, once each."""
    if samples == header:
        return np.arange(len(header))
    if unnamed := [row for row, label in enumerate(samples) if label in ("", "nan", "None", "<NA>", "NaT")]:
        raise ValueError(f"the sample in row {unnamed[0]} of data (counting from 0) has no name: name it, or drop it")
    for names, where in (samples, "the samples in data"), (header, f"the columns of {name}"):
        if twice := [label for label, count in Counter(names).items() if count > 1]:
            raise ValueError(f"{twice[0]!r} occurs twice among {where}, so they cannot be matched: rename or drop one")
    known, present = set(samples), set(header)
    lacking, extra = [each for each in samples if each not in present], [each for each in header if each not in known]
    if lacking:
        close = difflib.get_close_matches(lacking[0], extra, n=1, cutoff=0.3)
        others = f", and has {_listed([*close, *(label for label in extra if label not in close)])}" * bool(extra)
        mend = "Give the two the same names" if extra else "Drop those rows from data"
        raise ValueError(
            f"{name} has no column for the samples {_listed(lacking)} in data{others}. {mend}, or pass "
            f"np.asarray({name}) to pair them by position"
        )
    if extra:
        raise ValueError(
            f"{name} has the columns {_listed(extra)}, which are not among the samples in data: drop them. One that "
            "names the models must be the index, or hold text"
        )
    return np.asarray(places(tuple(samples), tuple(header)))


def _as_pandas(value: Any, name: str) -> pd.DataFrame:
    if isinstance(frame := nw.from_native(value), nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame: collect it first")
    columns = {
        name: value[name] if dtype.is_integer() or dtype.is_float() else decode_column(frame[name])[0]
        for name, dtype in frame.schema.items()
    }
    return pd.DataFrame({name: column.to_numpy() for name, column in columns.items()}, copy=False)


def _model_labels(frame: pd.DataFrame, text: list[int]) -> pd.Index:
    """The index, or the first column of text where the index only numbers the rows."""
    if not text or frame.index.name is not None or frame.index.dtype.kind != "i":
        return frame.index
    name = frame.columns[text[0]]
    return pd.Index(frame.iloc[:, text[0]]).rename(None if NAMELESS.fullmatch(str(name)) else name)


def _refuse_shape(name: str, shape: tuple[int, ...], rows: int, mend: str = "") -> None:
    if shape[-1:] != (rows,):
        mend = f": pass {name}.T" if shape[-2:-1] == (rows,) else mend
        raise ValueError(
            f"{name} must have a column for each of the {rows:,} rows of data, but its shape is {shape}{mend}"
        )


def _from_frame(frame: pd.DataFrame, name: str, table: FrameReader) -> tuple[pd.DataFrame, bool]:
    """The numbers, with a column for each of the table's rows in turn; and whether that changed their order."""
    if len(frame.columns) and NAMELESS.fullmatch(str(frame.columns[-1])) and frame.iloc[:, -1].isna().all():
        frame = frame.iloc[:, :-1]  # each line of its file ended with a separator
    index, header = _row_labels(table), _as_text(frame.columns)
    odd = {j: frame.iloc[:, j].rename(None) for j, dtype in enumerate(frame.dtypes) if dtype.kind not in "biuf"}

    def read(j: int) -> Column:
        return read_column(header[j], nw.from_native(odd[j], series_only=True))

    samples = header if are_equal(index, frame.columns) else _sample_names(table, frame.columns)
    known = set(samples or ())
    # Text says what a row is, unless it is a sample's column, which one stray word is enough to turn into text.
    text = [
        j for j, values in odd.items() if header[j] not in known and pd.api.types.infer_dtype(values) not in NUMBERS
    ]
    text = [j for j in text if samples or not j or not read(j).misread_as_text()]
    models, kept = _model_labels(frame, text), [j for j in range(len(header)) if j not in text]
    could_be_samples = len(models) == table.length and not is_default(models) and known.isdisjoint(header)
    if could_be_samples and set(_sample_names(table, models) or ()) == set(_as_text(models)):
        raise ValueError(f"{name} has a row for each sample in data, but needs a column for each: transpose it")
    if not kept and table.length:
        raise ValueError(
            f"{name} has no column of numbers among {header!r:.200}: if it came from a file, check the separator, the "
            "decimal mark and which line is the header"
        )
    if samples is None:
        order = np.arange(len(kept))
        mend = f", with numbers in the columns {_listed([header[j] for j in kept])}"
        _refuse_shape(name, (len(frame), len(kept)), table.length, mend)
    else:
        order = _order(name, samples, [header[j] for j in kept])
    frame = frame.copy(deep=False)
    for j in odd.keys() - text:
        (column := read(j)).require("numbers", name)
        frame.isetitem(j, column.as_floats())
    is_moved = bool((order != np.arange(len(order))).any())
    frame = frame.iloc[:, np.array(kept, int)[order]] if text or is_moved else frame
    is_plain = len(kinds := set(frame.dtypes)) == 1 and isinstance(kinds.pop(), np.dtype)
    values = frame.to_numpy() if is_plain else frame.to_numpy(float, na_value=np.nan)
    return pd.DataFrame(values, models, index, copy=False), is_moved


def _matched(value: Any, name: str, table: FrameReader) -> tuple[Any, bool]:
    if kind_of(value) == "pandas":
        value = value.iloc[:, 0] if value.shape == (table.length, 1) != (1, 1) and name != "response" else value
        frame, is_moved = _from_frame(value if value.ndim == 2 else value.to_frame().T, name, table)
        return frame if value.ndim == 2 else frame.iloc[0], is_moved
    if is_frame(value):
        return _from_frame(_as_pandas(value, name), name, table)
    if isinstance(value, str | dict):
        raise TypeError(f"{name} must be a table or an array, not {type(value).__name__}")
    value = value if hasattr(value, "shape") else as_array(value, name)
    if kind_of(value) is None and not np.isnan(value.shape).any():
        _refuse_shape(name, tuple(value.shape), table.length)
    return value, False


def labelled(arrays: dict[str, Array], given: dict[str, Any], table: FrameReader, terms: Any) -> dict[str, Any]:
    """The `arrays` that were read from the frame, and the arguments `given` beside it, with the same labels of rows.

    The labels of the models are left for `by_labels` to match, and the response is returned as y.
    """
    index, bare, moved = _row_labels(table), [], []
    found = {name: pd.Series(values, index, copy=False) for name, values in arrays.items() if name != "X"}
    found["X"] = pd.DataFrame(arrays["X"], index, list(terms), copy=False)
    for name, value in given.items():
        if name == "over":
            made_from, found[name] = getattr(value, "_made_from", None), value
            if isinstance(value, Scan) and made_from:
                found[name] = Scan(**made_from | {"columns": _matched(made_from["columns"], "columns", table)[0]})
            bare += [name] * (isinstance(value, Scan) and not made_from)
        else:
            values, is_moved = _matched(value, name, table)
            found["y" if name == "response" else name] = values
            moved += [name] * is_moved
            bare += [name] * (kind_of(values) is None)
    if bare and "response" in moved:
        raise ValueError(
            f"the columns of response are in another order than the rows of data, and {bare[0]} has no labels to say "
            "which it follows: give it the samples' names, or put the two in one order"
        )
    return found
