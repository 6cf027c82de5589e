"""Fits that remember their formula, and so take and give frames."""

from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from gpuaurora._batch.arguments import as_array, broadcast_batch, is_sparse
from gpuaurora._batch.axes import is_default, mask_along, places
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.lazy import dask_array
from gpuaurora._device.choice import destination_of
from gpuaurora._formula.keys import GroupKeys, with_dates_read
from gpuaurora._formula.responses import labelled
from gpuaurora._formula.table import FrameReader, is_frame, read_column
from gpuaurora._interop.boundary import any_library
from gpuaurora._interop.labelled import by_labels
from gpuaurora._layouts.row_matching import ByColumn, ByGroup, ByWindow
from gpuaurora._results import frames
from gpuaurora._results.fit import Fit
from gpuaurora._results.generalised import GLMFit
from gpuaurora._results.linear import LinearFit
from gpuaurora._types import Array


def _as_operand(values: Any) -> Array:
    return as_array(values, "the response or its offset") if (lazy := dask_array(values)) is None else lazy


def plus_offset(values: Any, offset: Any, sign: int = 1) -> Array:
    """``values + sign * offset``, in float64, where either of them lives."""
    if is_sparse(values):
        raise ValueError(
            'less its offset, a sparse response would be dense: pass family="gaussian", which needs no copy'
        )
    pair = _as_operand(values), _as_operand(offset)
    broadcast_batch(response=(pair[0], 1), offset=(pair[1], 1))
    backend = destination_of([getattr(each, "_meta", each) for each in pair])
    with backend.activate():
        values, offset = (as_float64(backend.put(each)) if dask_array(each) is None else each for each in pair)
        return values + np.float64(sign) * offset


@dataclass(frozen=True)
class Origin:
    """What a fit keeps of its call and its frame."""

    model: Any
    groups: GroupKeys | None
    keys: dict[str, Any]  # the `by` and `order_by` columns as native series, with an entry for each model
    library: nw.Implementation
    per_row: bool  # whether there is a model for each row
    index: Any  # the pandas index of those rows, or None
    by: tuple[str, ...]  # those of the `keys` that name a group, and not a time


