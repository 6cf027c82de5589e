"""Decodes Arrow's dictionary, run-end and view encodings, which most of its kernels and its null count ignore.

Arrow is optional, and is imported only for a column that it holds.
"""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from gpuaurora._types import Array


def _chunks(series: nw.Series) -> Any:
    """The chunked array of a column that Arrow holds, in a table or for pandas. Otherwise None."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return native
    return native.array.__arrow_array__() if isinstance(native.dtype, pd.ArrowDtype) else None


def _is_dictionary(values: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_dictionary(values.type)


def _plain(values: Any) -> Any:
    """A chunked array without dictionary, run-end or view encoding; the same object if it has none."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if _is_dictionary(values):  # each chunk has its own
        parts = values.chunks or [pa.array([], values.type)]
        return pa.chunked_array([_plain(part.dictionary).take(part.indices) for part in parts])
    if pa.types.is_run_end_encoded(values.type):
        return pc.run_end_decode(values)
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def as_numpy(series: nw.Series) -> Array:
    """Text as objects: an array of fixed width would lose the NULs that end a string."""
    return np.array(series.to_list(), object) if series.dtype == nw.String else series.to_numpy()


def decode_column(series: nw.Series) -> tuple[nw.Series, bool, pd.CategoricalDtype | None]:
    """The decoded series; whether it is declared categorical; and its categories, if their order is declared.

    Polars' Categorical and an unordered Arrow dictionary list categories by first appearance, which declares no order.
    """
    if (chunks := _chunks(series)) is None:
        order = series.to_native().dtype
        if series.implementation.is_polars() and isinstance(series.dtype, nw.Enum):
            order = pd.CategoricalDtype(list(series.dtype.categories), ordered=True)
        declared = isinstance(series.dtype, nw.Categorical | nw.Enum)
        return series, declared, order if isinstance(order, pd.CategoricalDtype) else None
    if (plain := _plain(chunks)) is chunks:
        return series, False, None
    order, declared = None, _is_dictionary(chunks)
    if declared and chunks.type.ordered and chunks.num_chunks:
        entries = [_plain(part.dictionary).drop_null().to_numpy(zero_copy_only=False) for part in chunks.chunks]
        order = pd.CategoricalDtype(pd.Index(np.concatenate(entries)).dropna().unique(), ordered=True)
    return nw.from_native(plain, series_only=True), declared, order


def take_native(series: nw.Series, rows: Array) -> Any:
    """The native series at these row numbers, in its own dtype if Arrow can pick rows of that."""
    if (chunks := _chunks(series)) is None:
        return series[rows].to_native()
    if not _is_dictionary(chunks) or any(part.dictionary.null_count for part in chunks.chunks):
        chunks = _plain(chunks)
    taken = chunks.take(rows)
    return taken if series.implementation.is_pyarrow() else pd.Series(pd.arrays.ArrowExtensionArray(taken))
