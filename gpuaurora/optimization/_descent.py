"""The loop that L-BFGS and Newton's methods share: evaluate, judge, turn; and audit the problems that stop."""

import math
from abc import ABC, abstractmethod

import numpy as np

from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._escape import way_down
from gpuaurora.optimization._kernels import line_search
from gpuaurora.optimization._objective import Function, Objective
from gpuaurora.optimization._rules import Limits, Problems, Search, TrialRule
from gpuaurora.optimization.result import OptimizationResult

ROUNDS_AHEAD = 6  # that the host queues on a GPU before it looks whether any problem is left
LONG_SEARCH = 5 * ROUNDS_AHEAD
MOST_AUDITS, MOST_RESTARTS = 12, 8
VANISHED = 1e-3  # of the largest size that a parameter has had, or of the fall in the loss
NOTHING = 1e-30  # of that fall: a sum of squares that is no more than the rounding of its first residuals

MESSAGES = {
    rules.CONVERGED: "Converged: the gradient norm is below tol, and the minimum is near",
    rules.AT_ROUNDING: "Converged: the gradient is down to rounding error",
    rules.LIMIT: "Maximum iterations reached: raise max_iter, or start again from x",
    rules.STALLED: "No further progress, though x is not shown to be a minimum: check that the loss is smooth and "
    "in float64, that grad_fn is its gradient, and that the minimum is not on the edge of its domain",
    rules.BAD_START: "The start, or the loss there, is not finite",
    rules.BAD_DERIVATIVE: "The gradient or the Hessian at x is not finite, or too large to square",
    rules.UNBOUNDED: "The loss falls without bound",
    rules.SINGULAR: "The Hessian is singular: try modified_newton",
    rules.SADDLE: "Stopped at a saddle point or a maximum: try another start",
}
_MESSAGES = np.array([MESSAGES.get(stage) for stage in range(int(max(MESSAGES)) + 1)], object)


