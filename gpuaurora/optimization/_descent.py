"""The loop that L-BFGS and Newton's methods share: evaluate, judge, turn; and audit the problems that stop."""

import math
from abc import ABC, abstractmethod

import numpy as np

from gpuaurora import _descent_rules as rules
from gpuaurora._descent_rules import Limits, Problems, Search, TrialRule
from gpuaurora._trace import Value
from gpuaurora._types import Array
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._escape import way_down
from gpuaurora.optimization._objective import Function, Objective
from gpuaurora.optimization.result import OptimizationResult

ROUNDS_AHEAD = 6  # that the host queues on a GPU before it looks whether any problem is left
MOST_AUDITS = 12

MESSAGES = {
    rules.CONVERGED: "Converged: the gradient norm is below tol",
    rules.AT_ROUNDING: "Converged: the gradient is down to rounding error",
    rules.LIMIT: "Maximum iterations reached: raise max_iter, or start again from x",
    rules.STALLED: "No further progress, though the gradient is not small: check that the loss is smooth and in "
    "float64, that grad_fn is its gradient, and that the minimum is not on the edge of its domain",
    rules.BAD_START: "The start, or the loss there, is not finite",
    rules.BAD_DERIVATIVE: "The gradient or the Hessian at x is not finite, or too large to square",
    rules.UNBOUNDED: "The loss falls without bound",
    rules.SINGULAR: "The Hessian is singular: try modified_newton",
    rules.SADDLE: "Stopped at a saddle point or a maximum: try another start",
}
_MESSAGES = np.array([MESSAGES.get(stage) for stage in range(int(max(MESSAGES)) + 1)], object)