class FormulaFit(Fit):
    _origin: Origin

    @property
    def groups(self) -> Array:
        """The key of each model of a fit with `by`; tuples, if that names several columns."""
        if self._origin.groups is None:
            raise AttributeError("only a fit made with by=, and without windows, has groups")
        return self._origin.groups.index.to_numpy()[self._stored["number"]]

    @property
    def _response(self) -> str | None:
        """The response as text that is equal for equal expressions, or None for a table. It includes no offset."""
        return self._origin.model.canonical_response()

    @property
    def _term_columns(self) -> dict[str, list[int]]:
        return self._origin.model.terms.term_columns()

    def _in_own_order(self, mask: Any) -> Any:
        origin = self._origin
        if origin.groups is not None and not is_default(mask.index):
            labels = origin.groups.index
        elif origin.index is not None:
            labels = origin.index
        else:
            return super()._in_own_order(mask)
        return mask_along(mask, labels[self._stored["number"]]) if len(self.shape) == 1 else mask

    def _mismatched_rows(self, table: FrameReader) -> Array:
        """The mask of the rows whose window belongs to another group, or whose `order_by` is missing on one side.

        A row may come after its window, as in a forecast. It raises if a window ends after its row.
        """
        numbers, origin = self._stored["number"], self._origin
        # Lead: the sign of (the window's end - the row's time).
        mismatched, lead = np.zeros(table.length, bool), np.zeros(table.length)
        index = nw.maybe_get_index(table.frame)
        has_keys = origin.keys and origin.keys.keys() <= set(table.names)
        if not (has_keys or index is None or origin.index is None or is_default(index)) and numbers.ndim == 1:
            own = origin.index[numbers]
            if len(own) == len(index) and not own.equals(index) and places(own, index) is not None:
                raise ValueError(
                    "each row goes with its own window, but the index shows the fitted rows in another order: pass "
                    "them in the same order"
                )
        for name, key in origin.keys.items() if numbers.shape == mismatched.shape else ():
            fitted = nw.from_native(key, series_only=True)
            is_whole = len(fitted) == table.length
            if name not in table.names and is_whole and (numbers == np.arange(table.length)).all():
                continue
            both = read_column(name, fitted[numbers]), table.column(name, "the fit of these windows")
            ours, theirs = both if name in origin.by else map(with_dates_read, both)
            signs = ours.compare(theirs)
            if is_whole and signs.any():
                raise ValueError(
                    f"each row goes with its own window, but {name!r} in row {(signs != 0).argmax()} (counting from 0) "
                    "is not as it was in the fit: pass the rows that were fitted, in the same order"
                )
            if name in origin.by:
                mismatched |= signs != 0
            else:
                lead = np.where(lead == 0, signs, lead)
        if (is_late := (lead > 0) & ~mismatched).any():
            raise ValueError(
                f"row {is_late.argmax()} (counting from 0) would be given a window that ends after it. To forecast "
                "each row from the window before it, in a frame of any order, pass lag=1 with the whole fit and frame"
            )
        return mismatched | np.isnan(lead)

    def _given_again(self, method: str, wanted: tuple[str, ...], options: dict[str, Any]) -> dict[str, Any]:
        """Remove from `options` the tables and arrays that a fit with `response` takes beside the frame."""
        model = self._origin.model
        if model.response is not None:
            return {}
        given = {}
        for role in ("response", *model.beside):
            values = options.pop(role, None)
            if ("y" if role == "response" else role) not in wanted:
                continue
            if values is not None:
                given[role] = values
            elif model.beside.get(role) is None:
                raise ValueError(f"the fit's {role} did not come from the frame, so {method} needs {role}= too")
        return given

    @any_library
    def _on_rows(self, method: str, data: Any, wanted: tuple[str, ...], *args: Any, **options: Any) -> Array:
        """Call the base class's `method` on the arrays that the formula reads from the frame `data`."""
        on_arrays = getattr(super(), method)
        if not is_frame(data):
            if isinstance(data, dict) or "groups" in options:
                raise TypeError(f"this fit came from a formula, so pass {method} a frame with the columns that it read")
            return on_arrays(data, *args, **options)
        given = self._given_again(method, wanted, options)
        if args or options.keys() - {"which", "kind", "columns", "lag"}:
            if self._origin.model.response is None:
                raise TypeError(f"{method} takes a frame, and by name what it needs of response=, weights= and offset=")
            raise TypeError(f"{method} reads the response, weights, offset and groups from the frame: pass only that")
        table, groups = FrameReader(data), self._origin.groups
        arrays = self._origin.model.read(table, tuple(role for role in wanted if role not in given))
        if groups is not None and self.shape and isinstance(self._matching, ByGroup):
            arrays["groups"] = groups.find(table)
        if isinstance(self._matching, ByWindow) and (mismatched := self._mismatched_rows(table)).any():
            arrays["X"] = np.where(mismatched[:, None], np.nan, arrays["X"])
        if isinstance(self._matching, ByColumn) and "columns" not in options:
            raise ValueError("the frame holds only the covariates, so pass the scanned terms as columns=")
        given |= {"columns": options.pop("columns")} if options.get("columns") is not None else {}
        if given:
            arrays = labelled(arrays, given, table, self._origin.model.terms.names)
            arrays = by_labels(self._on_rows, dict, (), arrays, self)
        offset = arrays.pop("offset", None) if isinstance(self, LinearFit) else None  # `lstsq` knows no offset
        if offset is not None and "y" in arrays:
            arrays["y"] = plus_offset(arrays["y"], offset, -1)
        result = on_arrays(arrays.pop("X"), **arrays, **options)
        if offset is None or method != "predict":
            return result
        return plus_offset(result, ByColumn.by_trait(self.shape, _as_operand(offset)))

    def predict(self, X_new: Any, *args: Any, **options: Any) -> Array:
        """For each row of a frame, by its own model. NaN where it has a missing value, or a key that was not fitted."""
        return self._on_rows("predict", X_new, ("offset",), *args, **options)

    def residuals(self, X: Any, *args: Any, **options: Any) -> Array:
        """For each row of a frame, which also gives the response, weights and offset."""
        weights = ("weights",) if isinstance(self, GLMFit) and options.get("kind", "response") != "response" else ()
        return self._on_rows("residuals", X, ("y", "offset", *weights), *args, **options)

    def leverage(self, X: Any, *args: Any, **options: Any) -> Array:
        """For each row of a frame, which also gives the weights and offset."""
        return self._on_rows("leverage", X, ("weights", "offset"), *args, **options)

    def _key_columns(self) -> dict[str, Any]:
        if "number" not in self._stored:
            return {}
        numbers, keys = self._stored["number"].ravel(), self._origin.keys
        columns = {str(name): nw.from_native(key, series_only=True)[numbers].to_numpy() for name, key in keys.items()}
        index = self._origin.index
        if columns or index is None or is_default(index):
            return columns or {"row": numbers}
        return {str(index.name or "row"): index[numbers]}

    def _frame(self, terms: list[str], wide: bool) -> Any:
        origin, columns = self._origin, frames.results(self, terms, wide)
        if "number" in self._stored:
            numbers = self._stored["number"].ravel().repeat(1 if wide else len(terms))
            keys = {name: nw.from_native(key, series_only=True)[numbers] for name, key in origin.keys.items()}
            keys = {f"{name}_key" if name in {*columns, "row"} else name: key for name, key in keys.items()}
            columns = ({"row": numbers} if origin.per_row else {}) | keys | columns
        else:
            columns = frames.model_keys(self, 1 if wide else len(terms), columns) | columns
        if origin.library.is_pandas():
            plain = {name: v.to_native().array if isinstance(v, nw.Series) else v for name, v in columns.items()}
            # With the caller's index, a column of a wide frame can be assigned to theirs.
            return pd.DataFrame(plain, index=origin.index[numbers] if origin.per_row and wide else None)
        series = {str(name): _series(str(name), values, origin.library).to_native() for name, values in columns.items()}
        return nw.from_dict(series, backend=origin.library).to_native()  # type: ignore[arg-type]


def _series(name: str, values: Any, library: Any) -> nw.Series:
    if isinstance(values, pd.Categorical):
        return nw.new_series(name, list(values.categories), nw.String, backend=library)[values.codes.astype(np.int64)]
    if isinstance(values, pd.api.extensions.ExtensionArray):  # the labels of the models
        values = (
            np.asarray(values) if values.dtype.kind in "biufMm" else values.to_numpy(object, na_value=None).tolist()
        )
    return values if isinstance(values, nw.Series) else nw.new_series(name, values, backend=library)


class LinearFormulaFit(FormulaFit, LinearFit):
    """A `LinearFit` from `fit`."""


class GLMFormulaFit(FormulaFit, GLMFit):
    """A `GLMFit` from `fit`."""


def with_formula(plain: Fit, origin: Origin, names: tuple[str, ...], caption: str) -> FormulaFit:
    fit = object.__new__(GLMFormulaFit if isinstance(plain, GLMFit) else LinearFormulaFit)
    fit.__dict__.update(plain.__dict__, _origin=origin, _names=names, _caption=caption)
    if origin.per_row or origin.groups is not None:  # stored, so that indexing the fit indexes it too
        fit._stored = fit._stored | {"number": np.arange(len(fit))}
    return fit
