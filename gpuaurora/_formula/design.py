"""Builds the design matrix of one side of a formula from a frame, and the same columns from later frames."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.transforms import C

from gpuaurora._batch.arguments import MOST_COLUMNS, check_width
from gpuaurora._device.threads import threads, together
from gpuaurora._formula.factor import Factor, columns_of, missing_in
from gpuaurora._formula.operations import Levels
from gpuaurora._formula.syntax import ROLE
from gpuaurora._formula.table import Column, FrameReader, without_unused_levels
from gpuaurora._types import Array

_SYMBOL = re.compile(r"_factor_\d+_")


def _check_levels(name: Any, found: pd.Index, known: list[Any]) -> None:
    """Refuse too many levels, and those that formulaic would mishandle.

    It would code an unknown level as the baseline, and leave out one that begins with two underscores.
    """
    if len(found) > MOST_COLUMNS:
        raise ValueError(
            f"{name!r} has {len(found):,} levels, and a term takes at most {MOST_COLUMNS:,}; "
            "for a model per level, name it in by="
        )
    if unknown := found[~found.isin(known)].tolist():
        raise ValueError(f"{name!r} has the level {unknown[0]!r}, which is not among the fit's: {known!r:.200}")
    if hidden := [level for level in known if isinstance(level, str) and level.startswith("__")]:
        raise ValueError(f"{name!r} has the level {hidden[0]!r}, but no level may begin with __: rename it")


def _column_stack(columns: list[Column | None], rows: Array) -> Array:
    """A matrix of numeric columns, with ones for None, and NaN outside the mask `rows`."""
    if len(columns) == 1 and (only := columns[0]) is not None and (rows == only.present).all():
        return only.as_floats()[:, None]  # a response needs no copy
    values = np.empty((len(rows), len(columns)))
    filled = [None if column is None else column.as_floats() for column in columns]
    step = 2**16 // max(len(columns), 1) + 1  # rows that stay in cache until all their columns are written
    starts = iter(range(0, len(rows), step))

    def fill_next() -> bool:
        if (first := next(starts, None)) is None:
            return False
        for j, column in enumerate(filled):
            values[first : first + step, j] = 1 if column is None else column[first : first + step]
        return True

    together(fill_next, min(threads(), len(rows) // (4 * step) + 1))
    values[np.flatnonzero(~rows)] = np.nan
    return values


class DesignBuilder:
    """One side of a formula. The first frame fixes its columns' levels, centres and knots; no row is kept."""

    def __init__(self, terms: SimpleFormula, factors: Mapping[str, Factor]) -> None:
        """The `terms` are written in placeholder symbols, which are the keys of `factors`."""
        self._spec = ModelSpec(formula=terms, output="numpy", na_action="ignore")
        self._terms = [[part.expr for part in term.factors] for term in terms]
        check_width(len(self._terms), ROLE)
        self.factors = {symbol: factors[symbol] for term in self._terms for symbol in term if symbol in factors}
        self.names: tuple[str, ...] = ()
        self.is_fixed = False
        self._kinds: dict[Any, str] = {}
        self._levels: dict[str, list[Any]] = {}
        self._is_plain = False  # whether each term is the intercept or a column of numbers

    def _labelled(self, text: str) -> str:
        return _SYMBOL.sub(lambda match: self.factors[match[0]].label, text)

    def _name(self, coded: Iterable[str]) -> None:
        """Set the columns' names. One that clashes with a term's, such as ``Intercept`` or ``a:b``, gets backticks."""
        names = {name: self._labelled(name) for name in coded}
        counts = Counter(names.values())
        self.names = tuple(
            name if counts[name] == 1 or code not in self.factors else self.factors[code].written
            for code, name in names.items()
        )

    def term_columns(self) -> dict[str, list[int]]:
        """The columns of each term that has any, by its name. A plain term is the name of its one column."""
        places = self._spec.term_indices.items() if self._spec.structure else ()
        return {self._labelled(str(term)): list(columns) for term, columns in places if term.degree and columns}

    def columns(self, table: FrameReader) -> list[Column]:
        """The frame's columns that this side reads, with their types checked."""
        columns = {}
        for factor in self.factors.values():
            for name in factor.columns:
                columns[name] = column = table.column(name, ROLE)
                if name in self._kinds:
                    column.require(self._kinds[name], "the fit")
                elif name in factor.expression.as_values:
                    is_bare = factor.expression.column is not None
                    if cause := column.misread_as_text() or (is_bare and column.unfit_for_levels()):
                        raise TypeError(f"{cause}: convert the column, or write C({name}) if its values are categories")
        return list(columns.values())

    def _fix(self, table: FrameReader) -> None:
        self._kinds = {name: table.column(name, ROLE).kind for each in self.factors.values() for name in each.columns}
        bare = {
            symbol
            for symbol, each in self.factors.items()
            if self._kinds.get(each.expression.column, "labels") != "labels"
        }
        self._is_plain = all(len(term) == 1 and (term[0] == "1" or term[0] in bare) for term in self._terms)
        self._name("Intercept" if term == ["1"] else ":".join(term) for term in self._terms)

    def _coded(self, symbol: str, values: Any) -> Any:
        """A factor's values, as formulaic takes them."""
        if not isinstance(values, Levels):
            return values
        used = without_unused_levels(values.values)
        known = self._levels.setdefault(symbol, list(used.categories if values.declared is None else values.declared))
        _check_levels(self.factors[symbol].label if values.name is None else values.name, used.categories, known)
        return C(pd.Series(used), values.contrasts, levels=known, spans_intercept=values.spans_intercept)

    def _width(self, coded: Mapping[str, Any]) -> int:
        """The number of columns of the matrix, found before it is built.

        A term spans every product that omits some of its factors that span the intercept. Each product counts once.
        """
        spans = {
            k: getattr(getattr(v, "__formulaic_metadata__", None), "spans_intercept", False) for k, v in coded.items()
        }
        sizes = {k: len(self._levels[k] if k in self._levels else columns_of(v)) - spans[k] for k, v in coded.items()}
        products = {
            frozenset(filter(None, chosen))
            for term in self._terms
            for chosen in itertools.product(*((k, None) if spans[k] else (k,) for k in term if k in coded))
        }
        return sum(math.prod(sizes[k] for k in product) for product in products)

    def _matrix(self, table: FrameReader, rows: Array, values: Mapping[Factor, Any]) -> Array:
        if self._is_plain:  # formulaic would take longer than the fit
            columns = [self.factors[k].expression.column if k in self.factors else None for (k,) in self._terms]
            return _column_stack([None if name is None else table.column(name, ROLE) for name in columns], rows)
        if not rows.any() or (self.is_fixed and self._spec.structure is None):
            return np.full((table.length, len(self.names)), np.nan)
        coded = {symbol: self._coded(symbol, values[factor]) for symbol, factor in self.factors.items()}
        check_width(self._width(coded), ROLE)
        try:
            with np.errstate(all="ignore"):
                built = self._spec.get_model_matrix(pd.DataFrame(index=range(np.count_nonzero(rows))), context=coded)
            matrix = np.asarray(built, dtype=float)
        except (FormulaicError, TypeError, ValueError) as error:
            raise ValueError(f"the formula cannot be evaluated: {self._labelled(str(error))}") from error
        if not self.is_fixed:
            self._spec = built.model_spec
            self._name(self._spec.column_names)
        if len(matrix) < table.length:
            matrix, known_rows = np.full((table.length, matrix.shape[1]), np.nan), matrix
            matrix[np.flatnonzero(rows)] = known_rows
        return matrix


