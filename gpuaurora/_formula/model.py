"""Reads a frame into arrays by a formula, with its weights and offset, and passes them to `lstsq` or `glm`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuaurora._api.glm import glm
from gpuaurora._api.lazy import fit_now
from gpuaurora._api.lstsq import lstsq
from gpuaurora._formula.design import DesignBuilder, matrices
from gpuaurora._formula.fits import FormulaFit, Origin, with_formula
from gpuaurora._formula.grammar import parse
from gpuaurora._formula.keys import GroupKeys, OrderedRolling, as_group_labels, key_series, number_rows
from gpuaurora._formula.syntax import ROLE, quoted
from gpuaurora._formula.table import Column, FrameReader
from gpuaurora._interop.precision import at_own_precision
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.labels import warn_of_lookalikes
from gpuaurora._layouts.rolling import Rolling
from gpuaurora._layouts.scan import Scan
from gpuaurora._types import Array


@dataclass(frozen=True)
class FormulaModel:
    response: DesignBuilder
    terms: DesignBuilder
    beside: dict[str, str]  # the columns of "weights" and "offset", where there are any

    def canonical_response(self) -> str:
        """The response's expression, as text that is equal for equal expressions."""
        (factor,) = self.response.factors.values()
        return factor.expression.canonical()

    def _columns(self, table: FrameReader, wanted: tuple[str, ...]) -> tuple[list[Column], dict[str, Column]]:
        columns = self.terms.columns(table)
        if "y" in wanted:
            (factor,) = self.response.factors.values()
            if (name := factor.expression.column) is not None and (column := table.column(name, ROLE)).kind == "labels":
                levels = column.values[:1].tolist()
                example = f"I({quoted(str(name))} == {levels[0]!r})" if levels else "I(...)"
                column.require("numbers", "the response", f", or for a yes or no write {example}")
            columns += self.response.columns(table)
        beside = {role: table.column(name, role) for role, name in self.beside.items() if role in wanted}
        for role, column in beside.items():
            column.require("numbers", role)
        return [*columns, *beside.values()], beside

    def read(
        self, table: FrameReader, wanted: tuple[str, ...], keys: tuple[Column, ...] = (), refuse_gaps: bool = False
    ) -> dict[str, Array]:
        """X, and those of y, weights and offset that are `wanted`. A row that lacks any of their columns is NaN."""
        columns, beside = self._columns(table, wanted)
        for column in () if self.terms.is_fixed else {each.name: each for each in (*columns, *keys)}.values():
            if table.length and not len(column.values):
                raise ValueError(f"column {column.name!r} has no value in any row, so every row would be dropped")
            if column.is_text:
                warn_of_lookalikes(f"column {column.name!r}", column.values.categories.tolist())
        for column in (*columns, *keys) if refuse_gaps else ():
            if not column.present.all():
                raise ValueError(
                    f"column {column.name!r} has no value in row {column.present.argmin()} (counting from 0), and "
                    'nan_policy is "raise"; "omit" would drop such rows'
                )
        designs = [self.terms, self.response] if "y" in wanted else [self.terms]
        X, *responses = matrices(designs, table, table.complete([*columns, *keys]), refuse_gaps)
        arrays = {"X": X}
        for y in responses:
            if y.shape[1] != 1:
                raise ValueError(f"the response must be one column of numbers, but gives {list(self.response.names)}")
            arrays["y"] = y[:, 0]
        return arrays | {role: column.as_floats() for role, column in beside.items()}

    def at_input_precision(self, table: FrameReader, X: Array) -> Array:
        """`X` in a form whose rank is found at float32 precision, where the frame's columns are float32."""
        if not any(column.values.dtype == "float32" for column in self.terms.columns(table)):
            return X
        with np.errstate(all="ignore"):
            is_single = ((X.astype(np.float32) == X) | np.isnan(X)).all(axis=0)
            return at_own_precision(X, is_single & (X % 1 > 0).any(axis=0))  # whole numbers were never rounded


def _names(value: Any, role: str, several: bool) -> list[Any]:
    names = [] if value is None else list(value) if several and isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str | int) for name in names) or len(names) > 1000:
        wanted = "a column, or a list of such names" if several else "a column"
        raise TypeError(f"{role} must be the name of {wanted}, not {type(value).__name__}: put the values in the frame")
    return list(dict.fromkeys(names))


def fit_frame(
    formula: str, data: Any, roles: dict[str, Any], context: Mapping[str, Any], options: dict[str, Any]
) -> FormulaFit:
    """`roles` has the arguments that name columns. `options` go to `glm` if they include a family, else to `lstsq`."""
    named = {role: _names(value, role, role.endswith("by")) for role, value in roles.items()}
    taken = {name for names in named.values() for name in names}
    if isinstance(data, str) and not isinstance(formula, str):
        raise TypeError("the formula comes first, and the frame second")
    table = FrameReader(data)
    sides = parse(formula, table, taken, context)
    model = FormulaModel(*sides, {role: named[role][0] for role in ("weights", "offset") if named[role]})
    by, order_by = ([table.column(name, role) for name in named[role]] for role in ("by", "order_by"))

    over, groups, index = options.pop("over", None), None, None
    if isinstance(over, Rolling):
        over, shown = OrderedRolling(over, table, by, order_by), np.arange(table.length)
        index = nw.maybe_get_index(table.frame)
        if index is not None and not order_by:
            over._warn_of_disorder(index, "Sort the rows or pass order_by=, and give several series by=")
    elif order_by:
        raise ValueError("order_by orders the rows of windows, so it needs over=ga.Rolling(...)")
    elif isinstance(over, Groups) or (by and over is not None):
        raise ValueError("with a frame, name the groups' column in by=; beside it, over can only be ga.Rolling(...)")
    elif by:
        numbers, shown = number_rows(table, by)
        over, groups = Groups(as_group_labels(numbers)), GroupKeys.at(by, shown)

    arrays = model.read(table, ("y", "weights", "offset"), (*by, *order_by), options["nan_policy"] == "raise")
    if not model.terms.names:
        raise ValueError(f"the formula {formula!r} gives no columns; for an intercept alone, write ~ 1")
    arrays["X"] = model.at_input_precision(table, arrays["X"])
    if "family" not in options and "offset" in arrays:
        arrays["y"] = arrays["y"] - arrays.pop("offset")
    solve: Any = glm if "family" in options else lstsq
    fit = fit_now(solve, **arrays, over=over, **options)

    caption = formula.strip()
    for role, words in (("by", "by"), ("order_by", "in order of")):
        caption += f", {words} {' and '.join(map(str, named[role]))}" if named[role] else ""
    keys = {column.name: key_series(table, column, shown) for column in (*by, *order_by)}
    names = (*model.terms.names, *(["(scanned)"] if isinstance(over, Scan) else []))
    origin = Origin(
        model, groups, keys, table.frame.implementation, isinstance(over, Rolling), index, tuple(named["by"])
    )
    return with_formula(fit, origin, names, caption)
