"""The loop of IRLS: sum the working rows, solve, and decide."""

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._glm.kernels import advance, iterate_at_once, sweep_parts
from gpuaurora._glm.state import Limits, Phase, Scheme, irls_schemas
from gpuaurora._least_squares.passes import at_solution
from gpuaurora._least_squares.records import Solution
from gpuaurora._linalg.products import add_up
from gpuaurora._types import Array


def sweep(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, phase: Phase) -> Array:
    return add_up(backend, at_solution(backend, rows, sweep_parts, solution, scheme, limits, phase))


def run_irls(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> None:
    """Run IRLS on the models that are on the scheme's route, until each is done or leaves that route."""
    if iterate_at_once(backend, rows, solution, scheme, limits):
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
            backend, sweep(backend, due, solution, scheme, limits, phase), solution, due.models, scheme, limits, phase
        )
