"""A linear fit of rows that are on the device: pivoting, the solve, the minimum-norm solution and the covariance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.discounts import discounted_fields
from gpuaurora._least_squares.exact import FirstPass, solve_exactly
from gpuaurora._least_squares.minimum_norm import minimum_norm
from gpuaurora._least_squares.rank import default_tol, pivot_by_norm
from gpuaurora._least_squares.records import Settings, Solution
from gpuaurora._least_squares.sparse_vectors import solve_sparse
from gpuaurora._status import Pending
from gpuaurora._types import Array


@dataclass(slots=True)
class LinearOptions:
    method: str
    pivoting: str
    tol: float | None
    refine: bool
    # Gives the fields of a robust covariance, from the rows, their solution and any root of ``(X'WX)^+`` from the SVD.
    covariance: Callable[[Backend, Rows, Solution, Array | None], dict[str, Array]] | None
    min_rows: int
    # Changes the solution to suit correlated errors, and gives the further fields of the fit.
    generalise: Callable[[Backend, Rows, Solution], dict[str, Array]] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the Gram matrix of ``[X | y | 1]`` gives the whole fit."""
        return self.covariance is None and self.generalise is None and self.method != "svd" and self.pivoting == "order"


def _settings(backend: Backend, rows: Rows, options: LinearOptions) -> tuple[Settings, dict[str, Array]]:
    tol = default_tol(rows.X) if options.tol is None else options.tol
    if options.method == "svd" and options.tol is not None:
        # The singular values decide, so QR must keep whatever they might.
        return Settings(min(default_tol(rows.X), tol / rows.p), options.min_rows, options.refine), {}
    if options.pivoting == "order":
        return Settings(tol, options.min_rows, options.refine), {}
    pivot, dropped = pivot_by_norm(backend, rows, tol)
    return Settings(0.0, options.min_rows, options.refine, dropped=dropped), {"pivot": pivot}


class SharedDesign(NamedTuple):
    settings: Settings
    fields: dict[str, Array]
    factor: Array


def factor_design(backend: Backend, rows: Rows, options: LinearOptions) -> SharedDesign | None:
    """Factor the design that all of `rows` share. None if it is so far out of range that each model needs rescaling."""
    # A design that is factored only once is worth QR, whatever the method.
    design = rows.design(backend.xp)
    settings, fields = _settings(backend, design, options)
    solution, _ = solve_exactly(backend, design, replace(settings, refine=False))
    return None if backend.get(solution.seen)[Pending.RESCALE] else SharedDesign(settings, fields, solution.factor)


def fit_linear(
    backend: Backend, rows: Rows, options: LinearOptions, first_pass: FirstPass, shared: SharedDesign | None = None
) -> Outcome:
    xp, solve = backend.xp, solve_exactly if rows.deferred is None else solve_sparse
    if shared is None:
        settings, by_design = _settings(backend, rows, options)
        solution, flagged = solve(backend, rows, settings, first_pass)
    else:
        settings, by_design = shared.settings, dict(shared.fields)
        if settings.dropped is not None:
            settings = replace(settings, dropped=xp.repeat(settings.dropped, rows.count, axis=0))
        solution, flagged = solve(backend, rows, settings, first_pass, shared.factor)
    further = {} if options.generalise is None else options.generalise(backend, rows, solution)
    still_shared = shared is not None and solution.factor is shared.factor
    if shared is not None and not still_shared:
        by_design = {name: xp.repeat(values, rows.count, axis=0) for name, values in by_design.items()}

    if options.method == "svd":
        by_design |= minimum_norm(backend, rows, solution, options.tol)
        flagged |= options.tol is not None
    own = {"coef": solution.coef, "stderr": solution.stderr, "status": solution.status, "estimate": solution.estimate}
    own |= further
    if rows.is_discounted:
        own |= discounted_fields(backend, rows, solution, by_design.get("root"))
    if options.covariance is not None:
        own |= options.covariance(backend, rows, solution, by_design.get("root"))
    by_design["factor"] = solution.factor
    return Outcome(own, by_design, flagged) if still_shared else Outcome(own | by_design, {}, flagged)