class Descent(ABC):
    """One call of a minimiser, made and run within its objective's context. A subclass says where to search."""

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
        gradient, direction = xp.full(x.shape, np.nan), xp.zeros(x.shape)
        self.problems = Problems(table, x, gradient, direction, abs(x), xp.ones(x.shape), history)
        self.scalars = self.problems.scalars
        self.scalars.stage[...] = xp.where(xp.isfinite(x).all(-1), rules.STARTING, rules.BAD_START)

    @abstractmethod
    def turn(self) -> Array:
        """Give a direction to the problems that need one, and return every problem's next trial point."""

    def adapt(self, trials: Array) -> Array:
        """Called now and then in a long search. Returns the trial points, which it may change."""
        if differences := self.derivatives.differences:
            # A search with tiny steps may be creeping along the error in its gradient. A pause has that audited.
            s, problems = self.scalars, self.problems
            is_tiny = (abs(problems.direction) <= 1e-8 * problems.extent).all(-1)
            creeping = is_tiny & (s.stage == rules.SEARCHING) & ~differences.calibrated
            s.stage[...] = self.xp.where(creeping, rules.LIMIT, s.stage)
        return trials

    def _restart(self, wanted: Array) -> None:
        """Have the `wanted` problems forget their history, and evaluate x next."""
        xp, s, problems = self.xp, self.scalars, self.problems
        problems.direction[...] = xp.where(wanted[..., None], 0, problems.direction)
        for field, new in ((s.stage, rules.STARTING), (s.pairs, 0), (s.step, 0)):
            field[...] = xp.where(wanted, new, field)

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
        rounds, long = 0, LONG_SEARCH
        while self._is_running():
            if rounds == long:
                trials, long = self.adapt(trials), 3 * long
            rounds += self.ahead
            for _ in range(self.ahead):
                nit = self.scalars.nit.copy() if self.callback else None
                # The last round's arrays live until this round's exist, since its kernels may still be reading them.
                found = self.derivatives.evaluate(trials, value)
                line_search(self.backend, self.problems, self.rule, self.limits, *found)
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
            due &= ~(converged & differences.confirms(problems, self.limits))
        if not due.any():
            return False

        # A parameter that has all but vanished is measured by the size that it once had.
        size = xp.where(abs(problems.x) < 1e-10 * problems.extent, 0.01 * problems.extent, abs(problems.x))
        if differences:
            harmless = xp.minimum(tol, 1e-6 * s.steepest)
            gradient, error, response, is_known = differences.calibrate(problems.x, size, s.value, due, harmless)
        else:
            gradient, error, response, is_known = self.derivatives.measure(problems.x, size, problems.gradient)
        norm = xp.linalg.norm(gradient, axis=-1)
        unexplained = xp.where(abs(gradient) <= 4 * error, 0, abs(gradient))
        # A search that is stuck may keep a gradient under tol, if a slight change of the parameters would cause it.
        slight = (unexplained <= response * rules.accuracy(self.limits)).all(-1)
        stuck = (s.stage == rules.STALLED) | (s.idle > 2)
        settled = (unexplained == 0).all(-1) | (stuck & slight & (xp.linalg.norm(unexplained, axis=-1) < tol))
        stage = xp.where(settled & ~is_known, rules.STALLED, rules.TURNING)

        problems.gradient[...] = xp.where(due[..., None], gradient, problems.gradient)
        for field, new in ((s.stage, stage), (s.norm, norm), (s.best_norm, norm), (s.settled, settled), (s.idle, 0)):
            field[...] = xp.where(due, new, field)
        return True

    def _descend(self, wanted: Array, value: Value = None) -> None:
        """Take the `wanted` problems from their start to an audited stop."""
        xp, s = self.xp, self.scalars
        self.limits = self.limits._replace(pause=self.checkpoint)
        self._search(self.problems.x.copy(), value)
        audited_at = xp.where(wanted, -1.0, np.inf)
        for audits in range(1, MOST_AUDITS + 1):
            if not self._audit(audited_at):
                break
            checkpoint = self.checkpoint * 3**audits if audits < MOST_AUDITS else math.inf
            self.limits = self.limits._replace(pause=checkpoint)
            self._search(self.turn())

        if self.derivatives.differences:  # which count for nothing until they are audited
            s.stage[...] = xp.where((s.stage == rules.CONVERGED) & (s.nit > audited_at), rules.STALLED, s.stage)

    def _escape(self, wanted: Array, may_restart: bool) -> Array:
        """Start again lower down, where one of the `wanted` problems has stopped at no minimum. Which did."""
        xp, s, problems = self.xp, self.scalars, self.problems
        unproven = (s.stage == rules.CONVERGED) & (s.certain == 0)
        suspects = wanted & (unproven | (s.stage == rules.SADDLE) | (s.stage == rules.STALLED))
        if not suspects.any():
            return suspects
        found, x, value, metric = way_down(self.derivatives, problems, self.limits, suspects)
        if not found.any():
            return found
        nit = s.nit.copy()
        moves = found & (nit < self.max_iter) & may_restart
        problems.x[...] = xp.where(moves[..., None], x, problems.x)
        problems.metric[...] = xp.where(moves[..., None], metric, problems.metric)
        s.stage[...] = xp.where(found, xp.where(nit < self.max_iter, rules.STALLED, rules.LIMIT), s.stage)
        s.nit[...], s.value[...] = nit + moves, xp.where(moves, value, s.value)
        self._restart(moves)
        if self.callback:
            self._report(self.callback, nit)
        return moves

    def _solve(self, wanted: Array, value: Value = None) -> None:
        """Take the `wanted` problems to a stop that has no way down."""
        self._descend(wanted, value)
        for restarts in range(MOST_RESTARTS + 1):
            if not (wanted := self._escape(wanted, restarts < MOST_RESTARTS)).any():
                break
            self._descend(wanted)

    def _review(self) -> Array:
        """Go on from the stops that took a parameter and the loss for 0, measuring both by their present sizes.

        Beside a distant start, a small minimum looks like one at 0. Returns which problems went back to their stop.
        """
        xp, s, problems = self.xp, self.scalars, self.problems
        vanished = abs(problems.x) < VANISHED * problems.extent
        size, fall = abs(s.value), s.highest - s.value
        due = (s.stage == rules.CONVERGED) & (s.norm > 0) & vanished.any(-1)
        due &= (size > NOTHING * fall) & (size < VANISHED * fall)
        if not due.any():
            return due
        at_zero, slopes = self.derivatives.evaluate(xp.where(due[..., None] & vanished, 0, problems.x))
        is_zero = at_zero == 0
        due &= ~(is_zero & (slopes == 0).all(-1))
        if not due.any():
            return due

        x, gradient, before = problems.x.copy(), problems.gradient.copy(), Search._make(problems.table.copy())
        problems.extent[...] = xp.where(due[..., None], abs(x), problems.extent)
        highest = s.value + xp.maximum(size, NOTHING / rules.EXHAUSTED * fall)
        self._restart(due)
        for field, new in ((s.highest, highest), (s.noise, 0), (s.pairs, before.pairs)):
            field[...] = xp.where(due, new, field)
        self._solve(due)

        # Towards a minimum that is at 0, a search shrinks the loss for ever, or stalls in its rounding.
        shrinks = abs(s.value) <= size * xp.maximum(VANISHED, 0.7 ** (s.nit - before.nit))
        stays = (vanished | (abs(problems.x - x) <= VANISHED * abs(x))).all(-1)
        # That rounding can also spoil the differences, and then the first stop is the better one.
        spoilt = ~(s.norm < self.limits.tol)
        is_futile = is_zero | shrinks | (s.stage == rules.STALLED) | (spoilt & (s.value > before.value - size / 2))
        upheld = due & (s.stage != rules.CONVERGED) & ((stays & is_futile) | (abs(s.value) <= NOTHING * fall))
        back = upheld & spoilt
        for vector, old in ((problems.x, x), (problems.gradient, gradient)):
            vector[...] = xp.where(back[..., None], old, vector)
        for field, old in ((s.value, before.value), (s.norm, before.norm)):
            field[...] = xp.where(back, old, field)
        s.stage[...] = xp.where(upheld, rules.CONVERGED, s.stage)
        return back

    def run(self) -> OptimizationResult:
        xp, s, objective = self.xp, self.scalars, self.objective
        self._solve(xp.ones(objective.batch, bool), objective.first_value)
        self._review()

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
