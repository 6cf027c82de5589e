"""Launches the kernels that form and use cross products in two doubles."""

from dataclasses import replace
from functools import cache

import cupy

from gpuaurora._backend.cuda import teams
from gpuaurora._backend.cuda.binding import Form, bind, solution_struct, team_kernel
from gpuaurora._backend.cuda.launch import Kernel
from gpuaurora._records import LEAF_ROWS, Solution, layouts
from gpuaurora._rows import Rows
from gpuaurora._types import Array


@cache
def _span_kernel(form: Form) -> Kernel:
    return Kernel("span_cross", form.config | {"LEAF_ROWS": LEAF_ROWS}, 1, 128)


def span_cross(rows: Rows, fan: int, levels: int) -> Array:
    # The tree rides in the place of a scanned column, so that it is located as the model's other arrays are.
    form, argument, _ = bind(replace(rows, column=rows.extras["tree"]))
    layout = layouts(rows.p)
    cross = cupy.empty((rows.count, layout.cross.size))
    kernel = _span_kernel(form._replace(p=rows.p, column=None, height=0))
    kernel(rows.count * layout.triangle.size, argument, rows.X.shape[-2], fan, levels, cross)
    return cross


@cache
def _scan_kernel(form: Form) -> Kernel:
    team = teams.SCAN_TEAM
    blocks = 3 if form.p <= 12 and form.weights is None else 2
    return Kernel(
        "scan_cross",
        form.config | {"BLOCKS": blocks, "ScanTeam": team.spelled, "SCAN_ROWS": team.depth},
        team.size,
        teams.SCAN_THREADS,
    )


def scan_cross(rows: Rows, others: Array, weights: Array | None, shared: Array) -> Array:
    form, argument, _ = bind(replace(rows, weights=weights))
    cross = cupy.empty((rows.count, layouts(rows.p).cross.size))
    _scan_kernel(form._replace(height=0))(rows.count, argument, others, abs(others).max(axis=1), shared, cross)
    return cross


@cache
def _factor_kernel(device: int, p: int) -> Kernel:
    team = teams.solve_team(p)
    return team_kernel("factor_cross", {"P": p, "SolveTeam": team.spelled}, device, team, layouts(p).cross.size + p + 2)


def factor_cross(cross: Array, p: int) -> Array:
    kernel, count = _factor_kernel(cross.device.id, p), len(cross)
    triangles = cupy.empty((count, layouts(p).triangle.size))
    kernel(count, cross, count, triangles, kernel.overflow(count))
    return triangles


@cache
def _gradient_kernel(device: int, p: int) -> Kernel:
    lanes = min(teams.power_of_two(p + 1), 32)
    return Kernel("cross_gradient", {"P": p, "SolveTeam": f"Team<1, {lanes}>"}, lanes, 128)


def cross_gradient(cross: Array, solution: Solution) -> Array:
    count, p = solution.coef.shape
    sums = cupy.empty((count, layouts(p).sums.size))
    _gradient_kernel(cross.device.id, p)(count, cross, count, solution_struct(solution), sums)
    return sums
