"""Launches the kernels of a least-squares fit."""

from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuaurora._backend.cuda import teams
from gpuaurora._backend.cuda.launch import Kernel, address, by_value, describe, integers, shared_doubles
from gpuaurora._backend.cuda.products import dot
from gpuaurora._backend.cuda.source import c_type
from gpuaurora._records import Settings, Solution, layouts
from gpuaurora._rows import Rows
from gpuaurora._rules import Level
from gpuaurora._types import Array

_FLOAT64 = np.dtype(float)


class Form(NamedTuple):
    """All that a kernel which reads rows is compiled for."""

    device: int
    p: int
    height: int  # the rows of a segment, rounded up to a power of two and capped where it stops mattering
    axes: int
    X: np.dtype
    y: np.dtype
    weights: np.dtype | None
    omit: bool
    dense: bool
    pairs_aligned: bool

    @property
    def config(self) -> dict[str, object]:
        return {
            "P": self.p,
            "AXES": self.axes,
            "XType": c_type(self.X),
            "XPair": "float2" if np.float32 == self.X else "double2",
            "YType": c_type(self.y),
            "WeightType": c_type(_FLOAT64 if self.weights is None else self.weights),
            "WEIGHTED": self.weights is not None,
            "OMIT": self.omit,
            "DENSE": self.dense,
            "PAIRS_ALIGNED": self.pairs_aligned,
        }

    @property
    def fold_team(self) -> teams.Team:
        return teams.fold_team(self.height, self.p, self.weights is not None)

    def gradient_team(self, fine: bool) -> teams.Team:
        return teams.gradient_team(self.height, self.p, min(self.fold_team.size, 32), fine)


def bind(rows: Rows) -> tuple[Form, Array, int]:
    """The form of these rows, their Rows struct, and the number of segments in a model."""
    X, y, weights = rows.X, rows.y, rows.weights
    n, p = X.shape[-2:]
    length, segments = teams.segments(n)
    axes, fields = describe(rows.batch, ((X, 2), (y, 1), (weights, 1)))
    size = X.itemsize
    dense = X.strides[-2:] == (p * size, size)
    aligned = dense and p % 2 == 0 and X.dtype.kind == "f"
    aligned = aligned and not any(step % (2 * size) for step in fields[axes : 2 * axes + 1])
    dtypes = X.dtype, y.dtype, None if weights is None else weights.dtype
    height = 16 if n <= 16 else 32 if n <= 32 else 64
    form = Form(X.device.id, p, height, axes, *dtypes, rows.omit, dense, aligned)
    return form, integers(*fields, n, length, segments, rows.count, address(rows.models)), segments


def _solution(solution: Solution) -> Array:
    arrays = solution.coef, solution.stderr, solution.estimate, solution.status, solution.seen, solution.factor
    return integers(*[array.data.ptr for array in arrays], len(solution.factor) > 1)


def _settings(settings: Settings) -> Array:
    numbers = settings.tol, settings.min_rows, settings.refine, settings.in_range
    return by_value("4dq", *numbers, address(settings.dropped))


def _model_doubles(p: int) -> int:
    """The size of the kernels' Model."""
    return 3 * p + 1 + layouts(p).estimate.size


def team_kernel(name: str, config: dict[str, object], device: int, team: teams.Team, doubles: int) -> Kernel:
    """A kernel whose teams each have `doubles` of scratch, in shared memory where that fits."""
    room = shared_doubles(device) // (doubles | 1) * team.size
    threads = team.size if team.size > 32 else 64 if room >= 64 else 32
    in_shared = room >= threads and (team.size <= 32 or doubles <= 6000)
    return Kernel(name, {**config, "IN_SHARED": in_shared}, team.size, threads, doubles if in_shared else 0)


def _overflow(kernel: Kernel, jobs: int, doubles: int) -> Array | None:
    return None if kernel.shared else cupy.empty((kernel.blocks(jobs) * kernel.teams, doubles | 1))


@cache
def _fold_kernel(form: Form, name: str) -> Kernel:
    team = form.fold_team
    config = {"FoldTeam": team.spelled, "FOLD_ROWS": team.depth, "FAN": teams.merge_fan(form.p)}
    return team_kernel(name, form.config | config, form.device, team, layouts(form.p).triangle.size)


