"""One side of a formula: turns a table into a matrix, and later tables into matrices of the same columns."""

import ast
import builtins
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS, C, stateful_transform
from formulaic.utils.code import sanitize_variable_names

from gpuaurora._frames.table import Column, Table, sorted_levels
from gpuaurora._types import Array

MOST_LEVELS = 4096  # each is a dense column
_ROLE = "the formula"
_REFUSED = {
    "lag": "would follow the frame's row order across groups: shift the column in the frame instead",
    "offset": "is not a term here: put the offset in a column, and name it in offset=",
    "cbind": "is not a response here: write I(successes / trials) ~ ..., and name the trials in weights=",
    "factor": "is written C() here",
}


def parse(formula: str, available: Sequence[str], context: Mapping[str, Any]) -> tuple["Design", "Design"]:
    """The response and the terms. A ``.`` stands for the `available` columns."""
    if not isinstance(formula, str):
        raise TypeError(f'formula must be text such as "y ~ x", not {type(formula).__name__}')
    try:
        parsed: Any = Formula(formula, _ordering="none", _context={"__formulaic_variables_available__": available})
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(f"the formula {formula!r} cannot be read: {str(error).splitlines()[0]}") from None
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, SimpleFormula) for side in sides) or len(parsed.lhs) != 1:
        raise ValueError(f'the formula must be "response ~ terms", with one response and no "|", not {formula!r}')
    intercept_first = sorted(parsed.rhs, key=lambda term: term.degree > 0)
    return Design(parsed.lhs, context), Design(SimpleFormula(intercept_first, _ordering="none"), context)


