"""Takes a batch of least-squares models from rows to exact coefficients."""

import math
from collections.abc import Callable
from dataclasses import replace

from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.cross import shape_of_tree
from gpuaurora._least_squares.long_windows import retry_long_windows
from gpuaurora._least_squares.rescale import rescaled
from gpuaurora._least_squares.rescale import restore
from gpuaurora._least_squares.size_classes import by_size
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares.rules import Level
from gpuaurora._status import FINAL_FAULTS, STATUS_CODES, Pending, Status
from gpuaurora._types import Array


def solve_exactly(
    backend: Backend,
    rows: Rows,
    settings: Settings,
    method: str = "qr",
    shared_factor: Array | None = None,
    cross: Array | None = None,
) -> tuple[Solution, bool]:
    """The solution of every model, and whether any status is other than OK.

    The first step starts from a `shared_factor` or from each model's `cross` products, if either is given, or from
    the tree of long windows.
    Most batches finish in it, and the host waits for the device once. Only the models that need more take part in the
    later steps.
    """
    xp = backend.xp
    solution = Solution.allocate(xp, math.prod(rows.batch), rows.p, shared_factor)
    if rows.models is not None:
        solution.status[...] = Status.OK.value  # the others have nothing pending
    seen = bytes(STATUS_CODES)

    def having(code: Pending) -> Array:
        return xp.flatnonzero(solution.status == code.value)

    def look() -> bool:
        """Waits for the device. Returns whether the last step left any model refining."""
        nonlocal seen
        seen = backend.get(solution.seen).tobytes()
        return seen[Pending.REFINING] > 0

    def for_each_size(chosen: Rows, work: Callable[..., None], *arguments: object, copies: bool = False) -> bool:
        refining = False
        for part in by_size(backend, chosen, copies):
            work(part, solution, *arguments)
            refining |= look()
        return refining

    def pending() -> Rows:
        """The models that were left for another route, which has the last word on whether any still is."""
        solution.unshare(xp)
        solution.seen[Pending.RETRY] = 0
        models = having(Pending.RETRY)
        return rows if len(models) == rows.count else rows.only(models)

    refining = False
    if cross is not None:
        backend.fit_cross(cross, solution, settings, False)
        look()
    elif "tree" in rows.extras:
        backend.fit_windows(rows, solution, settings, *shape_of_tree(rows))
        look()
        if seen[Pending.RETRY] and "fine_tree" in rows.extras:
            retry_long_windows(backend, rows, solution, settings)
            look()
    elif shared_factor is not None:
        refining = for_each_size(rows, backend.fit_shared)
    elif method == "auto":
        refining = for_each_size(rows, backend.fit_fastest, settings)
    else:
        refining = for_each_size(rows, backend.fit, settings, method == "cholesky")

    if seen[Pending.RETRY]:
        refining |= for_each_size(pending(), backend.fit, settings, copies=True)
    if seen[Pending.RESCALE]:
        for copy in rescaled(backend, rows, having(Pending.RESCALE)):
            dropped = None if settings.dropped is None else settings.dropped[copy.models]
            scaled, _ = solve_exactly(backend, copy.rows, replace(settings, in_range=True, dropped=dropped))
            restore(xp, copy, scaled, solution)
        look()
    # Each step must halve the last, or the model ends as NOT_CONVERGED.
    while refining and len(models := having(Pending.REFINING)):
        refining = for_each_size(rows.only(models), backend.step, Level.FINE, copies=True)
    return solution, any(seen[FINAL_FAULTS])