def matrices(
    designs: Sequence[DesignBuilder], table: FrameReader, rows: Array, refuse_gaps: bool = False
) -> list[Array]:
    """The matrix of each design, with a row for each of the frame's.

    A row is NaN outside the mask `rows`, and where any factor is NaN, which with `refuse_gaps` raises instead.
    """
    is_first = not designs[0].is_fixed
    for design in designs if is_first else ():
        design._fix(table)
    factors = [factor for design in designs if not design._is_plain for factor in design.factors.values()]
    values = {factor: factor.evaluate(table, rows) for factor in (factors if rows.any() else ())}
    lost = np.zeros(np.count_nonzero(rows) if values else 0, bool)
    for factor in (factor for factor in values if factor.expression.column is None):
        if is_first:
            factor.require_rowwise(table, rows, values[factor])
        lost |= (gaps := missing_in(values[factor]))
        if is_first and gaps.all():
            raise ValueError(f"the term {factor.label} comes out as NaN in every row")
        if refuse_gaps and gaps.any():
            raise ValueError(
                f"the term {factor.label} is NaN in row {np.flatnonzero(rows)[gaps.argmax()]} (counting from 0), and "
                'nan_policy is "raise"; "omit" would drop such rows'
            )
    if lost.any():
        rows = rows.copy()
        rows[np.flatnonzero(rows)[lost]] = False
        again = Factor.evaluate_afresh if is_first else Factor.evaluate
        values = {factor: again(factor, table, rows) for factor in (values if rows.any() else ())}
    built = [design._matrix(table, rows, values) for design in designs]
    for design in designs:
        design.is_fixed = True
    return built
