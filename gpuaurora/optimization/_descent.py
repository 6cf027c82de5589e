"""The loop that L-BFGS and Newton's methods share: evaluate, test the trial point, choose a direction.

A problem that stops is then checked: for error in its gradient, and for a saddle point or a plateau. The thresholds
are empirical margins.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._escape import find_lower_point
from gpuaurora.optimization._kernels import line_search
from gpuaurora.optimization._objective import Objective, UserFunction
from gpuaurora.optimization._rules import Problems, Search, SearchOptions, TrialRule
from gpuaurora.optimization._units import pattern

ROUNDS_AHEAD = 6  # rounds that the host queues on a GPU before it checks whether any problem is still running
LONG_SEARCH = 5 * ROUNDS_AHEAD
MOST_GRADIENT_CHECKS, MOST_RESTARTS = 12, 8


class Descent(ABC):
    """A search, made and run within its objective's context. A subclass gives the search direction."""

    def __init__(
        self,
        objective: Objective,
        derivatives: Derivatives,
        rule: TrialRule,
        options: SearchOptions,
        callback: UserFunction | None,
        memory: int = 0,
    ) -> None:
        self.objective, self.derivatives, self.rule, self.options = objective, derivatives, rule, options
        self.backend, self.xp, self.callback = objective.backend, objective.xp, callback
        self.reported, self.max_iter = 0, options.max_iter
        self.checkpoint = math.inf  # the updates after which a running problem's gradient is checked
        # Waiting for the device costs nothing beside a round of differences, and a callback must wait anyway.
        self.ahead = 1 if self.backend.on_host or callback or derivatives.differences else ROUNDS_AHEAD

        x = objective.start()
        self._begin(x, self.xp.zeros((*objective.batch, memory, 2, x.shape[-1])))

    def _begin(self, x: Array, history: Array) -> None:
        xp, batch = self.xp, self.objective.batch
        table = xp.empty((len(Search._fields), *batch))
        table.T[...] = xp.asarray(np.array(Search()))
        gradient, direction = xp.full(x.shape, np.nan), xp.zeros(x.shape)
        self.problems = Problems(table, x, gradient, direction, abs(x), xp.ones(x.shape), history)
        self.scalars, self.stiffness = self.problems.scalars, xp.zeros(x.shape)
        self.scalars.stage[...] = xp.where(xp.isfinite(x).all(-1), rules.STARTING, rules.BAD_START)

    @abstractmethod
    def choose_direction(self) -> Array:
        """Give a direction to the problems that need one, and return every problem's next trial point."""

    def adapt(self, trials: Array) -> Array:
        """Called now and then in a long search. Returns the trial points, which it may change."""
        if differences := self.derivatives.differences:
            # Tiny steps may only be following the error of the differences. Stopping at LIMIT has the gradient checked.
            s, problems = self.scalars, self.problems
            is_tiny = (abs(problems.direction) <= 1e-8 * problems.extent).all(-1)
            creeping = is_tiny & (s.stage == rules.SEARCHING) & ~differences.calibrated
            s.stage[...] = self.xp.where(creeping, rules.LIMIT, s.stage)
        return trials

    def _restart(self, wanted: Array) -> None:
        """Clear the history of the `wanted` problems, and make x their next trial point."""
        xp, s, problems = self.xp, self.scalars, self.problems
        problems.direction[...] = xp.where(wanted[..., None], 0, problems.direction)
        for field, new in ((s.stage, rules.STARTING), (s.pairs, 0), (s.step, 0)):
            field[...] = xp.where(wanted, new, field)

    def _is_running(self) -> bool:
        stage = self.scalars.stage
        return bool((stage <= rules.NEEDS_DIRECTION).any()) if stage.ndim else float(stage) <= rules.NEEDS_DIRECTION

    def _report(self, nit: Array) -> None:
        if self.callback and (self.scalars.nit > nit).any():
            deliver = self.objective.deliver
            self.callback(self.reported, deliver(self.problems.x), deliver(self.scalars.value))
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
                line_search(self.backend, self.problems, self.rule, self.options, *found)
                self._report(nit)
                trials, value = self.choose_direction(), None

    def _check_gradient(self, checked_at: Array) -> bool:
        """Resume the stopped problems that need an estimate of their gradient's error. Returns whether any did.

        A search stalls either because its gradient is rounding error, which is a success, or short of that. Finite
        differences can also give a false stop of either kind. A problem is checked once at a point: `checked_at` holds
        its `nit` at the last check.
        """
        xp, s, problems, tol = self.xp, self.scalars, self.problems, self.options.tol
        differences = self.derivatives.differences
        due = (s.stage == rules.STALLED) | ((s.stage == rules.LIMIT) & ((s.idle > 2) | (s.nit < self.max_iter)))
        if differences:
            due |= (s.stage == rules.CONVERGED) | (s.stage >= rules.SINGULAR) | (s.stage == rules.BAD_DERIVATIVE)
        due &= s.nit > checked_at
        checked_at[...] = xp.where(due, s.nit, checked_at)
        if differences and (converged := due & (s.stage == rules.CONVERGED) & ~differences.calibrated).any():
            due &= ~(converged & differences.confirms(problems, self.options))
        if not due.any():
            return False

        # A parameter that is now almost 0 takes its scale from its largest magnitude so far.
        size = xp.where(abs(problems.x) < 1e-10 * problems.extent, 0.01 * problems.extent, abs(problems.x))
        if differences:
            harmless = xp.minimum(tol, 1e-6 * s.steepest)
            gradient, error, sensitivity, is_known = differences.calibrate(problems.x, size, s.value, due, harmless)
        else:
            gradient, error, sensitivity, is_known = self.derivatives.measure(problems.x, size, problems.gradient)
        norm = xp.linalg.norm(gradient, axis=-1)
        unexplained = xp.where(abs(gradient) <= 4 * error, 0, abs(gradient))
        # A stalled search passes if its gradient is under tol, and no more than a change of the parameters within their
        # tolerance would cause.
        slight = (unexplained <= sensitivity * rules.accuracy(self.options)).all(-1)
        stuck = (s.stage == rules.STALLED) | (s.idle > 2)
        at_rounding = (unexplained == 0).all(-1) | (stuck & slight & (xp.linalg.norm(unexplained, axis=-1) < tol))
        stage = xp.where(at_rounding & ~is_known, rules.STALLED, rules.NEEDS_DIRECTION)

        problems.gradient[...] = xp.where(due[..., None], gradient, problems.gradient)
        for field, new in (
            (s.stage, stage),
            (s.norm, norm),
            (s.best_norm, norm),
            (s.at_rounding, at_rounding),
            (s.idle, 0),
        ):
            field[...] = xp.where(due, new, field)
        return True

    def _descend(self, wanted: Array, value: Value = None) -> None:
        """Run the `wanted` problems from their start to a stop whose gradient has been checked."""
        xp, s = self.xp, self.scalars
        self.options = self.options._replace(pause=self.checkpoint)
        self._search(self.problems.x.copy(), value)
        checked_at = xp.where(wanted, -1.0, np.inf)
        for checks in range(1, MOST_GRADIENT_CHECKS + 1):
            if not self._check_gradient(checked_at):
                break
            checkpoint = self.checkpoint * 3**checks if checks < MOST_GRADIENT_CHECKS else math.inf
            self.options = self.options._replace(pause=checkpoint)
            self._search(self.choose_direction())

        if self.derivatives.differences:  # convergence on unchecked differences is no success
            s.stage[...] = xp.where((s.stage == rules.CONVERGED) & (s.nit > checked_at), rules.STALLED, s.stage)

    def _escape(self, wanted: Array, may_restart: bool) -> Array:
        """Restart from a lower point the `wanted` problems that have stopped at no minimum. Returns which restarted."""
        xp, s, problems = self.xp, self.scalars, self.problems
        doubtful = wanted & ((s.stage == rules.CONVERGED) | (s.stage == rules.SADDLE) | (s.stage == rules.STALLED))
        if not doubtful.any():
            return doubtful
        lower = find_lower_point(self.derivatives, problems, self.options, doubtful)
        found, x, value, metric, plateau, stiffness = lower
        self.stiffness = xp.where(doubtful[..., None], stiffness, self.stiffness)
        if plateau.any():
            s.stage[...] = xp.where(plateau & (abs(s.value) > self._resolution()), rules.PLATEAU, s.stage)
        if not found.any():
            return found
        nit = s.nit.copy()
        moves = found & (nit < self.max_iter) & may_restart
        problems.x[...] = xp.where(moves[..., None], x, problems.x)
        problems.metric[...] = xp.where(moves[..., None], metric, problems.metric)
        s.stage[...] = xp.where(found, xp.where(nit < self.max_iter, rules.STALLED, rules.LIMIT), s.stage)
        s.nit[...], s.value[...] = nit + moves, xp.where(moves, value, s.value)
        self._restart(moves)
        self._report(nit)
        return moves

    def _solve(self, wanted: Array, value: Value = None) -> None:
        """Run the `wanted` problems to a stop near which no lower point is found."""
        self._descend(wanted, value)
        for restarts in range(MOST_RESTARTS + 1):
            if not (wanted := self._escape(wanted, restarts < MOST_RESTARTS)).any():
                break
            self._descend(wanted)

    def _resolution(self) -> Array:
        """A change in the loss that is too small to matter: about that of moving the parameters by a millionth."""
        xp, x = self.xp, self.problems.x
        rise = self.derivatives.value(x * xp.asarray(1 + 1e-3 * pattern(x.shape[-1]))) - self.scalars.value
        return xp.where((rise > 0) & (rise < np.inf), 1e-6 * rise, 0)
