"""The loop of IRLS: accumulate X'WX and the score, solve for the step, and decide what comes next."""

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._glm.kernels import accumulate_segments, advance, iterate_at_once
from gpuaurora._glm.state import IrlsControl, Phase, Scheme, irls_schemas
from gpuaurora._least_squares.passes import at_solution
from gpuaurora._least_squares.records import Solution
from gpuaurora._linalg.products import add_up
from gpuaurora._types import Array


def accumulate(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, phase: Phase) -> Array:
    """One pass over the rows at the trial point. Returns each model's `accumulator` record of `IrlsSchemas`."""
    return add_up(backend, at_solution(backend, rows, accumulate_segments, solution, scheme, phase))


def run_irls(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, control: IrlsControl) -> None:
    """Iterate the models whose `preconditioned` flag is the scheme's, until each is done or changes that flag."""
    if iterate_at_once(backend, rows, solution, scheme, control):
        return
    xp, schema = backend.xp, irls_schemas(solution.coef.shape[1]).iterate
    at = slice(None) if rows.models is None else rows.models
    while True:
        waiting = solution.estimate[at, schema.preconditioned] == float(scheme.preconditioned)
        phases = xp.where(waiting, solution.estimate[at, schema.phase], float(Phase.DONE))
        phase = Phase(int(phases.min()))
        if phase == Phase.DONE:
            return
        chosen = xp.flatnonzero(phases == float(phase))
        due = rows if len(chosen) == len(phases) else rows.only(rows.numbers(xp)[chosen])
        advance(
            backend, accumulate(backend, due, solution, scheme, phase), solution, due.models, scheme, control, phase
        )
