"""Launches the kernels of a least-squares fit."""

from functools import cache
from typing import Any

from gpuaurora._device.structs import by_value
from gpuaurora._least_squares.kernels.binding import FLOAT64
from gpuaurora._least_squares.kernels.binding import Form
from gpuaurora._least_squares.kernels.binding import bind
from gpuaurora._least_squares.kernels.binding import lanes_with_room
from gpuaurora._least_squares.kernels.binding import solution_struct
from gpuaurora._least_squares.kernels.binding import team_kernel
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._least_squares.records import layouts
from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares.rules import Level
from gpuaurora._types import Array


def settings_struct(device: Device, settings: Settings, refine: bool = False) -> Array:
    numbers = settings.tol, settings.min_rows, settings.refine or refine, settings.in_range
    return by_value("4dq", *numbers, device.address(settings.dropped))


def model_doubles(p: int) -> int:
    """The size of the kernels' Model."""
    return 3 * p + 1 + layouts(p).estimate.size


@cache
def _fold_kernel(form: Form, name: str) -> Kernel:
    team = form.fold_team
    config = {"FoldTeam": team.spelled, "FOLD_ROWS": team.depth, "FAN": form.device.teams.merge_fan(form.p)}
    return team_kernel(name, form.config | config, form.device, team, layouts(form.p).triangle.size)


def merge(device: Device, triangles: Array, p: int) -> Array:
    models, parts, size = triangles.shape
    while parts > 1:
        form = Form(device, p, device.teams.height(64), 1, FLOAT64, FLOAT64, None, None, False, True, False)
        merged = device.xp.empty((models, -(-parts // device.teams.merge_fan(p)), size))
        _fold_kernel(form, "merge")(models * merged.shape[1], triangles, models, parts, merged, size=p)
        triangles, parts = merged, merged.shape[1]
    return triangles.reshape(models, size)


def fold(device: Device, rows: Rows) -> Array:
    form, argument, parts = bind(device, rows)
    triangles = device.xp.empty((rows.count, parts, layouts(form.p).triangle.size))
    _fold_kernel(form, "fold")(rows.count * parts, argument, triangles, size=rows.n / parts)
    return triangles


@cache
def _gram_kernel(form: Form) -> Kernel:
    """For a warp's tensor cores. A device without warps has a `widest_gram` of 0."""
    return form.device.compile(Recipe("gram", form.config | {"GRAM_ROWS": 8 if 4 < form.p <= 16 else 4}, 32, 128))


def gram(device: Device, rows: Rows) -> Array:
    form, argument, parts = bind(device, rows)
    grams = device.xp.empty((rows.count, parts, layouts(form.p).triangle.size))
    _gram_kernel(form._replace(height=0))(rows.count * parts, argument, grams, size=rows.n / parts)
    return grams


@cache
def _solve_kernel(device: Device, p: int, from_gram: bool) -> Kernel:
    team, layout = device.teams.solve_team(p), layouts(p)
    doubles = layout.triangle.size + layout.factor.size + model_doubles(p)
    config = {"P": p, "SolveTeam": team.spelled, "FROM_GRAM": from_gram}
    return team_kernel("solve", config, device, team, doubles)


def solve(
    device: Device,
    triangles: Array,
    solution: Solution,
    models: Array | None,
    settings: Settings,
    from_gram: bool = False,
) -> None:
    kernel = _solve_kernel(device, solution.coef.shape[1], from_gram)
    count = len(triangles)
    kernel(
        count,
        triangles,
        models,
        count,
        solution_struct(device, solution),
        settings_struct(device, settings),
        kernel.overflow(count),
        size=solution.coef.shape[1],
    )


@cache
def _gradient_kernel(form: Form, level: Level) -> Kernel:
    team = form.gradient_team(level == Level.FINE)
    config = {"GradientTeam": team.spelled, "GRADIENT_ROWS": team.depth, "LEVEL": level}
    return form.device.compile(Recipe("gradient", form.config | config, team.size, 64, packs=True))


def gradient(device: Device, rows: Rows, solution: Solution, level: Level) -> Array:
    form, argument, parts = bind(device, rows)
    sums = device.xp.empty((rows.count, 2 * parts, layouts(form.p).sums.size))
    _gradient_kernel(form, level)(
        rows.count * parts, argument, solution_struct(device, solution), sums, size=rows.n / parts
    )
    return sums


@cache
def _correct_kernel(device: Device, p: int, level: Level) -> Kernel:
    team = device.teams.solve_team(p)
    config = {"P": p, "SolveTeam": team.spelled, "LEVEL": level}
    return team_kernel("correction", config, device, team, model_doubles(p))


def correct(device: Device, sums: Array, solution: Solution, models: Array | None, level: Level) -> None:
    count, p = len(sums), solution.coef.shape[1]
    kernel = _correct_kernel(device, p, level)
    step = sums.strides[0] // (8 * sums.shape[1])
    kernel(count, sums, step, models, count, solution_struct(device, solution), kernel.overflow(count), size=4)


@cache
def _fit_kernel(form: Form, shared_design: bool) -> Kernel | None:
    device = form.device
    layout, folding, summing = layouts(form.p), form.fold_team, form.gradient_team(False)
    doubles = model_doubles(form.p) + 2 * layout.sums.size
    if shared_design:
        summing = device.teams.shared_design_team(form.height, form.p)
    else:
        doubles += layout.triangle.size + layout.factor.size
    if form.p > device.teams.FUSED or lanes_with_room(form.device, summing, doubles) < 32:
        return None
    config: dict[str, Any] = {"FoldTeam": folding.spelled, "FOLD_ROWS": folding.depth, "SHARED_DESIGN": shared_design}
    config |= {"GradientTeam": summing.spelled, "GRADIENT_ROWS": summing.depth}
    config["BLOCKS"] = device.teams.resident_blocks(form.p, shared_design)
    return team_kernel("fit", form.config | config, device, summing, doubles, rereads=True)


def fit_at_once(device: Device, rows: Rows, solution: Solution, settings: Settings, shared_design: bool) -> bool:
    """Fit in one launch if the models are small enough. Returns whether they were."""
    if rows.pieces is not None or segments(rows.n)[1] > 1:
        return False
    rows = device.in_launch_order(rows)
    form, argument, _ = bind(device, rows)
    kernel = _fit_kernel(form, shared_design)
    if kernel is not None:
        kernel(
            rows.count,
            argument,
            solution_struct(device, solution),
            settings_struct(device, settings),
            size=rows.mean_rows + rows.p,
        )
    return kernel is not None
