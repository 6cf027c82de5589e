"""Reads a frame into arrays by a formula, with its weights and offset, and passes them to `lstsq` or `glm`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpuaurora._api.glm import glm
from gpuaurora._api.lazy import fit_now
from gpuaurora._api.lstsq import lstsq
from gpuaurora._api.pooled_theta import pooled_theta
from gpuaurora._batch.arguments import one_of
from gpuaurora._batch.axes import kind_of
from gpuaurora._formula.design import DesignBuilder, matrices
from gpuaurora._formula.fits import FormulaFit, Origin, plus_offset, with_formula
from gpuaurora._formula.grammar import parse
from gpuaurora._formula.keys import GroupKeys, OrderedRolling, as_group_labels, key_series, number_rows
from gpuaurora._formula.responses import labelled
from gpuaurora._formula.series import in_order, time_order, warn_of_disorder
from gpuaurora._formula.syntax import ROLE, quoted
from gpuaurora._formula.table import Column, FrameReader
from gpuaurora._interop.labelled import by_labels, is_serial
from gpuaurora._interop.precision import at_own_precision
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.labels import warn_of_lookalikes
from gpuaurora._layouts.rolling import Rolling
from gpuaurora._layouts.scan import Scan
from gpuaurora._results.fit import Fit
from gpuaurora._results.nesting import sample_design
from gpuaurora._types import Array
from gpuaurora.families import NegativeBinomial


@dataclass(frozen=True)
class FormulaModel:
    response: DesignBuilder | None  # None if a table has the responses
    terms: DesignBuilder
    beside: dict[str, Any]  # the columns of "weights" and "offset", where there are any; None for a table or an array

    def canonical_response(self) -> str | None:
        """The response's expression, as text that is equal for equal expressions."""
        return next(iter(self.response.factors.values())).expression.canonical() if self.response else None

    def _columns(self, table: FrameReader, wanted: tuple[str, ...]) -> tuple[list[Column], dict[str, Column]]:
        columns = self.terms.columns(table)
        if "y" in wanted and self.response:
            (factor,) = self.response.factors.values()
            if (name := factor.expression.column) is not None and (column := table.column(name, ROLE)).kind == "labels":
                levels = column.values[:1].tolist()
                example = f"I({quoted(str(name))} == {levels[0]!r})" if levels else "I(...)"
                column.require("numbers", "the response", f", or for a yes or no write {example}")
            columns += self.response.columns(table)
        names = {role: name for role, name in self.beside.items() if role in wanted and name is not None}
        beside = {role: table.column(name, role) for role, name in names.items()}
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
        designs = [self.terms, self.response] if "y" in wanted and self.response else [self.terms]
        X, *responses = matrices(designs, table, table.complete([*columns, *keys]), refuse_gaps)
        arrays = {"X": X}
        for y in responses:
            if y.shape[1] != 1:
                raise ValueError(f"the response must be one column of numbers, but gives {list(designs[1].names)}")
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


def _solve(*, over: Any, theta: Any = None, order: Array | None = None, **arguments: Any) -> Fit:
    """`lstsq` or `glm`, on arguments that have been aligned, with any `order` of rows. `theta` may be ``"pooled"``."""
    if order is not None:
        return _solve(theta=theta, **in_order(arguments | {"over": over}, order))
    if "family" not in arguments:
        if (offset := arguments.pop("offset", None)) is not None:
            arguments["y"] = plus_offset(arguments["y"], offset, -1)
        return fit_now(lstsq, over=over, **arguments)
    if theta is not None:
        beside: Any = {name: arguments.get(name) for name in ("weights", "offset", "nan_policy", "device", "progress")}
        theta = pooled_theta(arguments["X"], arguments["y"], **beside)
        theta = theta.values if kind_of(theta) else theta
        arguments["family"] = NegativeBinomial(theta if over is None else theta[..., None])
    return fit_now(glm, over=over, **arguments)


def _with_theta(options: dict[str, Any], has_table: bool) -> dict[str, Any]:
    """`options`, with a given theta moved into the family."""
    if (theta := options.pop("theta", None)) is None:
        return options
    if not isinstance(family := options.get("family"), str) or family.lower() != NegativeBinomial.name:
        raise ValueError('theta goes with family="negative_binomial"')
    if not isinstance(theta, str):
        return options | {"family": NegativeBinomial(theta)}
    one_of("theta as text", theta, ["pooled"])
    if not has_table:
        raise ValueError('theta="pooled" pools over the rows of a table of counts, so it needs response=')
    return options | {"theta": theta, "dispersion": options.get("dispersion") or "estimate"}