class Descent(ABC):
    """One call of a minimiser, made and run within its objective's context. A subclass says where to search."""

    suspect: float  # the stage in which the method may have stopped though there is a way down

    def __init__(
        self,
        objective: Objective,
        derivatives: Derivatives,
        rule: TrialRule,
        limits: Limits,
        callback: Function | None,
        memory: int = 0,
    ) -> None:
        self.objective, self.derivatives, self.rule, self.limits = objective, derivatives, rule, limits
        self.backend, self.xp, self.callback = objective.backend, objective.xp, callback
        self.reported, self.max_iter = 0, limits.max_iter
        self.checkpoint = math.inf  # the updates after which a problem is audited even though it has not stopped
        # Waiting for the device costs nothing beside a round of differences, and a callback must wait anyway.
        self.ahead = 1 if self.backend.on_host or callback or derivatives.differences else ROUNDS_AHEAD

        xp, batch, x = self.xp, objective.batch, objective.start()
        table = xp.empty((len(Search._fields), *batch))
        table.T[...] = xp.asarray(np.array(Search()))
        history = xp.zeros((*batch, memory, 2, x.shape[-1]))
        self.problems = Problems(table, x, xp.full(x.shape, np.nan), xp.zeros(x.shape), history)
        self.scalars = self.problems.scalars
        self.scalars.stage[...] = xp.where(xp.isfinite(x).all(-1), rules.STARTING, rules.BAD_START)

    @abstractmethod
    def turn(self) -> Array:
        """Give a direction to the problems that need one, and return every problem's next trial point."""

    def _is_running(self) -> bool:
        stage = self.scalars.stage
        return bool((stage <= rules.TURNING).any()) if stage.ndim else float(stage) <= rules.TURNING

    def _report(self, callback: Function, nit: Array) -> None:
        if (self.scalars.nit > nit).any():
            deliver = self.objective.deliver
            callback(self.reported, deliver(self.problems.x), deliver(self.scalars.value))
            self.reported += 1

    def _search(self, trials: Array, value: Value = None) -> None:
        """Run until every problem has stopped. `value` is the loss at the first `trials`, if it is known."""
        while self._is_running():
            for _ in range(self.ahead):
                nit = self.scalars.nit.copy() if self.callback else None
                # The last round's arrays live until this round's exist, since its kernels may still be reading them.
                found = self.derivatives.evaluate(trials, value)
                self.backend.descent.line_search(self.problems, self.rule, self.limits, *found)
                if self.callback:
                    self._report(self.callback, nit)
                trials, value = self.turn(), None

    def _audit(self, audited_at: Array) -> bool:
        """Measure the gradient's error where a verdict depends on it, and send those problems on. Whether any were.

        A search stalls either at rounding, which is a success, or short of it. Differences can also be wrong, in
        either direction. A problem is audited once at a point: `audited_at` holds its `nit` at the last time.
        """
        xp, s, problems, tol = self.xp, self.scalars, self.problems, self.limits.tol
        differences = self.derivatives.differences
        due = (s.stage == rules.STALLED) | ((s.stage == rules.LIMIT) & ((s.idle > 2) | (s.nit < self.max_iter)))
        if differences:
            due |= (s.stage == rules.CONVERGED) | (s.stage >= rules.SINGULAR) | (s.stage == rules.BAD_DERIVATIVE)
        due &= s.nit > audited_at
        audited_at[...] = xp.where(due, s.nit, audited_at)
        if differences and (converged := due & (s.stage == rules.CONVERGED) & ~differences.calibrated).any():
            due &= ~(converged & differences.confirms(problems.x, s.value, problems.gradient, tol))
        if not due.any():
            return False

        if differences:
            gradient, error, is_known = differences.calibrate(problems.x, s.value, due, tol)
        else:
            gradient, error = problems.gradient, self.derivatives.rounding(problems.x, problems.gradient)
            is_known = xp.ones(due.shape, bool)
        norm = xp.linalg.norm(gradient, axis=-1)
        unexplained = xp.linalg.norm(xp.where(abs(gradient) <= 4 * error, 0, gradient), axis=-1)
        settled = (unexplained < tol) | (unexplained == 0)
        stage = xp.where(settled & ~is_known, rules.STALLED, rules.TURNING)

        problems.gradient[...] = xp.where(due[..., None], gradient, problems.gradient)
        for field, new in ((s.stage, stage), (s.norm, norm), (s.best_norm, norm), (s.settled, settled), (s.idle, 0)):
            field[...] = xp.where(due, new, field)
        return True

    def _descend(self, wanted: Array, value: Value = None) -> None:
        """Take the `wanted` problems from their start to an audited stop."""
        xp, s = self.xp, self.scalars
        self.limits = self.limits._replace(max_iter=min(self.max_iter, self.checkpoint))
        self._search(self.problems.x.copy(), value)
        audited_at = xp.where(wanted, -1.0, np.inf)
        for audits in range(1, MOST_AUDITS + 1):
            if not self._audit(audited_at):
                break
            checkpoint = self.checkpoint * 3**audits if audits < MOST_AUDITS else math.inf
            self.limits = self.limits._replace(max_iter=min(self.max_iter, checkpoint))
            self._search(self.turn())

        if self.derivatives.differences:  # which count for nothing until they are audited
            s.stage[...] = xp.where((s.stage == rules.CONVERGED) & (s.nit > audited_at), rules.STALLED, s.stage)

    def _escape(self, wanted: Array) -> Array:
        """Start again lower down, where one of the `wanted` problems has stopped at no minimum. Which did."""
        xp, s, problems = self.xp, self.scalars, self.problems
        suspects = wanted & (s.stage == self.suspect)
        if not suspects.any():
            return suspects
        found, x, value = way_down(self.derivatives, problems, suspects)
        if not found.any():
            return found
        nit = s.nit.copy()
        moves = found & (nit < self.max_iter)
        problems.x[...] = xp.where(moves[..., None], x, problems.x)
        problems.direction[...] = xp.where(moves[..., None], 0, problems.direction)
        s.stage[...] = xp.where(found, rules.SADDLE, s.stage)
        for field, new in ((s.stage, rules.STARTING), (s.nit, nit + 1), (s.value, value), (s.pairs, 0), (s.step, 0)):
            field[...] = xp.where(moves, new, field)
        if self.callback:
            self._report(self.callback, nit)
        return moves

    def run(self) -> OptimizationResult:
        xp, s, objective = self.xp, self.scalars, self.objective
        wanted = xp.ones(objective.batch, bool)
        self._descend(wanted, objective.first_value)
        while (wanted := self._escape(wanted)).any():
            self._descend(wanted)

        success = s.stage == rules.CONVERGED
        stage = xp.where(success & (s.norm >= self.limits.tol), rules.AT_ROUNDING, s.stage)
        return OptimizationResult(
            x=objective.deliver(self.problems.x),
            fun=objective.deliver(s.value),
            grad=objective.deliver(self.problems.gradient),
            success=objective.deliver(success),
            message=_MESSAGES[self.backend.get(stage.astype(np.int8))],
            nit=objective.deliver(s.nit.astype(np.int32)),
            nfev=objective.nfev,
            njev=self.derivatives.njev,
            nhev=self.derivatives.nhev,
            backtrack_iterations=int(s.halvings.sum()),
        )
