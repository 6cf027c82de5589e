"""Takes a batch of least-squares models from rows to exact coefficients."""

import math
from dataclasses import replace

from gpuaurora._backend.protocol import Backend
from gpuaurora._core.rescale import rescaled, restore
from gpuaurora._records import Settings, Solution
from gpuaurora._rows import Rows
from gpuaurora._rules import Level
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array


def solve_exactly(
    backend: Backend, rows: Rows, settings: Settings, by_cholesky: bool = False, shared_factor: Array | None = None
) -> tuple[Solution, bool]:
    """The solution of every model, and whether any status is other than OK.

    Most batches finish in the first step, and the host waits for the device once. Only the models that need more take
    part in the later steps.
    """
    xp = backend.xp
    solution = Solution.allocate(xp, math.prod(rows.batch), rows.p, shared_factor)
    if rows.models is not None:
        solution.status[...] = Status.OK.value  # the others have nothing pending
    if shared_factor is None:
        backend.fit(rows, solution, settings, by_cholesky)
    else:
        backend.fit_shared(rows, solution)
    seen = backend.get(solution.seen).tobytes()
    refining = seen[Pending.REFINING]

    def having(code: Pending) -> Array:
        return xp.flatnonzero(solution.status == code.value)

    if seen[Pending.RETRY]:
        solution.unshare(xp)
        backend.fit(rows.only(having(Pending.RETRY)), solution, settings)
        seen = backend.get(solution.seen).tobytes()
        refining |= seen[Pending.REFINING]
    if seen[Pending.RESCALE]:
        for copy in rescaled(backend, rows, having(Pending.RESCALE)):
            dropped = None if settings.dropped is None else settings.dropped[copy.models]
            scaled, _ = solve_exactly(backend, copy.rows, replace(settings, in_range=True, dropped=dropped))
            restore(xp, copy, scaled, solution)
        seen = backend.get(solution.seen).tobytes()
    while refining:  # each step must halve the last, or the model ends as NOT_CONVERGED
        backend.step(rows.only(having(Pending.REFINING)), solution, Level.FINE)
        seen = backend.get(solution.seen).tobytes()
        refining = seen[Pending.REFINING]
    return solution, any(seen[1 : min(Pending)])
