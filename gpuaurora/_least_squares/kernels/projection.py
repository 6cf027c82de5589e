"""Launches the kernels that project many vectors on one design, and that fit models from those products."""

import math
from functools import cache

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import primitive
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.basis import Basis, own_vectors
from gpuaurora._least_squares.kernels.binding import Form, bind, model_kernel, solution_struct, team_kernel
from gpuaurora._least_squares.kernels.cross import cross_fit_doubles
from gpuaurora._least_squares.kernels.qr import model_doubles, settings_struct
from gpuaurora._least_squares.records import Settings, Solution, schemas
from gpuaurora._least_squares.twins import projection as twins
from gpuaurora._types import Array


def _panel(backend: KernelBackend, p: int) -> tuple[int, int]:
    """The shared columns are summed in panels of equal width: that width, and the number of panels."""
    panels = -(-(p + 1) // backend.teams.PANEL_COLUMNS)
    return -(-(p + 1) // panels), panels


def _in_tiles(backend: KernelBackend, basis: Basis, segment_rows: int, parts: int) -> tuple[Array, Array]:
    """The arguments `basis` and `norms` of the kernel. Each segment starts a tile."""
    xp, team, (n, width) = backend.xp, backend.teams.PROJECT_TEAM, basis.table.shape
    height, stride = team.size * team.depth, math.prod(_panel(backend, width - 2))
    flat = xp.zeros((stride + 1, parts * segment_rows))  # the last row has the weights
    flat[: basis.own, :n], flat[basis.own : width - 1, :n] = basis.table.T[: basis.own], basis.table.T[basis.own + 1 :]
    flat[-1, :n] = basis.weights if basis.weighted else 1.0
    padded = xp.zeros((stride + 1, parts, segment_rows + -segment_rows % height))
    padded[..., :segment_rows] = flat.reshape(stride + 1, parts, segment_rows)
    del flat  # a tall design's copies are the largest arrays of the call
    tiles = padded.reshape(stride + 1, -1, height).transpose(1, 0, 2)
    columns, squares = tiles[:, :-1].copy(), tiles[:, :-1]
    squares *= columns
    squares *= tiles[:, -1:].copy()
    return columns, xp.ascontiguousarray(xp.sqrt(squares.sum(axis=2)))


@cache
def _project_kernel(form: Form, own: int, masked: bool, has_missing: bool) -> Kernel:
    team = form.backend.teams.PROJECT_TEAM
    config = form.config | {"OWN": own, "MASKED": masked, "HAS_MISSING": has_missing, "BLOCKS": 2}
    config |= {
        "ProjectTeam": team.spelled,
        "PROJECT_ROWS": team.depth,
        "ROWS_AT_ONCE": team.depth if team.size > 1 else 2,
    }
    config["PANEL"] = _panel(form.backend, form.p)[0]
    return model_kernel(form.backend, "least_squares/project", config, team.size, 128, packs=True)


@primitive(twins.project)
def project(backend: KernelBackend, rows: Rows, basis: Basis) -> Array:
    """The projection record of each segment of each model's own vector, as a high and a low part."""
    layout = {"omit": rows.omit, "models": rows.models, "missing": rows.missing, "whole": rows.whole}
    form, argument, parts = bind(backend, basis.as_rows(rows.batch, column=own_vectors(rows), **layout))
    segment_rows = segments(rows.whole or rows.n)[0]
    basis.tiles = basis.tiles or _in_tiles(backend, basis, segment_rows, parts)
    masked, has_missing = basis.weights is not None, not math.isnan(rows.missing)
    kernel = _project_kernel(form._replace(p=rows.p, height=0, dense=False), basis.own, masked, has_missing)
    out = backend.xp.empty((rows.count, 2 * parts, schemas(rows.p).projection.size))
    jobs = (rows.count + -rows.count % backend.teams.WARP) * parts
    kernel(jobs, argument, *basis.tiles, basis.weights, out, size=segment_rows / 8)
    return out


@cache
def _fit_kernel(backend: KernelBackend, name: str, p: int, own: int) -> Kernel:
    team, schema = backend.teams.solve_team(p), schemas(p)
    doubles = cross_fit_doubles(p) if name == "fit_bordered" else model_doubles(p) + schema.sums.size
    config = {"P": p, "OWN": own, "SolveTeam": team.spelled}
    return team_kernel(f"least_squares/{name}", config, backend, team, doubles + 4 * schema.projection.size)


@primitive(twins.fit_projected)
def fit_projected(backend: KernelBackend, projections: Array, known: Array, solution: Solution, models: Array) -> None:
    """Fit responses from their `project` records, the design's `known` cross record, and the factor in `solution`."""
    (count, parts, _), p = projections.shape, solution.coef.shape[1]
    kernel, state = _fit_kernel(backend, "fit_projected", p, p), solution_struct(backend, solution)
    kernel(count, projections, parts // 2, known, models, count, state, kernel.overflow(count), size=6 + parts)


@primitive(twins.fit_bordered)
def fit_bordered(
    backend: KernelBackend,
    projections: Array,
    known: Array,
    omitted: Array | None,
    own: int,
    solution: Solution,
    models: Array,
    settings: Settings,
) -> None:
    """`fit_cross` of the `known` cross record less each model's `omitted` one, with its projection as column `own`."""
    (count, parts, _), p = projections.shape, solution.coef.shape[1]
    kernel = _fit_kernel(backend, "fit_bordered", p, own)
    crosses = projections, parts // 2, known, omitted, int(omitted is not None)
    state = solution_struct(backend, solution), settings_struct(backend, settings, refine=True)
    kernel(count, *crosses, models, count, *state, kernel.overflow(count), size=5 * p + parts)
