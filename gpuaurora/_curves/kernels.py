"""Prints a curve's formulas for the kernels, and launches them."""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._curves import rules, twins
from gpuaurora._curves.state import Control, Curve, curve_schemas
from gpuaurora._device.backend import primitive, unfused
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.structs import by_value
from gpuaurora._device.teams import Team, segments
from gpuaurora._glm.distributions import Distribution
from gpuaurora._least_squares.kernels.binding import FLOAT64, Form, bind, team_kernel
from gpuaurora._least_squares.kernels.qr import model_doubles
from gpuaurora._least_squares.records import schemas
from gpuaurora._trace.formula import Formula
from gpuaurora._trace.tiled import tile_function
from gpuaurora._trace.tracer import Value, constants, device_function
from gpuaurora._types import Array

_ROW_COST = 5  # of a row's derivatives and reflections, relative to reading it. It only estimates a launch's work


@cache
def _decisions(p: int) -> str:
    numbers = constants(RANK_TOL=rules.RANK_TOL, SLACK=rules.SLACK, MOST_DAMPINGS=rules.MOST_DAMPINGS)
    return numbers + constants(UNROLLED=p + 2 if p <= 8 else 1) + "".join(map(device_function, rules.KERNEL_RULES))


def _reals(name: str, fields: list[str]) -> Any:
    """A struct of Reals, as the tracer takes it."""
    return NamedTuple(name, [(field, Value) for field in fields])


@cache
def _model(formula: Formula, family: Distribution, host_tile: int) -> tuple[str, int]:
    """The device functions of a model, and how many numbers are worked out once for all its rows.

    With a `host_tile`, the function of a row takes that many at once.
    """
    formula, k, p = twins.differentiated(formula, 2), formula.predictors, formula.p
    steps, pairs = formula.same_in_every_row(), p * (p + 1) // 2
    Point = _reals("Point", [f"b{j}" for j in range(p)])
    Numbers = _reals("Numbers", [f"n{j}" for j in range(formula.numbers + 1)])
    Common = _reals("Common", [f"c{j}" for j in range(len(steps) + pairs)])
    Inputs = _reals("RowInputs", [*(f"x{j}" for j in range(k)), "y", "prior"])
    Terms = _reals("RowTerms", [f"t{j}" for j in range(p + pairs + 4)])

    def same_in_every_row(point: Point, base: Point, numbers: Numbers) -> Any:  # type: ignore[valid-type]
        moves = rules.products_of_moves(list(map(np.subtract, point, base)))
        return Common(*formula.evaluate([*[None] * k, *point, *numbers], steps), *moves)

    def row_terms(row: Inputs, common: Common) -> Any:  # type: ignore[valid-type]
        (*x, y, prior), known = tuple[Value, ...](row), tuple[Value, ...](common)
        curve = formula.evaluate(x, known=dict(zip(steps, known, strict=False)))
        return Terms(*rules.row_terms(family, y, prior, curve, known[len(steps) :]))

    of_rows = tile_function(row_terms, "tile_terms", host_tile) if host_tile else device_function(row_terms)
    functions = (
        device_function(same_in_every_row),
        of_rows,
        device_function(partial(rules.data_row, family), "data_row"),
    )
    return "".join(functions), len(steps) + pairs


def _state_doubles(p: int, with_stepper: bool) -> int:
    stepper = 2 * schemas(p).triangle.size + schemas(p).factor.size + model_doubles(p) + 5 * p + 1
    return curve_schemas(p).search.size + curve_schemas(p).linear.size + stepper * with_stepper


@cache
def _rows_kernel(name: str, form: Form, team: Team, formula: Formula, family: Distribution) -> Kernel:
    p, is_fused = formula.p, name == "descend"
    model, common = _model(formula, family, team.depth * form.backend.on_host)
    config = form.config | {"P": p, "CurveTeam": team.spelled, "TILE_ROWS": team.depth}
    doubles = _state_doubles(p, is_fused) + common
    return team_kernel(f"curves/{name}", config, form.backend, team, doubles, _decisions(p) + model, is_fused)


def _launch(
    backend: KernelBackend, name: str, rows: Rows, searches: Array, curve: Curve, *rest: object, passes: int = 1
) -> None:
    form, argument, parts = bind(backend, rows)
    team = backend.teams.curve_team(rows.whole or rows.n, curve.formula.p, rows.p)
    form = form._replace(height=0, dense=False, pairs_aligned=False)
    kernel, jobs = _rows_kernel(name, form, team, curve.formula, curve.distribution), rows.count * parts
    numbers = by_value(f"{len(curve.numbers) + 1}d", *curve.numbers, 0.0)
    size = passes * _ROW_COST * (rows.mean_rows / parts + 10)
    kernel(jobs, argument, searches, numbers, *rest, kernel.overflow(jobs), size=size)


@primitive(unfused)
def descend_at_once(
    backend: KernelBackend, rows: Rows, searches: Array, curve: Curve, control: Control, passes: int
) -> bool:
    """Make up to `passes` steps of each search in one launch, if each model is one segment. Returns whether it was."""
    if rows.reader is not None or segments(rows.n)[1] > 1:
        return False
    given = by_value("4d", *control), passes
    _launch(backend, "descend", backend.in_launch_order(rows), searches, curve, *given, passes=passes // 2)
    return True


@primitive(twins.linearise)
def linearise_segments(backend: KernelBackend, rows: Rows, searches: Array, curve: Curve) -> Array:
    """The `linear` records, ``(models, segments, size)``, at the points on trial in these models' `searches`."""
    parts = max(-(-rows.n // max(segments(rows.whole or rows.n)[0], 1)), 1)
    sums = backend.xp.empty((rows.count, parts, curve_schemas(curve.formula.p).linear.size))
    _launch(backend, "linearise", rows, backend.xp.ascontiguousarray(searches), curve, sums)
    return sums


@cache
def _step_kernel(backend: KernelBackend, p: int) -> Kernel:
    config = Form(backend, p, 0, 1, FLOAT64, FLOAT64, None, None, False, False, False).config
    return team_kernel("curves/step", config, backend, Team(1, 1), _state_doubles(p, True), _decisions(p))


@primitive(twins.step)
def step(backend: KernelBackend, searches: Array, sums: Array, p: int, control: Control) -> None:
    """Judge each point on trial by its `linear` record, and end the search or put another point on trial."""
    kernel, count = _step_kernel(backend, p), len(sums)
    kernel(count, searches, sums, count, by_value("4d", *control), kernel.overflow(count), size=10 * p)
