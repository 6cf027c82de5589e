"""Launches the kernels of a fit by QR or the normal equations, and of its iterative refinement."""

from functools import cache
from typing import Any

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import primitive, unfused
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.structs import by_value
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.kernels.binding import (
    FLOAT64,
    Form,
    bind,
    lanes_with_room,
    model_kernel,
    solution_struct,
    team_kernel,
)
from gpuaurora._least_squares.records import Settings, Solution, schemas
from gpuaurora._least_squares.rules import Level
from gpuaurora._least_squares.twins import refine as twin_refine
from gpuaurora._least_squares.twins import solver as twin_solver
from gpuaurora._least_squares.twins import tsqr as twin_tsqr
from gpuaurora._types import Array


def settings_struct(backend: KernelBackend, settings: Settings, refine: bool = False) -> Array:
    numbers = settings.tol, settings.min_rows, settings.refine or refine, settings.in_range
    return by_value("4dq", *numbers, backend.address(settings.dropped))


def model_doubles(p: int) -> int:
    """The doubles in the kernels' struct Model."""
    return 3 * p + 1 + schemas(p).estimate.size


@cache
def _tsqr_kernel(form: Form, name: str) -> Kernel:
    team = form.tsqr_team
    config = {"TsqrTeam": team.spelled, "TSQR_ROWS": team.depth, "FAN": form.backend.teams.merge_fan(form.p)}
    return team_kernel(f"least_squares/{name}", form.config | config, form.backend, team, schemas(form.p).triangle.size)