def fit_frame(
    formula: str, data: Any, response: Any, roles: dict[str, Any], context: Mapping[str, Any], options: dict[str, Any]
) -> FormulaFit:
    """`roles` has the arguments that name columns. `options` go to `glm` if they include a family, else to `lstsq`."""
    given, over, has_table = {}, options.pop("over", None), response is not None
    if has_table:
        if roles["by"] is not None or getattr(over, "ragged", False):
            raise ValueError(
                "groups and windows take one response, so they cannot go with response=: fit each group's samples in "
                "a call of their own, or for windows pass the table to ga.lstsq or ga.glm"
            )
        values = {role: roles[role] for role in ("weights", "offset") if not isinstance(roles[role], str | int | None)}
        given = {"response": response, **values}
    if isinstance(roles["cluster"], list | tuple) and len(roles["cluster"]) == 2:
        raise ValueError("errors cannot be clustered two ways: cluster names one column")
    named = {role: _names(None if role in given else value, role, role.endswith("by")) for role, value in roles.items()}
    taken = {name for names in named.values() for name in names}
    if isinstance(data, str) and not isinstance(formula, str):
        raise TypeError("the formula comes first, and the frame second")
    table = FrameReader(data)
    beside = {role: None if role in given else roles[role] for role in ("weights", "offset") if roles[role] is not None}
    model = FormulaModel(*parse(formula, table, taken, context, has_table), beside)
    by, order_by, cluster = (
        [table.column(name, role) for name in named[role]] for role in ("by", "order_by", "cluster")
    )
    if cluster and roles["cluster"] in named["by"]:
        raise ValueError("cluster is also in by, which leaves each model one cluster: it needs at least two")
    if cluster:  # a row without a cluster is dropped, so its number does not matter
        options["cluster"] = np.maximum(number_rows(table, cluster)[0], 0)
    order = time_order(table, by, order_by) if order_by and is_serial(options) else None

    groups, index = None, None
    if isinstance(over, Rolling):
        over, shown = OrderedRolling(over, table, by, order_by), np.arange(table.length)
        index, order = nw.maybe_get_index(table.frame), None
    elif order_by and order is None:
        others = " and ".join(f"{name}={options[name]!r}" for name in ("cov_type", "errors") if name in options)
        raise ValueError(
            'order_by gives the order in time, for over=ga.Rolling(...), cov_type="HAC" or errors="ar1", '
            f"but the call has {others or 'none of them'}"
        )
    elif isinstance(over, Groups) or (by and over is not None):
        raise ValueError("with a frame, name the groups' column in by=; beside it, over can only be ga.Rolling(...)")
    elif by:
        numbers, shown = number_rows(table, by)
        over, groups = Groups(as_group_labels(numbers if order is None else numbers[order])), GroupKeys.at(by, shown)

    arrays = model.read(table, ("y", "weights", "offset"), (*by, *order_by, *cluster), options["nan_policy"] == "raise")
    if not model.terms.names:
        raise ValueError(f"the formula {formula!r} gives no columns; for an intercept alone, write ~ 1")
    arrays["X"] = model.at_input_precision(table, arrays["X"])
    arguments = {"over": over, "order": order} | arrays | _with_theta(options, has_table)
    if has_table or isinstance(over, Scan):
        arguments |= labelled(arrays, given | {"over": over}, table, model.terms.names)
        fit = by_labels(_solve, _solve, (), arguments, None)
    else:
        fit = _solve(**arguments)
    if not order_by and (is_serial(options) or isinstance(over, Rolling)):
        warn_of_disorder(table, by, isinstance(over, Rolling))

    if groups is not None or not (by or isinstance(over, Scan)):
        fit._design_sample = sample_design(arrays, numbers if by else None)

    caption = formula.strip()
    for role, words in (("by", "by"), ("order_by", "in order of")):
        caption += f", {words} {' and '.join(map(str, named[role]))}" if named[role] else ""
    keys = {column.name: key_series(table, column, shown) for column in (*by, *order_by * isinstance(over, Rolling))}
    names = (*model.terms.names, *(["(scanned)"] if isinstance(over, Scan) else []))
    origin = Origin(
        model, groups, keys, table.frame.implementation, isinstance(over, Rolling), index, tuple(named["by"])
    )
    return with_formula(fit, origin, names, caption)
