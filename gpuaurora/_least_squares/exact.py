"""Drives a batch of least-squares fits: a first method, QR as its fallback, rescaling, and iterative refinement."""

import math
from collections.abc import Callable
from dataclasses import replace

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.passes import fit_by_qr, refine_once
from gpuaurora._least_squares.records import Settings, Solution
from gpuaurora._least_squares.rescale import rescaled, restore
from gpuaurora._least_squares.rules import Level
from gpuaurora._least_squares.size_classes import by_size
from gpuaurora._status import NOT_OK_CODES, STATUS_CODES, Pending, Status
from gpuaurora._types import Array

# Fits models by one method. It leaves a `Pending` status on those that need more work.
FirstPass = Callable[[Backend, Rows, Solution, Settings], None]


def solve_exactly(
    backend: Backend,
    rows: Rows,
    settings: Settings,
    first_pass: FirstPass = fit_by_qr,
    shared_factor: Array | None = None,
) -> tuple[Solution, bool]:
    """The solution of every model, and whether any status is other than OK.

    Most batches finish in the `first_pass`, and the host waits for the device once. Only the models that need more
    take part in the later steps.
    """
    xp = backend.xp
    solution = Solution.allocate(xp, math.prod(rows.batch), rows.p, shared_factor)
    if rows.models is not None:
        solution.status[...] = Status.OK.value  # the others have nothing pending
    seen = bytes(STATUS_CODES)

    def having(code: Pending) -> Array:
        return xp.flatnonzero(solution.status == code.value)

    def look() -> bool:
        """Wait for the device, and fetch the statuses that have occurred. Returns whether any model is REFINING."""
        nonlocal seen
        seen = backend.get(solution.seen).tobytes()
        return seen[Pending.REFINING] > 0

    def for_each_size(chosen: Rows, work: Callable[..., None], *arguments: object, copies: bool = False) -> bool:
        refining = False
        for part in by_size(backend, chosen, copies):
            work(backend, part, solution, *arguments)
            refining |= look()
        return refining

    def pending() -> Rows:
        """The models whose status is RETRY. Clears ``seen[RETRY]``, for the fallback to set anew."""
        solution.unshare(xp)
        solution.seen[Pending.RETRY] = 0
        models = having(Pending.RETRY)
        return rows if len(models) == rows.count else rows.only(models)

    if rows.tree is None:
        refining = for_each_size(rows, first_pass, settings)
    else:
        first_pass(backend, rows, solution, settings)
        refining = look()
    if seen[Pending.RETRY] and (unsettled := pending()).count:
        refining |= for_each_size(unsettled, fit_by_qr, settings, copies=True)
    if seen[Pending.RESCALE]:
        for copy in rescaled(backend, rows, having(Pending.RESCALE)):
            scaled, _ = solve_exactly(backend, copy.rows, replace(settings.of(copy.models), in_range=True))
            restore(xp, copy, scaled, solution)
        look()
    # Each step must halve the last, or the model ends as NOT_CONVERGED.
    while refining and len(models := having(Pending.REFINING)):
        refining = for_each_size(rows.only(models), refine_once, Level.FINE, copies=True)
    return solution, any(seen[NOT_OK_CODES])
