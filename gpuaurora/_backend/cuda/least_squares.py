"""Launches the kernels of a least-squares fit."""

from functools import cache
from typing import Any

import cupy

from gpuaurora._backend.cuda import teams
from gpuaurora._backend.cuda.binding import FLOAT64, Form, bind, lanes_with_room, solution_struct, team_kernel
from gpuaurora._backend.cuda.launch import Kernel, address, by_value
from gpuaurora._records import Settings, Solution, layouts
from gpuaurora._rows import Rows
from gpuaurora._rules import Level
from gpuaurora._types import Array


def _settings(settings: Settings) -> Array:
    numbers = settings.tol, settings.min_rows, settings.refine, settings.in_range
    return by_value("4dq", *numbers, address(settings.dropped))


def model_doubles(p: int) -> int:
    """The size of the kernels' Model."""
    return 3 * p + 1 + layouts(p).estimate.size


@cache
def _fold_kernel(form: Form, name: str) -> Kernel:
    team = form.fold_team
    config = {"FoldTeam": team.spelled, "FOLD_ROWS": team.depth, "FAN": teams.merge_fan(form.p)}
    return team_kernel(name, form.config | config, form.device, team, layouts(form.p).triangle.size)


def merge(triangles: Array, p: int) -> Array:
    models, parts, size = triangles.shape
    while parts > 1:
        form = Form(triangles.device.id, p, 64, 1, FLOAT64, FLOAT64, None, None, False, True, False)
        merged = cupy.empty((models, -(-parts // teams.merge_fan(p)), size))
        _fold_kernel(form, "merge")(models * merged.shape[1], triangles, models, parts, merged)
        triangles, parts = merged, merged.shape[1]
    return triangles.reshape(models, size)


def fold(rows: Rows) -> Array:
    form, argument, segments = bind(rows)
    triangles = cupy.empty((rows.count, segments, layouts(form.p).triangle.size))
    _fold_kernel(form, "fold")(rows.count * segments, argument, triangles)
    return triangles


@cache
def _gram_kernel(form: Form) -> Kernel:
    return Kernel("gram", form.config | {"GRAM_ROWS": teams.gram_depth(form.p)}, 32, 128)


def gram(rows: Rows) -> Array:
    form, argument, segments = bind(rows)
    grams = cupy.empty((rows.count, segments, layouts(form.p).triangle.size))
    _gram_kernel(form._replace(height=64))(rows.count * segments, argument, grams)
    return grams


@cache
def _solve_kernel(device: int, p: int, from_gram: bool) -> Kernel:
    team, layout = teams.solve_team(p), layouts(p)
    doubles = layout.triangle.size + layout.factor.size + model_doubles(p)
    config = {"P": p, "SolveTeam": team.spelled, "FROM_GRAM": from_gram}
    return team_kernel("solve", config, device, team, doubles)


def solve(
    triangles: Array, solution: Solution, models: Array | None, settings: Settings, from_gram: bool = False
) -> None:
    kernel = _solve_kernel(triangles.device.id, solution.coef.shape[1], from_gram)
    count = len(triangles)
    kernel(count, triangles, models, count, solution_struct(solution), _settings(settings), kernel.overflow(count))


@cache
def _gradient_kernel(form: Form, level: Level) -> Kernel:
    team = form.gradient_team(level == Level.FINE)
    config = {"GradientTeam": team.spelled, "GRADIENT_ROWS": team.depth, "LEVEL": level}
    return Kernel("gradient", form.config | config, team.size, 64)


def gradient(rows: Rows, solution: Solution, level: Level) -> Array:
    form, argument, segments = bind(rows)
    sums = cupy.empty((rows.count, 2 * segments, layouts(form.p).sums.size))
    _gradient_kernel(form, level)(rows.count * segments, argument, solution_struct(solution), sums)
    return sums


@cache
def _correct_kernel(device: int, p: int, level: Level) -> Kernel:
    team = teams.solve_team(p)
    config = {"P": p, "SolveTeam": team.spelled, "LEVEL": level}
    return team_kernel("correction", config, device, team, model_doubles(p))


def correct(sums: Array, solution: Solution, models: Array | None, level: Level) -> None:
    count, p = len(sums), solution.coef.shape[1]
    kernel = _correct_kernel(sums.device.id, p, level)
    step = sums.strides[0] // (8 * sums.shape[1])
    kernel(count, sums, step, models, count, solution_struct(solution), kernel.overflow(count))


@cache
def _fit_kernel(form: Form, shared_design: bool) -> Kernel | None:
    layout, folding, summing = layouts(form.p), form.fold_team, form.gradient_team(False)
    doubles = model_doubles(form.p) + 2 * layout.sums.size
    if shared_design:
        summing = teams.shared_design_team(form.height, form.p)
    else:
        doubles += layout.triangle.size + layout.factor.size
    if form.p > teams.FUSED or lanes_with_room(form.device, summing, doubles) < 32:
        return None
    config: dict[str, Any] = {"FoldTeam": folding.spelled, "FOLD_ROWS": folding.depth, "SHARED_DESIGN": shared_design}
    config |= {"GradientTeam": summing.spelled, "GRADIENT_ROWS": summing.depth}
    config["BLOCKS"] = teams.resident_blocks(form.p, shared_design)
    return team_kernel("fit", form.config | config, form.device, summing, doubles)


def fit_at_once(rows: Rows, solution: Solution, settings: Settings, shared_design: bool) -> bool:
    """Fit in one launch if the models are small enough. Returns whether they were."""
    if rows.pieces is not None or teams.segments(rows.n)[1] > 1:
        return False
    form, argument, _ = bind(rows)
    kernel = _fit_kernel(form, shared_design)
    if kernel is not None:
        kernel(rows.count, argument, solution_struct(solution), _settings(settings))
    return kernel is not None
