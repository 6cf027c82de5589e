"""Fits models whose own vectors are the rows of a sparse matrix, in time proportional to the stored entries."""

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import in_memory
from gpuaurora._least_squares.exact import FirstPass, solve_exactly
from gpuaurora._least_squares.records import Settings, Solution
from gpuaurora._status import Pending
from gpuaurora._types import Array


def solve_sparse(
    backend: Backend, rows: Rows, settings: Settings, first_pass: FirstPass, shared_factor: Array | None = None
) -> tuple[Solution, bool]:
    """`solve_exactly`, for a `first_pass` that projects. Only the vectors that it leaves pending are made dense."""
    xp = backend.xp
    solution = Solution.allocate(xp, rows.count, rows.p, shared_factor)
    if rows.column is None and shared_factor is None:  # the design is out of range, so nothing was projected on it
        solution.status[...] = Pending.RETRY.value
    else:
        first_pass(backend, rows, solution, settings)
    pending, most = xp.flatnonzero(solution.status >= min(Pending).value), 2 * backend.scratch_size // rows.n + 1
    for first in range(0, len(pending), most):
        models = pending[first : first + most]
        dense = in_memory(backend, rows.only(models).chosen(xp))
        part, _ = solve_exactly(backend, dense, settings, first_pass, shared_factor)
        if part.factor is not shared_factor:
            solution.unshare(xp)
        solution.store(models, part, with_factor=solution.factor is not shared_factor)
    return solution, bool(solution.status.any())
