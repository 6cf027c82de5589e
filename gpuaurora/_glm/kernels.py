"""Launches the kernels of IRLS."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import primitive, unfused
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.structs import by_value
from gpuaurora._device.teams import Team
from gpuaurora._glm import directions, steps
from gpuaurora._glm.phases import passes
from gpuaurora._glm.state import MOST_TOTALS, IrlsControl, IrlsState, Observation, Phase, Scheme, irls_schemas
from gpuaurora._glm.twins import accumulate as twin_accumulate
from gpuaurora._glm.twins import advance as twin_advance
from gpuaurora._glm.twins import tally as twin_tally
from gpuaurora._least_squares.kernels.binding import Form, bind, lanes_with_room, solution_struct, team_kernel
from gpuaurora._least_squares.kernels.qr import model_doubles
from gpuaurora._least_squares.records import Solution, schemas
from gpuaurora._least_squares.rules import GRAM_NOISE, spans_constant
from gpuaurora._trace.tiled import tile_function
from gpuaurora._trace.tracer import Symbol, constants, device_function, trace
from gpuaurora._types import Array

_ROW_COST = 4  # of accumulating a row, relative to reading it. This and the next only estimate a launch's work
_USUAL_PASSES = 6
_SMALL_RULES: tuple[Callable[..., Any], ...] = (steps.is_pivot, steps.is_growing, spans_constant)


def _sums_used(scheme: Scheme, phase: Phase) -> int:
    """A mask with a bit for each of the phase's sums that is not the constant 0. The kernels skip the others."""

    def row(x: Symbol) -> tuple:
        return passes(scheme)[phase].row(scheme, *(kind(*[x] * len(kind._fields)) for kind in (Observation, IrlsState)))

    return sum((isinstance(value, Symbol) or value != 0) << k for k, value in enumerate(trace(row, ["x"])[1]))


@cache
def _traced(scheme: Scheme, depth: int = 1) -> str:
    """The header "traced.h": the constants, the row formulas and the decisions of this scheme, as C++.

    `depth` is the number of rows that a lane takes at a time.
    """
    row_function = partial(tile_function, rows=depth) if depth > 1 else device_function
    whole = {phase.name: phase.value for phase in Phase} | {
        "MOST_TOTALS": MOST_TOTALS,
        "PRECONDITIONED": scheme.preconditioned,
        "FIRTH": scheme.firth,
    }
    whole |= {f"{phase.name}_USED": _sums_used(scheme, phase) for phase in passes(scheme)}
    return "".join(
        [
            constants(**whole, CHOLESKY_SHIFT=steps.CHOLESKY_SHIFT, GRAM_NOISE=GRAM_NOISE),
            *(row_function(partial(row, scheme), row.__name__) for row, _ in passes(scheme).values()),
            *(device_function(partial(decide, scheme), decide.__name__) for _, decide in passes(scheme).values()),
            *map(device_function, _SMALL_RULES),
        ]
    )


def _control_struct(control: IrlsControl) -> Array:
    return by_value(f"{len(control)}d", *control)


def _accumulate_config(form: Form, team: Team, scheme: Scheme) -> tuple[dict[str, object], int, int]:
    """The configuration of a kernel that accumulates, the columns that it fits, and the size of its RowTile."""
    teams = form.backend.teams
    config = form.config | {"IrlsTeam": team.spelled, "IRLS_ROWS": team.depth, "HELD_COLUMNS": teams.HELD_COLUMNS}
    config |= {"INTERCEPT_ONLY": scheme.intercept_only, "MASK_COLUMNS": 0}
    if scheme.intercept_only:
        config |= {"P": 1, "MASK_COLUMNS": form.p * form.omit}
    p = 1 if scheme.intercept_only else form.p
    return config, p, teams.row_tile(p, scheme.preconditioned)


def _bind(backend: KernelBackend, rows: Rows, scheme: Scheme) -> tuple[Form, Team, Array, int]:
    form, argument, segments = bind(backend, rows)
    team = backend.teams.irls_team(rows.whole or rows.n, 1 if scheme.intercept_only else rows.p)
    return form._replace(height=0), team, argument, segments


def _state_doubles(p: int) -> tuple[int, int]:
    """The size in doubles of an Accumulator, an Iterate and a Factor together, and that of an Advancer."""
    factor = schemas(p).factor.size
    return irls_schemas(p).accumulator.size + irls_schemas(p).iterate.size + factor, factor + model_doubles(p)


@cache
def _accumulate_kernel(form: Form, team: Team, scheme: Scheme, phase: Phase) -> Kernel:
    config, _, tile = _accumulate_config(form, team, scheme)
    return team_kernel(
        "glm/accumulate", config | {"PHASE": phase}, form.backend, team, tile, _traced(scheme, team.depth)
    )


