"""Launches the kernels that form and use cross products in two doubles."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._batch.row_chunks import map_row_chunks
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import primitive, unfused
from gpuaurora._device.cpu.compiler import CompileError
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.kernels.binding import Form, bind, model_kernel, solution_struct, team_kernel
from gpuaurora._least_squares.kernels.qr import model_doubles, settings_struct
from gpuaurora._least_squares.records import LEAF_ROWS, Settings, Solution, schemas
from gpuaurora._least_squares.twins import cross as twins
from gpuaurora._linalg.products import added
from gpuaurora._types import Array

_NOWHERE = Solution.allocate(np, 0, 1), Settings(0.0)


@cache
def _sum_kernel(form: Form, fan: int, fits: bool) -> Kernel:
    config = form.config | {"TREE": fan > 0, "FAN": fan or 2, "LEAF_ROWS": LEAF_ROWS, "FITS": fits, "TILE_ROWS": 8}
    doubles = cross_fit_doubles(form.p) + schemas(form.p).cross.size + 3
    return model_kernel(form.backend, "least_squares/sum_cross", config, 1, 1, doubles, packs=True)


def sum_cross(
    backend: KernelBackend, rows: Rows, state: tuple[Solution, Settings] | None = None, fan: int = 0, levels: int = 0
) -> Array:
    """Sum Gram matrices in two doubles, on the CPU. With a `fan`, whole blocks of rows come from ``rows.tree``.

    Given `state`, it fits the models into that. Otherwise it returns their ``(models, parts, size)`` cross records.
    """
    if fan:  # the tree is passed in the slot of a scanned column, and a span is one segment
        form, argument, parts = bind(backend, replace(rows, column=rows.tree, height=1))
        form, size = form._replace(p=rows.p, column=None), 2 * LEAF_ROWS + fan * levels
    else:
        form, argument, parts = bind(backend, rows)
        size = int(rows.mean_rows) // parts
    cross = None if state else np.empty((rows.count, parts, schemas(rows.p).cross.size))
    solution, settings = state or _NOWHERE
    fitting = solution_struct(backend, solution), settings_struct(backend, settings, True)
    kernel, size = _sum_kernel(form, fan, cross is None), size // 2 + (5 * rows.p + 10 if state else 0)
    turns = LEAF_ROWS if fan else 1
    kernel(-(-rows.count * parts // turns), argument, rows.X.shape[-2], levels, cross, *fitting, size=turns * size)
    return cross


@cache
def _span_kernel(form: Form, fan: int, words: int) -> Kernel:
    config = form.config | {"LEAF_ROWS": LEAF_ROWS, "FAN": fan, "WORDS": words}
    doubles = words * schemas(form.p).triangle.size if form.backend.teams.lanes(2) == 1 else 0
    return model_kernel(form.backend, "least_squares/span_cross", config, 1, 128, doubles)


@primitive(twins.span_cross)
def span_cross(backend: KernelBackend, rows: Rows, fan: int, levels: int, words: int = 2) -> Array:
    """The Gram matrix of each ragged model, from the rows at its ends and `levels` levels of ``rows.tree``.

    A leaf sums `LEAF_ROWS` rows, and a higher node `fan` nodes. Each entry has `words` doubles, 2 or 3.
    """
    if rows.p <= backend.widest_pack and words == 2:
        return sum_cross(backend, rows, None, fan, levels)[:, 0]
    # The tree is passed in the slot of a scanned column, so that it is located as the model's other arrays are.
    form, argument, _ = bind(backend, replace(rows, column=rows.tree))
    schema = schemas(rows.p)
    cross = backend.xp.empty((rows.count, schema.cross_size(words)))
    kernel = _span_kernel(form._replace(p=rows.p, column=None, height=0), fan, words)
    jobs = rows.count * backend.teams.lanes(schema.triangle.size)
    kernel(jobs, argument, rows.X.shape[-2], levels, cross, size=8 * (LEAF_ROWS + fan))
    return cross


@cache
def _factor_kernel(backend: KernelBackend, p: int) -> Kernel:
    team = backend.teams.solve_team(p)
    return team_kernel(
        "least_squares/factor_cross", {"P": p, "SolveTeam": team.spelled}, backend, team, schemas(p).cross.size
    )


@primitive(twins.factor_cross)
def factor_cross(backend: KernelBackend, cross: Array, p: int) -> Array:
    """R factors, by Cholesky in two doubles, which is as accurate as Householder QR in one."""
    kernel, count = _factor_kernel(backend, p), len(cross)
    triangles = backend.xp.empty((count, schemas(p).triangle.size))
    kernel(count, cross, count, triangles, kernel.overflow(count), size=4 * p)
    return triangles


def cross_fit_doubles(p: int) -> int:
    """The doubles in the kernels' struct CrossFit."""
    schema = schemas(p)
    return 2 * schema.cross.size + schema.factor.size + model_doubles(p) + schema.sums.size


@cache
def _fit_kernel(backend: KernelBackend, p: int) -> Kernel:
    team = backend.teams.solve_team(p)
    return team_kernel(
        "least_squares/fit_cross", {"P": p, "SolveTeam": team.spelled}, backend, team, cross_fit_doubles(p)
    )


@primitive(twins.fit_cross)
def fit_cross(
    backend: KernelBackend,
    cross: Array,
    solution: Solution,
    settings: Settings,
    overlapping: bool,
    models: Array | None = None,
) -> None:
    """Factor, solve and refine once, all from Gram matrices in two doubles. An inaccurate model gets RETRY.

    `cross` may have a middle axis of parts, which add up.
    """
    count, p, parts = len(cross), solution.coef.shape[1], cross.shape[1] if cross.ndim == 3 else 1
    kernel = _fit_kernel(backend, p)
    state = solution_struct(backend, solution), settings_struct(backend, settings, refine=True)
    kernel(count, cross, parts, models, count, *state, int(overlapping), kernel.overflow(count), size=5 * p + parts)


def _of_row_chunk(backend: Any, row_chunk: Rows) -> Array:
    if not backend.widest_pack:
        raise CompileError("a worker has no compiler")
    return sum_cross(backend, row_chunk)


@primitive(unfused)
def fit_in_one_pass(backend: KernelBackend, rows: Rows, solution: Solution, settings: Settings) -> bool:
    """Sum each model's cross products in two doubles, and `fit_cross`. For up to `Backend.widest_pack` columns."""
    if rows.reader is None and segments(rows.n)[1] == 1:
        sum_cross(backend, backend.in_launch_order(rows), (solution, settings))
    else:
        fit_cross(backend, map_row_chunks(backend, rows, _of_row_chunk, added), solution, settings, False, rows.models)
    return True


@primitive(unfused)
def fit_windows_at_once(
    backend: KernelBackend, rows: Rows, solution: Solution, settings: Settings, fan: int, levels: int
) -> bool:
    """`span_cross` and `fit_cross` in one launch, for up to `Backend.widest_pack` columns. Returns whether it ran."""
    if rows.p <= backend.widest_pack:
        sum_cross(backend, backend.in_launch_order(rows, True), (solution, settings), fan, levels)
    return rows.p <= backend.widest_pack
