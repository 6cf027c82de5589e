"""Launches the kernels of IRLS."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gpuaurora._device.structs import by_value
from gpuaurora._least_squares.kernels.binding import Form
from gpuaurora._least_squares.kernels.binding import bind
from gpuaurora._least_squares.kernels.binding import lanes_with_room
from gpuaurora._least_squares.kernels.binding import solution_struct
from gpuaurora._least_squares.kernels.binding import team_kernel
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._least_squares.kernels.qr import model_doubles
from gpuaurora._device.teams import Team
from gpuaurora._glm import steps
from gpuaurora._glm.working_rows import ROWS
from gpuaurora._glm.state import MOST_TOTALS
from gpuaurora._glm.state import Limits
from gpuaurora._glm.state import Observation
from gpuaurora._glm.state import Phase
from gpuaurora._glm.state import Progress
from gpuaurora._glm.state import Scheme
from gpuaurora._glm.state import records
from gpuaurora._least_squares.records import Solution
from gpuaurora._least_squares.records import layouts
from gpuaurora._least_squares.records import unpack
from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares.rules import GRAM_NOISE
from gpuaurora._least_squares.rules import spans_constant
from gpuaurora._trace.tracer import Symbol
from gpuaurora._trace.tracer import device_function
from gpuaurora._trace.tracer import spell
from gpuaurora._trace.tracer import trace
from gpuaurora._types import Array

_SWEEP_COST = 4  # of a row, relative to reading it
_USUAL_SWEEPS = 6
_SMALL_RULES: tuple[Callable[..., Any], ...] = (steps.is_pivot, steps.is_growing, spans_constant)


def _sums_used(scheme: Scheme, phase: Phase) -> int:
    """A bit for each of a row's sums that is not the constant 0."""

    def row(x: Symbol) -> tuple:
        return ROWS[phase](scheme, *(kind(*[x] * len(kind._fields)) for kind in (Observation, Progress, Limits)))

    return sum((isinstance(value, Symbol) or value != 0) << k for k, value in enumerate(trace(row, ["x"])[1]))


@cache
def _traced(scheme: Scheme) -> str:
    constants = {phase.name: phase.value for phase in Phase} | {"MOST_TOTALS": MOST_TOTALS, "CAREFUL": scheme.careful}
    constants |= {f"{phase.name}_USED": _sums_used(scheme, phase) for phase in ROWS}
    numbers = {"CHOLESKY_SHIFT": steps.CHOLESKY_SHIFT, "GRAM_NOISE": GRAM_NOISE}
    return "".join(
        [
            *(f"constexpr int {name} = {int(value)};\n" for name, value in constants.items()),
            *(f"constexpr double {name} = {spell(value)};\n" for name, value in numbers.items()),
            *(device_function(partial(f, scheme), f.__name__) for f in (*ROWS.values(), *steps.DECISIONS.values())),
            *map(device_function, _SMALL_RULES),
        ]
    )


def _limits(limits: Limits) -> Array:
    return by_value(f"{len(limits)}d", *limits)


def _sweep_config(form: Form, team: Team, scheme: Scheme) -> tuple[dict[str, object], int, int]:
    """The configuration of a kernel that sweeps, the columns that it fits, and the size of its RowTile."""
    teams = form.device.teams
    config = form.config | {"SweepTeam": team.spelled, "SWEEP_ROWS": team.depth, "HELD_COLUMNS": teams.HELD_COLUMNS}
    config |= {"INTERCEPT_ONLY": scheme.intercept_only, "MASK_COLUMNS": 0}
    if scheme.intercept_only:
        config |= {"P": 1, "MASK_COLUMNS": form.p * form.omit}
    p = 1 if scheme.intercept_only else form.p
    return config, p, teams.row_tile(p, scheme.careful)


