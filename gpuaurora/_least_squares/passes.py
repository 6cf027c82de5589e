"""Passes over the models' rows, whether those are on the device or are read in row chunks."""

from collections.abc import Callable
from functools import partial

from gpuaurora._batch.row_chunks import ViewReader, map_row_chunks, select_state
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares import wide
from gpuaurora._least_squares.kernels.cross import fit_in_one_pass
from gpuaurora._least_squares.kernels.qr import (
    correct,
    fit_at_once,
    gradient_parts,
    gram_parts,
    merge,
    solve_from_r,
    tsqr_parts,
)
from gpuaurora._least_squares.records import Settings, Solution
from gpuaurora._least_squares.rules import Level
from gpuaurora._linalg.products import add_up, added
from gpuaurora._status import Pending
from gpuaurora._types import Array


def _merged(backend: Backend, triangles: Array, p: int) -> Array:
    return merge(backend, triangles, p)[:, None]


def tsqr(backend: Backend, rows: Rows) -> Array:
    """The R factor of each model: Householder QR of each segment of its rows, then of their stacked factors."""
    by_library = wide.suits_library(backend, rows)
    if by_library and isinstance(rows.reader, ViewReader):  # in order, so there is nothing to merge
        return wide.library_parts(backend, rows)[:, 0]
    parts_of = wide.library_parts if by_library else tsqr_parts
    return merge(backend, map_row_chunks(backend, rows, parts_of, partial(_merged, p=rows.p)), rows.p)


def at_solution(
    backend: Backend, rows: Rows, parts_of: Callable[..., Array], solution: Solution, *arguments: object
) -> Array:
    """Run `parts_of`, a primitive that reads the rows and the present solution, and return its partial sums."""
    if rows.reader is None:
        return parts_of(backend, rows, solution, *arguments)

    def work(backend: Backend, row_chunk: Rows, coef: Array, estimate: Array, factor: Array) -> Array:
        share = Solution.allocate(backend.xp, len(coef), coef.shape[1], factor, estimate)
        share.coef = coef
        return parts_of(backend, row_chunk, share, *arguments)

    state = select_state((solution.coef, solution.estimate, solution.factor), rows.models)
    return map_row_chunks(backend, rows, work, added, *state)


def refine_once(backend: Backend, rows: Rows, solution: Solution, level: Level) -> None:
    """One step of iterative refinement: the gradient at the present coefficients, and its correction."""
    if rows.reader is not None:
        solution.seen[Pending.REFINING.value] = 0
    parts = at_solution(backend, rows, gradient_parts, solution, level)
    correct(backend, parts[:, 0] if parts.shape[1] == 2 else add_up(backend, parts), solution, rows.models, level)


def fit_by_qr(backend: Backend, rows: Rows, solution: Solution, settings: Settings) -> None:
    """TSQR and back substitution, then the first step of refinement if that is asked for."""
    if wide.suits_library(backend, rows) or not fit_at_once(backend, rows, solution, settings):
        solve_from_r(backend, tsqr(backend, rows), solution, rows.models, settings)
        if settings.refine:
            refine_once(backend, rows, solution, Level.COARSE)


def fit_by_normal_equations(backend: Backend, rows: Rows, solution: Solution, settings: Settings) -> None:
    """Cholesky of a Gram matrix in one double, then a step of any refinement. An ill-conditioned model gets RETRY."""
    solve_from_r(
        backend,
        add_up(backend, map_row_chunks(backend, rows, gram_parts, added)),
        solution,
        rows.models,
        settings,
        True,
    )
    if settings.refine:
        refine_once(backend, rows, solution, Level.COARSE)


def fit_by_cross_products(backend: Backend, rows: Rows, solution: Solution, settings: Settings) -> None:
    """Cholesky of a Gram matrix in two doubles, in one pass. A backend without that kernel takes QR."""
    if not fit_in_one_pass(backend, rows, solution, settings):
        fit_by_qr(backend, rows, solution, settings)