def _names_in(expression: str) -> tuple[list[str], list[str]]:
    """Those that it reads, and those that it calls. formulaic's own list misses some and invents others."""
    quoted: dict[str, str] = {}
    nodes = list(ast.walk(ast.parse(sanitize_variable_names(expression, {}, quoted), mode="eval")))
    calls = {node.func: node.args for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    values = [quoted.get(node.id, node.id) for node in nodes if isinstance(node, ast.Name) and node not in calls]
    values += [ast.literal_eval(args[0]) for function, args in calls.items() if function.id == "Q" and args]
    return values, [function.id for function in calls]


def _check_levels(name: str, found: pd.Index, known: Iterable[Any]) -> None:
    """formulaic would code an unknown level as the baseline."""
    if len(found) > MOST_LEVELS:
        raise ValueError(
            f"{name!r} has {len(found):,} levels, and a term takes at most {MOST_LEVELS:,}; "
            "for a model per level, name it in by="
        )
    known = list(known)
    if unknown := found[~found.isin(known)].tolist():
        raise ValueError(f"{name!r} has the level {unknown[0]!r}, which is not among the fit's: {known!r:.200}")


def _side_by_side(columns: list[Any], rows: Array) -> Array:
    """Columns of numbers, or ones for None, with NaN outside the mask `rows`."""
    values = np.empty((len(rows), len(columns)))
    filled = [column and column.spread() for column in columns]
    step = 2**16 // max(len(columns), 1) + 1  # rows that stay in cache until all their columns are written
    for first in range(0, len(rows), step):
        for j, column in enumerate(filled):
            values[first : first + step, j] = 1 if column is None else column[first : first + step]
    values[np.flatnonzero(~rows)] = np.nan
    return values


class Design:
    """The first table that it sees fixes its columns: their levels, centres and knots. It keeps none of the rows."""

    def __init__(self, terms: SimpleFormula, context: Mapping[str, Any]) -> None:
        self._spec = ModelSpec(formula=terms, output="numpy", na_action="ignore")
        self._context = dict(context)
        self._plain: dict[str, str | None] | None = None
        self._kinds: dict[str, str] = {}
        self._levels: dict[str, pd.Index] = {}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._spec.column_names if self._plain is None else self._plain)

    def _as_they_stand(self, columns: Mapping[str, Column]) -> dict[str, str | None] | None:
        """The column of each term, or None for the intercept, if the terms are no more than that."""
        plain: dict[str, str | None] = {}
        for factor, *others in (term.factors for term in self._spec.formula):
            method = None if others else factor.eval_method.value
            if method == "literal" and factor.expr == "1":
                plain["Intercept"] = None
            elif method == "lookup" and columns[factor.expr].kind != "labels" and factor.expr != "Intercept":
                plain[factor.expr] = factor.expr
            else:
                return None
        return plain

    def _factors(self) -> list[Any]:
        return [factor for term in self._spec.formula for factor in term.factors]

    def _columns_of(self, factor: Any, table: Table) -> list[str]:
        if factor.eval_method.value != "python":
            return [factor.expr] if factor.eval_method.value == "lookup" else []
        values, functions = _names_in(factor.expr)
        provided = {*self._context, *TRANSFORMS, *dir(builtins)}
        for name in functions:
            if name in _REFUSED and name not in self._context:
                raise ValueError(f"{name}() {_REFUSED[name]}")
            if name not in provided:
                raise ValueError(f"the formula calls {name}(), which is unknown: pass context={{{name!r}: {name}}}")
        return [name for name in values if name in table.names or name not in provided]

    def columns(self, table: Table) -> list[Column]:
        """Those that the formula reads, checked."""
        columns = {}
        for factor in self._factors():
            for name in self._columns_of(factor, table):
                columns[name] = column = table.column(name, _ROLE)
                if name in self._kinds:
                    column.require(self._kinds[name], "the fit")
                elif not factor.expr.startswith("C(") and (cause := column.disguise()):
                    raise TypeError(f"{cause}: convert the column, or write C({name}) if its values are categories")
        return list(columns.values())

    def bare_labels(self, table: Table) -> list[Column]:
        """The columns of labels that are factors by themselves."""
        bare = [table.column(factor.expr, _ROLE) for factor in self._factors() if factor.eval_method.value == "lookup"]
        return [column for column in bare if column.kind == "labels"]

    def matrix(self, table: Table, rows: Array) -> Array:
        """A row for each of the table's: NaN outside the mask `rows`, within which no column has a gap."""
        columns = {column.name: column for column in self.columns(table)}
        is_fixed = self._spec.structure is not None or self._plain is not None
        if is_fixed and not rows.any():
            return np.full((table.length, len(self.names)), np.nan)
        self._kinds = self._kinds or {name: column.kind for name, column in columns.items()}
        self._plain = self._plain if is_fixed else self._as_they_stand(columns)
        if self._plain is not None:  # formulaic would take longer than the fit
            return _side_by_side([name and columns[name] for name in self._plain.values()], rows)
        data = {
            name: column.at(rows).remove_unused_categories() if column.kind == "labels" else column.numbers(rows)
            for name, column in columns.items()
        }
        for column in self.bare_labels(table):
            found = data[column.name].categories
            _check_levels(column.name, found, self._levels.setdefault(column.name, found))

        @stateful_transform
        def categorical(values: Any, *args: Any, levels: Any = None, _state: Any = None, **options: Any) -> Any:
            name = getattr(values, "name", None)
            if name in columns and np.array_equal(values, data[name]) and columns[name].kind != "labels":
                values = columns[name].at(rows)  # dates, booleans and large integers as they were, not as floats
            values = pd.Series(values).array
            values = values if isinstance(values, pd.Categorical) else sorted_levels(np.asarray(values))
            if values.isna().any():
                raise ValueError("it gives some rows no level")
            found = values.remove_unused_categories().categories
            known = _state.setdefault("levels", list(found if levels is None else levels))
            _check_levels(name or "C()", found, known)
            return C(pd.Series(values.remove_unused_categories()), *args, levels=known, **options)

        frame = pd.DataFrame(data, index=pd.RangeIndex(np.count_nonzero(rows)), copy=False)
        try:
            built = self._spec.get_model_matrix(frame, context={"C": categorical} | self._context)
            values = np.asarray(built, dtype=float)
        except (FormulaicError, TypeError, ValueError) as error:
            text = [name for name, column in columns.items() if column.is_text]
            note = f" (the columns of text are {text})" if text and "TypeError" in str(error) else ""
            note += " (a power is written **, not ^)" if "xor" in str(error) and "^" in str(error) else ""
            raise ValueError(
                f"the formula cannot be evaluated: {error}{note}. Each term must give a number for each row, "
                "or a level inside C()"
            ) from error
        self._spec = built.model_spec
        if len(values) < table.length:
            values, known_rows = np.full((table.length, values.shape[1]), np.nan), values
            values[np.flatnonzero(rows)] = known_rows
        return values