def _bind(device: Device, rows: Rows, scheme: Scheme) -> tuple[Form, Team, Array, int]:
    form, argument, segments = bind(device, rows)
    team = device.teams.sweep_team(rows.whole or rows.n, 1 if scheme.intercept_only else rows.p)
    return form._replace(height=0), team, argument, segments


def _state_doubles(p: int) -> tuple[int, int]:
    """The size of a Sweep, an Iterate and a Factor together, and that of an Advancer."""
    factor = layouts(p).factor.size
    return records(p).sweep.size + records(p).iterate.size + factor, factor + model_doubles(p)


@cache
def _sweep_kernel(form: Form, team: Team, scheme: Scheme, phase: Phase) -> Kernel:
    config, _, tile = _sweep_config(form, team, scheme)
    return team_kernel("sweep", config | {"PHASE": phase}, form.device, team, tile, _traced(scheme))


def sweep(device: Device, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, phase: Phase) -> Array:
    form, team, argument, segments = _bind(device, rows, scheme)
    kernel = _sweep_kernel(form, team, scheme, phase)
    layout, jobs = records(solution.coef.shape[1]).sweep, rows.count * segments
    sweeps = device.xp.empty((rows.count, segments, layout.size))
    kernel(
        jobs,
        argument,
        solution_struct(device, solution),
        _limits(limits),
        sweeps,
        kernel.overflow(jobs),
        size=_SWEEP_COST * rows.n / segments,
    )
    return sweeps


@cache
def _advance_kernel(device: Device, p: int, scheme: Scheme, phase: Phase) -> Kernel:
    team = device.teams.solve_team(p)
    config = {"P": p, "SolveTeam": team.spelled, "PHASE": phase}
    return team_kernel("advance", config, device, team, sum(_state_doubles(p)), _traced(scheme))


def advance(
    device: Device,
    sweeps: Array,
    solution: Solution,
    models: Array | None,
    scheme: Scheme,
    limits: Limits,
    phase: Phase,
) -> None:
    count, p = len(sweeps), solution.coef.shape[1]
    kernel = _advance_kernel(device, p, scheme, phase)
    kernel(
        count,
        sweeps,
        models,
        count,
        solution_struct(device, solution),
        _limits(limits),
        kernel.overflow(count),
        size=p + 10,
    )


@cache
def _irls_kernel(form: Form, team: Team, scheme: Scheme) -> Kernel | None:
    config, p, tile = _sweep_config(form, team, scheme)
    state, advancer = _state_doubles(p)
    device, doubles = form.device, state + max(advancer, tile)
    if p > device.teams.FUSED or lanes_with_room(form.device, team, doubles) < 32:
        return None
    config["BLOCKS"] = device.teams.sweep_blocks(p, scheme.careful)
    return team_kernel("irls", config, form.device, team, doubles, _traced(scheme), rereads=True)


def iterate_at_once(device: Device, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> bool:
    """Iterate in one launch if the models are small enough. Returns whether they were."""
    if rows.pieces is not None:
        return False
    rows = device.in_launch_order(rows)
    form, team, argument, segments = _bind(device, rows, scheme)
    kernel = _irls_kernel(form, team, scheme) if segments == 1 else None
    if kernel is not None:
        kernel(
            rows.count,
            argument,
            solution_struct(device, solution),
            _limits(limits),
            size=_USUAL_SWEEPS * _SWEEP_COST * (rows.mean_rows + rows.p),
        )
    return kernel is not None


@cache
def _factor_kernel(device: Device, p: int) -> Kernel:
    lanes = device.teams.lanes(max(device.teams.solve_team(p).size, 32))
    return device.compile(
        Recipe("factor", {"P": p, "SolveTeam": f"Team<1, {lanes}>"}, lanes, lanes if lanes > 32 else 128)
    )


def cholesky_factors(device: Device, grams: Array, p: int) -> Array:
    _factor_kernel(device, p)(len(grams), grams, grams.shape[1], len(grams), size=p)
    return unpack(device.xp, grams[:, layouts(p).triangle.entries], p + 2)[:, :p, :p]