def merge(triangles: Array, p: int) -> Array:
    """Fold ``(models, parts, size)`` triangles into one a model, as a tree."""
    models, parts, size = triangles.shape
    while parts > 1:
        form = Form(triangles.device.id, p, 64, 1, _FLOAT64, _FLOAT64, None, False, True, False)
        merged = cupy.empty((models, -(-parts // teams.merge_fan(p)), size))
        _fold_kernel(form, "merge")(models * merged.shape[1], triangles, models, parts, merged)
        triangles, parts = merged, merged.shape[1]
    return triangles.reshape(models, size)


def fold(rows: Rows) -> Array:
    form, argument, segments = bind(rows)
    triangles = cupy.empty((rows.count, segments, layouts(form.p).triangle.size))
    _fold_kernel(form, "fold")(rows.count * segments, argument, triangles)
    return merge(triangles, form.p)


def add_up(parts: Array) -> Array:
    """Sum ``(models, parts, size)`` records over their parts."""
    return parts[:, 0] if parts.shape[1] == 1 else dot(parts.transpose(0, 2, 1))


@cache
def _gram_kernel(form: Form) -> Kernel:
    return Kernel("gram", form.config | {"GRAM_ROWS": teams.gram_depth(form.p)}, 32, 128)


def gram(rows: Rows) -> Array | None:
    if rows.p > teams.NARROW:
        return None
    form, argument, segments = bind(rows)
    grams = cupy.empty((rows.count, segments, layouts(form.p).triangle.size))
    _gram_kernel(form._replace(height=64))(rows.count * segments, argument, grams)
    return add_up(grams)


@cache
def _solve_kernel(device: int, p: int, from_gram: bool) -> tuple[Kernel, int]:
    team, layout = teams.solve_team(p), layouts(p)
    doubles = layout.triangle.size + layout.factor.size + _model_doubles(p)
    config = {"P": p, "SolveTeam": team.spelled, "FROM_GRAM": from_gram}
    return team_kernel("solve", config, device, team, doubles), doubles


def solve(
    triangles: Array, solution: Solution, models: Array | None, settings: Settings, from_gram: bool = False
) -> None:
    kernel, doubles = _solve_kernel(triangles.device.id, solution.coef.shape[1], from_gram)
    count = len(triangles)
    kernel(count, triangles, models, count, _solution(solution), _settings(settings), _overflow(kernel, count, doubles))


@cache
def _gradient_kernel(form: Form, level: Level) -> Kernel:
    team = form.gradient_team(level == Level.FINE)
    config = {"GradientTeam": team.spelled, "GRADIENT_ROWS": team.depth, "LEVEL": level}
    return Kernel("gradient", form.config | config, team.size, 128)


def gradient(rows: Rows, solution: Solution, level: Level) -> Array:
    form, argument, segments = bind(rows)
    sums = cupy.empty((rows.count, 2 * segments, layouts(form.p).sums.size))
    _gradient_kernel(form, level)(rows.count * segments, argument, _solution(solution), sums)
    return sums[:, 0] if segments == 1 else add_up(sums)  # a lone segment's low parts are under its rounding


@cache
def _correct_kernel(device: int, p: int, level: Level) -> Kernel:
    team = teams.solve_team(p)
    config = {"P": p, "SolveTeam": team.spelled, "LEVEL": level}
    return team_kernel("correction", config, device, team, _model_doubles(p))


def correct(sums: Array, solution: Solution, models: Array | None, level: Level) -> None:
    count, p = len(sums), solution.coef.shape[1]
    kernel = _correct_kernel(sums.device.id, p, level)
    step = sums.strides[0] // (8 * sums.shape[1])
    kernel(count, sums, step, models, count, _solution(solution), _overflow(kernel, count, _model_doubles(p)))


@cache
def _fit_kernel(form: Form, shared_design: bool) -> Kernel | None:
    layout, folding, summing = layouts(form.p), form.fold_team, form.gradient_team(False)
    doubles = _model_doubles(form.p) + 2 * layout.sums.size
    if not shared_design:
        doubles += layout.triangle.size + layout.factor.size
    if form.p > teams.FUSED or doubles * (32 // summing.size) >= shared_doubles(form.device):
        return None
    config: dict[str, Any] = {"FoldTeam": folding.spelled, "FOLD_ROWS": folding.depth, "SHARED_DESIGN": shared_design}
    config |= {"GradientTeam": summing.spelled, "GRADIENT_ROWS": summing.depth}
    config["BLOCKS"] = teams.resident_blocks(form.p, shared_design)
    return team_kernel("fit", form.config | config, form.device, summing, doubles)


def fit_at_once(rows: Rows, solution: Solution, settings: Settings, shared_design: bool) -> bool:
    """Fit in one launch if the models are small enough. Returns whether they were."""
    if teams.segments(rows.n)[1] > 1:
        return False
    form, argument, _ = bind(rows)
    kernel = _fit_kernel(form, shared_design)
    if kernel is not None:
        kernel(rows.count, argument, _solution(solution), _settings(settings))
    return kernel is not None