@primitive(twin_tsqr.merge)
def merge(backend: KernelBackend, triangles: Array, p: int) -> Array:
    """Reduce ``(models, parts, size)`` R factors to one a model, by TSQR's tree of QRs of stacked factors."""
    models, parts, size = triangles.shape
    while parts > 1:
        form = Form(backend, p, backend.teams.height(64), 1, FLOAT64, FLOAT64, None, None, False, True, False)
        merged = backend.xp.empty((models, -(-parts // backend.teams.merge_fan(p)), size))
        _tsqr_kernel(form, "merge")(models * merged.shape[1], triangles, models, parts, merged, size=p)
        triangles, parts = merged, merged.shape[1]
    return triangles.reshape(models, size)


@primitive(twin_tsqr.tsqr_parts)
def tsqr_parts(backend: KernelBackend, rows: Rows) -> Array:
    """The R factor of each segment of each model's rows, ``(models, parts, size)``, by Householder QR."""
    form, argument, parts = bind(backend, rows)
    triangles = backend.xp.empty((rows.count, parts, schemas(form.p).triangle.size))
    _tsqr_kernel(form, "tsqr")(rows.count * parts, argument, triangles, size=rows.n / parts)
    return triangles


@cache
def _gram_kernel(form: Form) -> Kernel:
    """The kernel uses a warp's tensor cores. A device without warps has a `widest_gram` of 0."""
    return model_kernel(
        form.backend, "least_squares/gram", form.config | {"GRAM_ROWS": 8 if 4 < form.p <= 16 else 4}, 32, 128
    )


@primitive(twin_tsqr.gram_parts)
def gram_parts(backend: KernelBackend, rows: Rows) -> Array:
    """The Gram matrix of each segment of each model's rows, for up to `Backend.widest_gram` columns."""
    form, argument, parts = bind(backend, rows)
    grams = backend.xp.empty((rows.count, parts, schemas(form.p).triangle.size))
    _gram_kernel(form._replace(height=0))(rows.count * parts, argument, grams, size=rows.n / parts)
    return grams


@cache
def _solve_kernel(backend: KernelBackend, p: int, from_gram: bool) -> Kernel:
    team, schema = backend.teams.solve_team(p), schemas(p)
    doubles = schema.triangle.size + schema.factor.size + model_doubles(p)
    config = {"P": p, "SolveTeam": team.spelled, "FROM_GRAM": from_gram}
    return team_kernel("least_squares/solve", config, backend, team, doubles)


@primitive(twin_solver.solve_from_r)
def solve_from_r(
    backend: KernelBackend,
    triangles: Array,
    solution: Solution,
    models: Array | None,
    settings: Settings,
    from_gram: bool = False,
) -> None:
    """The rank, ``R^-1``, unrefined coefficients and status of each model, from its R factor or its Gram matrix."""
    kernel = _solve_kernel(backend, solution.coef.shape[1], from_gram)
    count = len(triangles)
    kernel(
        count,
        triangles,
        models,
        count,
        solution_struct(backend, solution),
        settings_struct(backend, settings),
        kernel.overflow(count),
        size=solution.coef.shape[1],
    )


@cache
def _gradient_kernel(form: Form, level: Level) -> Kernel:
    team = form.gradient_team(level == Level.FINE)
    config = {"GradientTeam": team.spelled, "GRADIENT_ROWS": team.depth, "LEVEL": level}
    return model_kernel(form.backend, "least_squares/gradient", form.config | config, team.size, 64, packs=True)


@primitive(twin_refine.gradient)
def gradient_parts(backend: KernelBackend, rows: Rows, solution: Solution, level: Level) -> Array:
    """The sums records (gradient, residual sum of squares) of each segment, each as a high and a low part.

    Clears ``seen[REFINING]``, for `correct` to set anew.
    """
    form, argument, parts = bind(backend, rows)
    sums = backend.xp.empty((rows.count, 2 * parts, schemas(form.p).sums.size))
    _gradient_kernel(form, level)(
        rows.count * parts, argument, solution_struct(backend, solution), sums, size=rows.n / parts
    )
    return sums


@cache
def _correct_kernel(backend: KernelBackend, p: int, level: Level) -> Kernel:
    team = backend.teams.solve_team(p)
    config = {"P": p, "SolveTeam": team.spelled, "LEVEL": level}
    return team_kernel("least_squares/correction", config, backend, team, model_doubles(p))


@primitive(twin_refine.correct)
def correct(backend: KernelBackend, sums: Array, solution: Solution, models: Array | None, level: Level) -> None:
    """Add ``R^-1 R^-T gradient`` to the models that are REFINING, and test convergence."""
    count, p = len(sums), solution.coef.shape[1]
    kernel = _correct_kernel(backend, p, level)
    step = sums.strides[0] // (8 * sums.shape[1])
    kernel(count, sums, step, models, count, solution_struct(backend, solution), kernel.overflow(count), size=4)


@cache
def _fit_kernel(form: Form) -> Kernel | None:
    backend = form.backend
    schema, factoring, summing = schemas(form.p), form.tsqr_team, form.gradient_team(False)
    doubles = model_doubles(form.p) + 2 * schema.sums.size + schema.triangle.size + schema.factor.size
    if form.p > backend.teams.FUSED or lanes_with_room(form.backend, summing, doubles) < 32:
        return None
    config: dict[str, Any] = {"TsqrTeam": factoring.spelled, "TSQR_ROWS": factoring.depth}
    config |= {"GradientTeam": summing.spelled, "GRADIENT_ROWS": summing.depth}
    config["BLOCKS"] = backend.teams.resident_blocks(form.p)
    return team_kernel("least_squares/fit", form.config | config, backend, summing, doubles, rereads=True)


@primitive(unfused)
def fit_at_once(backend: KernelBackend, rows: Rows, solution: Solution, settings: Settings) -> bool:
    """Fit in one launch if the models are small enough. Returns whether they were."""
    if rows.reader is not None or segments(rows.n)[1] > 1:
        return False
    rows = backend.in_launch_order(rows)
    form, argument, _ = bind(backend, rows)
    kernel = _fit_kernel(form)
    if kernel is not None:
        kernel(
            rows.count,
            argument,
            solution_struct(backend, solution),
            settings_struct(backend, settings),
            size=rows.mean_rows + rows.p,
        )
    return kernel is not None
