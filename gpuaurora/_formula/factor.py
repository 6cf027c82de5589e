"""One factor of a term: a column or an expression, with a value for each row that depends on that row alone."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.utils.cast import as_columns

from gpuaurora._formula import operations
from gpuaurora._formula.operations import Levels
from gpuaurora._formula.syntax import ROLE, Expression, quoted, routed
from gpuaurora._formula.table import FrameReader
from gpuaurora._types import Array

_SAMPLED = 20_000  # the most rows that are sampled to test whether an expression is row-wise
NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty")


def columns_of(values: Any) -> list[Any]:
    """A factor's values as a list of columns, before any levels are coded by contrasts."""
    if isinstance(values, Levels):
        return [values.values]
    columns = as_columns(values)
    return [np.asarray(column) for column in (columns.values() if isinstance(columns, dict) else [columns])]


def missing_in(values: Any) -> Array:
    """The mask of the rows where any column of a factor's values is missing."""
    return np.logical_or.reduce([pd.isna(column) for column in columns_of(values)])


def _as_factor_values(values: Any, rows: int) -> Any:
    """Validate an expression's result, and return it as floats, as `Levels`, or as several columns."""
    if not isinstance(values, Levels | FactorValues | dict) and np.ndim(values) == 1:
        series = operations.as_numbers(pd.Series(values, copy=False))
        is_number = pd.api.types.infer_dtype(series) in NUMBERS
        values = series.to_numpy(float, na_value=np.nan) if is_number else operations.categorical(series.rename(None))
    columns = columns_of(values) if isinstance(values, Levels | dict) or np.ndim(values) else [np.empty(())]
    if any(column.shape != (rows,) or np.iscomplexobj(getattr(column, "categories", column)) for column in columns):
        raise ValueError("it must give a real number or a level for each row")
    return values


def _agree(one: Any, other: Any) -> bool:
    one, other = np.asarray(one), np.asarray(other)
    if one.dtype.kind == other.dtype.kind == "f":
        size = abs(one[np.isfinite(one)]).max(initial=0)
        return np.allclose(one, other, rtol=1e-10, atol=1e-13 * size, equal_nan=True)
    known = ~pd.isna(one)
    return np.array_equal(known, ~pd.isna(other)) and np.array_equal(one[known], other[known])


class Factor:
    """A factor with the state of its transforms, such as centres and knots, which the first evaluation sets."""

    def __init__(self, label: str, written: str, expression: Expression, context: Mapping[str, Any]) -> None:
        """`label` is its name in a fit, and `written` the unambiguous spelling that is used if names clash."""
        self.label, self.written, self.expression = label, written, expression
        self._context = context
        self._state: dict[int, Any] = {}

    @property
    def columns(self) -> list[Any]:
        return list(self.expression.columns.values())

    @property
    def in_python(self) -> str:
        return self.label if self.label == self.written else quoted(self.label)

    def _inputs(self, table: FrameReader, rows: Array) -> dict[str, pd.Series]:
        """The expression's columns as series. Text that only goes into ``C()`` stays categorical, to save time."""
        is_levels = self.expression.is_levels and "C" not in self._context
        columns = {variable: table.column(name, ROLE) for variable, name in self.expression.columns.items()}
        return {
            variable: pd.Series(column.at(rows), name=column.name) if is_levels else column.typed(rows)
            for variable, column in columns.items()
        }

    def _run(self, inputs: Mapping[str, pd.Series], rows: int) -> Any:
        hooks = {
            "<binary>": operations.binary,
            "<unary>": operations.unary,
            "<call>": partial(operations.call_in_term, self._state, rows),
        }
        with np.errstate(all="ignore"):  # a row that comes out as NaN counts as missing
            scope = {**operations.FUNCTIONS, **self._context, **hooks, **inputs}
            return _as_factor_values(eval(routed(self.expression), scope), rows)

    def evaluate(self, table: FrameReader, rows: Array) -> Any:
        """The values at the mask `rows`, within which no column that it reads has a missing value."""
        if (name := self.expression.column) is not None:
            column = table.column(name, ROLE)
            return Levels(column.at(rows), name) if column.kind == "labels" else column.numbers(rows)
        try:
            return self._run(self._inputs(table, rows), int(np.count_nonzero(rows)))
        except Exception as error:
            text = [name for name in self.columns if table.column(name, ROLE).kind == "labels"]
            note = f" (the columns of text are {text})" if text and isinstance(error, TypeError | ValueError) else ""
            raise ValueError(f"the term {self.label} cannot be evaluated: {error}{note}") from error

    def evaluate_afresh(self, table: FrameReader, rows: Array) -> Any:
        """`evaluate` with the state learnt anew from `rows`, unless that gives NaN, as ``log(center(x))`` can."""
        before, self._state = self._state, {}
        if not missing_in(values := self.evaluate(table, rows)).any():
            return values
        self._state = before
        return self.evaluate(table, rows)

    def require_rowwise(self, table: FrameReader, rows: Array, values: Any) -> None:
        """Raise unless subsets of the rows reproduce their `values`. Shifts, ranks and cumulative sums do not."""
        if self.expression.is_elementwise:
            return
        inputs, whole = self._inputs(table, rows), columns_of(values)
        for part in _test_subsets(whole[0], inputs):
            try:
                alone = self._run({k: v.take(part).reset_index(drop=True) for k, v in inputs.items()}, len(part))
                agrees = all(_agree(one[part], other) for one, other in zip(whole, columns_of(alone), strict=True))
            except Exception:
                agrees = len(part) == 1  # a function may fail for one row and still be right
            if not agrees:
                raise ValueError(
                    f"the term {self.label} depends on other rows than its own, so it would cross groups and gaps, and "
                    "change in predict: work it out as a column of the frame"
                )


def _test_subsets(values: Any, inputs: Mapping[str, pd.Series]) -> Iterator[Array]:
    """Subsets of rows: the lower and the upper half of `values`, shuffled, then single quantiles and extremes."""
    rng = np.random.default_rng(0)
    sample = rng.choice(len(values), min(len(values), _SAMPLED), replace=False)
    rising = sample[np.argsort(pd.factorize(values[sample], sort=True)[0], kind="stable")]
    yield from (rng.permutation(half) for half in np.array_split(rising, 2) if len(half))
    singles = set(rising[np.linspace(0, len(rising) - 1, 5).astype(int)])
    for each in (pd.Series(values), *inputs.values()):
        if each.dtype.kind in "biufMm" and each.notna().any():
            singles |= {each.argmin(), each.argmax()}
    yield from (np.array([row]) for row in sorted(singles))
