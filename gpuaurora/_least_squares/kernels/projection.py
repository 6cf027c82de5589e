"""Launches the kernels that project many vectors on one design, and that fit models from those products."""

import math
from functools import cache

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import primitive
from gpuaurora._device.deferred import Entries
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.source import c_type
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.basis import Basis, Tiles, own_vectors, sparse_parts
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


def _in_tiles(backend: KernelBackend, basis: Basis, segment_rows: int, parts: int, split: bool) -> Tiles:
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
    norms = xp.ascontiguousarray(xp.sqrt(squares.sum(axis=2)))
    del padded, tiles, squares
    if split:
        # The heads are multiples of 2^-42 of the norm, and a lane's bytes have a norm under 255 sqrt(32) < 2^11.
        offset, words = norms[..., None] * 2.0**11, xp.empty((*columns.shape, 2))
        words[..., 0] = columns + offset
        words[..., 0] -= offset
        words[..., 1] = columns - words[..., 0]
        columns = words
    return Tiles(columns, norms, split)


@cache
def _project_kernel(form: Form, own: int, masked: bool, has_missing: bool, split: bool) -> Kernel:
    team = form.backend.teams.PROJECT_TEAM
    config = form.config | {"OWN": own, "MASKED": masked, "HAS_MISSING": has_missing, "SMALL": split, "BLOCKS": 2}
    config |= {
        "ProjectTeam": team.spelled,
        "PROJECT_ROWS": team.depth,
        "ROWS_AT_ONCE": team.depth if team.size > 1 else 2,
    }
    config["PANEL"] = _panel(form.backend, form.p)[0]
    return model_kernel(form.backend, "least_squares/project", config, team.size, 128, packs=True)


def _bind_own(backend: KernelBackend, rows: Rows, basis: Basis) -> tuple[Form, Array, int]:
    """`bind`, with the models' own vectors in the slot of a scanned column."""
    layout = {"omit": rows.omit, "models": rows.models, "missing": rows.missing, "whole": rows.whole}
    form, argument, parts = bind(backend, basis.as_rows(rows.batch, column=own_vectors(rows), **layout))
    return form._replace(p=rows.p, height=0, dense=False), argument, parts


@primitive(twins.project)
def project(backend: KernelBackend, rows: Rows, basis: Basis) -> Array:
    """The projection record of each segment of each model's own vector, as a high and a low part."""
    form, argument, parts = _bind_own(backend, rows, basis)
    segment_rows = segments(rows.whole or rows.n)[0]
    tiles, split = basis.tiles, own_vectors(rows).dtype.itemsize == 1 and not basis.weighted
    if tiles is None or tiles.split != split:
        tiles = basis.tiles = _in_tiles(backend, basis, segment_rows, parts, split)
    masked, has_missing = basis.weights is not None, not math.isnan(rows.missing)
    kernel = _project_kernel(form, basis.own, masked, has_missing, split)
    out = backend.xp.empty((rows.count, 2 * parts, schemas(rows.p).projection.size))
    jobs = (rows.count + -rows.count % backend.teams.WARP) * parts
    kernel(jobs, argument, tiles.columns, tiles.norms, basis.weights, out, size=segment_rows / 8)
    return out


@cache
def _entries_kernel(
    backend: KernelBackend, p: int, own: int, width: int, weighted: bool, values: np.dtype, indices: np.dtype
) -> Kernel:
    config = {"P": p, "OWN": own, "WIDTH": width, "PANEL": width, "WEIGHTED": weighted}
    types = {"ValueType": c_type(values), "IndexType": c_type(indices)}
    return model_kernel(backend, "least_squares/project_entries", config | types, 1, 128)


@primitive(twins.project_entries)
def project_entries(backend: KernelBackend, entries: Entries, basis: Basis) -> Array:
    """`project`, for sparse vectors that have no omitted rows."""
    (n, columns), (values, indices, bounds) = basis.table.shape, entries
    width, count, parts = min(columns, backend.teams.ENTRY_COLUMNS), len(bounds) - 1, sparse_parts(n)
    kernel = _entries_kernel(backend, columns - 2, basis.own, width, basis.weighted, values.dtype, indices.dtype)
    out = backend.xp.empty((count, 2 * parts, schemas(columns - 2).projection.size))
    jobs, size = count * parts * -(-columns // width), 4 * len(values) / (count * parts * columns)
    kernel(jobs, *entries, count, parts, n, basis.table, basis.weights, out, size=size)
    return out


@cache
def _gaps_kernel(form: Form, masked: bool, contiguous: bool) -> Kernel:
    config = form.config | {"MASKED": masked, "CONTIGUOUS": contiguous}
    return model_kernel(form.backend, "least_squares/find_gaps", config, 1, 128)


@primitive(twins.find_gaps)
def find_gaps(backend: KernelBackend, rows: Rows, basis: Basis, bounds: Array) -> Array:
    """The rows in which each model's own vector is missing. `bounds` are the cumulative sums of their counts."""
    form, argument, _ = _bind_own(backend, rows, basis)
    vectors, found = own_vectors(rows), backend.xp.empty(int(bounds[-1]), np.int64)
    # The shared columns are not read, so one kernel serves every width.
    kernel = _gaps_kernel(form._replace(p=1), basis.weights is not None, vectors.strides[-1] == vectors.itemsize)
    kernel(rows.count, argument, basis.weights, bounds, found, size=rows.n / 4)
    return found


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