@primitive(twin_accumulate.accumulate_segments)
def accumulate_segments(backend: KernelBackend, rows: Rows, solution: Solution, scheme: Scheme, phase: Phase) -> Array:
    """X'WX, the score and the phase's totals over each segment of rows, as ``(models, segments)`` records.

    `solution.estimate` holds the `iterate` records of `IrlsSchemas`.
    """
    form, team, argument, segments = _bind(backend, rows, scheme)
    kernel = _accumulate_kernel(form, team, scheme, phase)
    schema, jobs = irls_schemas(solution.coef.shape[1]).accumulator, rows.count * segments
    accumulators = backend.xp.empty((rows.count, segments, schema.size))
    kernel(
        jobs,
        argument,
        solution_struct(backend, solution),
        accumulators,
        kernel.overflow(jobs),
        size=_ROW_COST * rows.n / segments,
    )
    return accumulators


@cache
def _advance_kernel(backend: KernelBackend, p: int, scheme: Scheme, phase: Phase) -> Kernel:
    team = backend.teams.solve_team(p)
    config = {"P": p, "SolveTeam": team.spelled, "PHASE": phase}
    return team_kernel("glm/advance", config, backend, team, sum(_state_doubles(p)), _traced(scheme))


@primitive(twin_advance.advance)
def advance(
    backend: KernelBackend,
    accumulators: Array,
    solution: Solution,
    models: Array | None,
    scheme: Scheme,
    control: IrlsControl,
    phase: Phase,
) -> None:
    """Solve for each model's step, decide, and update its state. A model that is not done gets the status RETRY."""
    count, p = len(accumulators), solution.coef.shape[1]
    kernel = _advance_kernel(backend, p, scheme, phase)
    kernel(
        count,
        accumulators,
        models,
        count,
        solution_struct(backend, solution),
        _control_struct(control),
        kernel.overflow(count),
        size=p + 10,
    )


@cache
def _irls_kernel(form: Form, team: Team, scheme: Scheme) -> Kernel | None:
    config, p, tile = _accumulate_config(form, team, scheme)
    state, advancer = _state_doubles(p)
    backend, doubles = form.backend, state + max(advancer, tile)
    if p > backend.teams.FUSED or lanes_with_room(form.backend, team, doubles) < 32:
        return None
    config["BLOCKS"] = backend.teams.irls_blocks(p, scheme.preconditioned)
    return team_kernel("glm/irls", config, form.backend, team, doubles, _traced(scheme, team.depth), rereads=True)


@primitive(unfused)
def iterate_at_once(
    backend: KernelBackend, rows: Rows, solution: Solution, scheme: Scheme, control: IrlsControl
) -> bool:
    """Run all of IRLS in one launch, if the models are small enough. Returns whether they were."""
    if rows.reader is not None:
        return False
    rows = backend.in_launch_order(rows)
    form, team, argument, segments = _bind(backend, rows, scheme)
    kernel = _irls_kernel(form, team, scheme) if segments == 1 else None
    if kernel is not None:
        kernel(
            rows.count,
            argument,
            solution_struct(backend, solution),
            _control_struct(control),
            size=_USUAL_PASSES * _ROW_COST * (rows.mean_rows + rows.p),
        )
    return kernel is not None


@cache
def _tally_kernel(form: Form, team: Team, scheme: Scheme) -> Kernel:
    effects = {name: getattr(directions, name) for name in ("UNMOVED", "SEPARATING", "OPPOSING")}
    traced = constants(**effects) + device_function(partial(directions.effect_on_row, scheme), "effect_on_row")
    traced += device_function(directions.is_lost) + device_function(directions.faintness)
    return team_kernel("glm/tally", form.config | {"TallyTeam": team.spelled}, form.backend, team, 1, traced)


@primitive(twin_tally.tally)
def tally(backend: KernelBackend, rows: Rows, along: Array, scheme: Scheme) -> Array:
    """Counts of rows along each model's direction, ``along (models, p)``, as ``(models, segments, 2 + 2 p)`` records.

    They are: the separating rows; the opposing rows; each column's sum of `is_lost`; and its sum of `faintness`.
    """
    form, team, argument, segments = _bind(backend, rows, scheme)
    tallies, along = backend.xp.empty((rows.count, segments, 2 + 2 * rows.p)), backend.xp.ascontiguousarray(along)
    _tally_kernel(form, team, scheme)(rows.count * segments, argument, along, tallies, size=rows.n / segments)
    return tallies
