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
from gpuaurora._device.structs import integers
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.kernels.binding import Form, bind, model_kernel, solution_struct, team_kernel
from gpuaurora._least_squares.kernels.qr import model_doubles, settings_struct
from gpuaurora._least_squares.records import NO_TREE, Settings, Solution, Spread, Tree, schemas
from gpuaurora._least_squares.twins import cross as twins
from gpuaurora._linalg.products import added
from gpuaurora._types import Array

_NOWHERE = Solution.allocate(np, 0, 1), Settings(0.0)


def _fitting(backend: KernelBackend, state: tuple[Solution, Settings] | None) -> tuple[Array, Array]:
    solution, settings = state or _NOWHERE
    return solution_struct(backend, solution), settings_struct(backend, settings, True)


@cache
def _sum_kernel(form: Form, fits: bool) -> Kernel:
    config = form.config | {"FITS": fits, "TILE_ROWS": 8}
    return model_kernel(form.backend, "least_squares/sum_cross", config, 1, 1, cross_fit_doubles(form.p), packs=True)


def sum_cross(
    backend: KernelBackend, rows: Rows, state: tuple[Solution, Settings] | None = None, length: int | None = None
) -> Array:
    """Sum Gram matrices in two doubles, on the CPU. `length` is as for `bind`.

    Given `state`, it fits the models into that. Otherwise it returns their ``(models, parts, size)`` cross records.
    """
    form, argument, parts = bind(backend, rows, length)
    cross = None if state else np.empty((rows.count, parts, schemas(rows.p).cross.size))
    size = int(rows.mean_rows) // parts // 2 + (5 * rows.p + 10 if state else 0)
    _sum_kernel(form, cross is None)(rows.count * parts, argument, cross, *_fitting(backend, state), size=size)
    return cross


def _walks(backend: KernelBackend, p: int, tree: Tree) -> bool:
    return p <= backend.widest_pack and tree.words == 2


@cache
def _tree_kernel(form: Form, tree: Tree) -> Kernel:
    backend, schema = form.backend, schemas(form.p)
    config = form.config | {"LEAF_ROWS": tree.leaf, "FAN": tree.fan, "WORDS": tree.words}
    if _walks(backend, form.p, tree):
        doubles = cross_fit_doubles(form.p) + (tree.run + 2) * (1 + form.discounted) * schema.cross.size + form.p**2
        return model_kernel(
            backend, "least_squares/walk_windows", config | {"RUN": tree.run}, 1, 1, doubles, packs=True
        )
    doubles = tree.words * schema.triangle.size if backend.teams.lanes(2) == 1 else 0
    return model_kernel(backend, "least_squares/span_cross", config, 1, 128, doubles)


def _bind_tree(backend: KernelBackend, rows: Rows, tree: Tree, both: bool = False) -> tuple[Kernel, Array, Array]:
    """The kernel that reads this tree, and its structs Rows and Tree. `both` includes any tree of squared discounts."""
    # The tree is passed in the slot of a scanned column, so that it is located as the model's other arrays are.
    form, argument, _ = bind(backend, replace(rows, column=rows.tree))
    kernel = _tree_kernel(form._replace(p=rows.p, column=None, height=0), tree._replace(levels=0))
    squared = 8 * (rows.tree.shape[-1] // 2) if both and rows.is_discounted else 0
    return kernel, argument, integers(rows.X.shape[-2], tree.levels, squared)


@primitive(unfused)
def span_cross_in_place(backend: KernelBackend, spans: Rows, tree: Tree, first: int) -> bool:
    """`span_cross` of the next level of any trees, into their nodes from `first` on. Returns whether it ran."""
    if _walks(backend, spans.p, tree):
        kernel, *structs = _bind_tree(backend, spans, tree, both=True)
        kernel(spans.count, *structs, first, 0, None, None, *_fitting(backend, None), None, None, size=2 * tree.leaf)
    return _walks(backend, spans.p, tree)


@primitive(twins.span_cross)
def span_cross(backend: KernelBackend, rows: Rows, tree: Tree) -> Array:
    """The Gram matrix of each ragged model, from the rows at its ends and the nodes of ``rows.tree``."""
    if tree is NO_TREE and rows.p <= backend.widest_pack:
        return sum_cross(backend, rows, length=rows.n)[:, 0]
    schema, (kernel, *structs) = schemas(rows.p), _bind_tree(backend, rows, tree)
    cross, size = backend.xp.empty((rows.count, schema.cross_size(tree.words))), tree.leaf + tree.fan
    if _walks(backend, rows.p, tree):
        kernel(rows.count, *structs, 0, 0, None, cross, *_fitting(backend, None), None, None, size=size)
    else:
        kernel(rows.count * backend.teams.lanes(schema.triangle.size), *structs, cross, size=8 * size)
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
def walk_windows(backend: KernelBackend, rows: Rows, solution: Solution, settings: Settings, tree: Tree) -> bool:
    """`span_cross`, `fit_cross` and any `Spread` in one launch, for up to `Backend.widest_pack` columns.

    The last batch axis has all the windows of a series, or consecutive ones from the start of a run. Returns whether
    it ran.
    """
    if not _walks(backend, rows.p, tree):
        return False
    windows, spread = rows.batch[-1], Spread(None, None, None, None)
    if rows.is_discounted:
        solution.spread = spread = Spread.allocate(np, rows.count, rows.p, redo=False)
    kernel, *structs = _bind_tree(backend, rows, tree, both=True)
    first, numbers = (0, rows.order) if windows == rows.X.shape[-2] else (int(rows.end.flat[0]) - 1, None)
    results = *_fitting(backend, (solution, settings)), spread.cov_root, spread.redo
    jobs, size = rows.count // windows * -(-windows // tree.run), tree.run * (5 * rows.p + 15)
    kernel(jobs, *structs, first, windows, numbers, None, *results, size=size)
    return True
