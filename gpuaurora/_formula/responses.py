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

_NUMBERED = re.compile(r"(column_|V)\d+")  # what Polars and R call columns that have no names


def _as_text(labels: Iterable[Any]) -> list[str]:
    """Labels as a file's header spells them, since a reader takes the same names for numbers or dates in a column."""
    whole = (int(label) if isinstance(label, float) and label.is_integer() else label for label in labels)
    return [str(label).strip().removesuffix(" 00:00:00") for label in whole]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _row_labels(table: FrameReader) -> pd.Index:
    index = nw.maybe_get_index(table.frame)
    return pd.RangeIndex(table.length) if index is None else index


def _words(label: str) -> str:
    """Its runs of letters and of digits, as ``<wt><1>``. A program may change case, punctuation and leading zeros."""
    return "".join(f"<{word.lstrip('0') or 0}>" for word in re.findall(r"\d+|[^\W\d_]+", label.lower())) or "<>"


def _are_in_place(names: list[str], header: list[str]) -> bool:
    """Whether the header has each name in turn as part of a label, as s1 is of ``S1_L002.bam``."""
    labels = iter(map(_words, header))
    return all(any(name in label for label in labels) for name in map(_words, names))


def _are_misplaced(names: list[str], header: list[str]) -> bool:
    """Whether one of the first names is part of another's label, so that pairing by position would be wrong."""
    whole = "|".join(labels := list(map(_words, header)))
    pairs = zip(map(_words, names[:1000]), labels, strict=False)
    return any(name not in label and name in whole for name, label in pairs)


def _respelt(header: list[str], names: list[str]) -> list[str]:
    """The header with the names for the labels that a program made of them, all in one way, such as ``bam/WT.1.bam``.

    It is unchanged unless there is just one such way. Bare numbers are sought in no longer label: S1 need not be 1.
    """
    if set(names) <= set(header):
        return header
    labels, spelt = list(map(_words, header)), dict(zip(map(_words, names), names, strict=True))
    first, count = _words(names[0]), Counter(labels)
    is_numbered = not any(letter.isalpha() for name in names for letter in name)
    patterns = {"*"} if is_numbered else {label.replace(first, "*") for label in labels if first in label}
    patterns = {pattern for pattern in patterns if all(count[pattern.replace("*", name)] == 1 for name in spelt)}
    if len(patterns) != 1 or len(spelt) < len(names):
        return header
    pattern = patterns.pop()
    found = {pattern.replace("*", words): name for words, name in spelt.items()}
    return [found.get(label, given) for label, given in zip(labels, header, strict=True)]


def _name_like(table: FrameReader, columns: dict[str, list[str]], header: list[str]) -> dict[str, list[str]]:
    """The columns that may name the samples: text that hardly repeats, or else numbers that the header spells."""
    words, text, numbers = set(re.findall("<.*?>", "".join(map(_words, header)))), {}, {}
    for name, values in columns.items():
        if len(set(values)) <= 0.75 * table.length or values == _as_text(range(table.length)):
            continue
        if not table.frame[name].dtype.is_numeric():
            text[name] = values
        elif sum(_words(value) in words for value in values) > 0.75 * table.length:
            numbers[name] = values
    return text or numbers


def _are_all_in(header: list[str], names: list[str]) -> bool:
    return set(names) <= set(_respelt(header, names))


def _the_one(columns: dict[str, list[str]]) -> list[str]:
    if len(orders := {tuple(values): name for name, values in columns.items()}) > 1:
        raise ValueError(
            f"the columns {_listed(list(orders.values()))} of data could each name the samples, in different "
            "orders: make the right one the index, or drop the others"
        )
    return next(iter(columns.values()))


def _sample_names(table: FrameReader, labels: pd.Index) -> list[str] | None:
    """The names by which the frame's rows are sought among `labels`, or None if they pair by position.

    They are its index, or the column that has most of the labels: `read_csv` and Polars leave the names in a column.
    """
    index, header = _row_labels(table), _as_text(labels)
    own, present = _as_text(index), set(header)
    if is_default(labels):
        return own if set(own) == present else None
    if not is_default(index) and _are_all_in(header, own):
        return own
    columns = {name: _as_text(table.frame.get_column(name).to_list()) for name in table.names}
    if whole := {name: each for name, each in columns.items() if len(present.intersection(each)) == table.length}:
        return _the_one(whole)
    if set(own) <= present or not (is_default(index) or present.isdisjoint(own)):
        return own
    columns = _name_like(table, columns, header)
    if whole := {name: each for name, each in columns.items() if _are_all_in(header, each)}:
        return _the_one(whole)
    has_no_names = not columns or all(map(_NUMBERED.fullmatch, header[-table.length :]))
    if index.dtype.kind != "i" or has_no_names or any(_are_in_place(each, header) for each in columns.values()):
        return None if is_default(index) else own
    return max(columns.values(), key=lambda each: (_are_misplaced(each, header), len(set(each))))  # to be refused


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
        if len(header) == len(samples) and not _are_misplaced(samples, header):
            mend += f", or pass np.asarray({name}) to pair them by position"
        raise ValueError(f"{name} has no column for the samples {_listed(lacking)} in data{others}. {mend}")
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
    header, known = _respelt(header, samples or []), set(samples or ())
    # Text says what a row is, unless it is a sample's column, which one stray word is enough to turn into text.
    text = [
        j for j, values in odd.items() if header[j] not in known and pd.api.types.infer_dtype(values) not in NUMBERS
    ]
    text = [j for j in text if samples or not j or not read(j).misread_as_text()]
    models, kept = _model_labels(frame, text), [j for j in range(len(header)) if j not in text]
    could_be_samples = len(models) == table.length and not is_default(models) and known.isdisjoint(header)
    in_rows = could_be_samples and _sample_names(table, models)
    if in_rows and set(in_rows) == set(_respelt(_as_text(models), in_rows)):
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
