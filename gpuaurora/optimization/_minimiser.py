"""A whole call of a minimiser: a search, and second searches that test its doubtful stops.

From a distant start, a small minimum looks like one at 0, and a valley that runs off to infinity looks level. No probe
near x can tell the difference, but a search that starts elsewhere and knows nothing of the first can. The thresholds
are empirical margins.
"""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np

from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._descent import MOST_RESTARTS, Descent
from gpuaurora.optimization._units import pattern
from gpuaurora.optimization.result import OptimizationResult

# A parameter under this share of its largest magnitude, or a loss under this share of its decrease, is near 0.
VANISHED = 1e-3
CANCELLING = 1e4  # parameters cancel if each alone moves the loss this many times more than shrinking all does
RAN_OFF = 1e20  # times the start

MESSAGES = {
    rules.CONVERGED: "Converged: the gradient norm is below tol, and the minimum is near",
    rules.AT_ROUNDING: "Converged: the gradient is down to rounding error",
    rules.FLAT: "Converged, in a valley that is flat or nearly so: the loss may not determine every parameter",
    rules.LIMIT: "Maximum iterations reached: raise max_iter, or start again from x",
    rules.STALLED: "No further progress, though x is not shown to be a minimum: check that the loss is smooth and "
    "in float64, that grad_fn is its gradient, and that the minimum is not on the edge of its domain",
    rules.BAD_START: "The start, or the loss there, is not finite",
    rules.BAD_DERIVATIVE: "The gradient or the Hessian at x is not finite, or too large to square",
    rules.UNBOUNDED: "The loss falls without bound",
    rules.SINGULAR: "The Hessian is singular: try modified_newton",
    rules.SADDLE: "Stopped at a saddle point or a maximum: try another start",
    rules.PLATEAU: "The loss levels off as a parameter grows, so x is no distinct minimum: try a start at the scale of "
    "the data, and check that the data determine every parameter",
    rules.VALLEY: "Stopped in a flat valley that is not shown to be a minimum, as when parameters cancel or run off to "
    "infinity, two terms coincide, or a peak meets one point: try a start at the scale of the data, or a model with "
    "fewer parameters",
    rules.WRONG_GRADIENT: "grad_fn is not the gradient of the loss, which still slopes at x: look for a missing term "
    "or factor, or leave grad_fn out",
}
_MESSAGES = np.array([MESSAGES.get(stage) for stage in range(int(max(MESSAGES)) + 1)], object)


class Minimiser(Descent):
    def adopt(self, other: Self, wanted: Array) -> None:
        """Take the `wanted` problems' stops from another search, as one update."""
        xp, mine, theirs, nit = self.xp, self.problems, other.problems, self.scalars.nit.copy()
        for name in ("x", "gradient", "extent"):
            getattr(mine, name)[...] = xp.where(wanted[..., None], getattr(theirs, name), getattr(mine, name))
        other.scalars.nit[...], other.scalars.halvings[...] = nit + 1, self.scalars.halvings
        mine.table[...] = xp.where(wanted, theirs.table, mine.table)
        self.stiffness = xp.where(wanted[..., None], other.stiffness, self.stiffness)
        self._report(nit)

    def _search_again(self, start: Array, wanted: Array, resolution: Array) -> tuple[Self, Array]:
        """A second search, and the problems for which it ends lower: by `resolution`, unless it has converged."""
        xp, s, other = self.xp, self.scalars, copy.copy(self)
        other.callback = None
        other._begin(xp.where(wanted[..., None], start, self.problems.x), self.problems.history)
        t, size, spent = other.scalars, abs(s.value), s.nit >= self.max_iter
        t.stage[...] = xp.where(wanted, t.stage, rules.BAD_START)
        t.highest[...], t.damping[...] = s.value + size, s.damping
        other._solve(wanted)
        gain, error = s.value - t.value, 1e-9 * xp.minimum(size, s.highest - s.value) + rules.LOSS_ROUNDING * size
        lower = wanted & (gain > error + xp.where((t.stage == rules.CONVERGED) & ~spent, 0, resolution))
        plateau = (t.stage == rules.PLATEAU) & (gain >= -error) & (size > resolution)
        s.stage[...] = xp.where(lower & spent, rules.LIMIT, xp.where(plateau, rules.PLATEAU, s.stage))
        self.adopt(other, lower & ~spent)
        return other, lower

    def _leave_zero(self, wanted: Array) -> Array:
        """Search again, at their present scale, the problems whose loss has vanished. Returns which are lower."""
        xp, s, x, extent = self.xp, self.scalars, self.problems.x, self.problems.extent
        size, fall, vanished = abs(s.value), s.highest - s.value, abs(x) < VANISHED * extent
        due = wanted & (size < VANISHED * fall) & (vanished.any(-1) | (s.noise > 1e-6 * size))
        if not due.any():
            return due
        # Towards a minimum that is exactly at 0, a search would shrink the loss for ever.
        value, slopes = self.derivatives.evaluate(xp.where(abs(x) < 0.1 * extent, 0, x))
        is_zero = due & (value == 0) & (slopes == 0).all(-1) & (s.value >= 0)
        s.stage[...] = xp.where(is_zero, rules.CONVERGED, s.stage)
        self.stiffness = xp.where(is_zero[..., None], 0, self.stiffness)
        if not (due := due & ~is_zero).any():
            return due
        rounding = xp.where(value == 0, rules.LOSS_ROUNDING * fall, 0)  # of terms that cancel, as in exp(x) - 1 - x
        zero = xp.where(vanished, 0, x)
        start = xp.where((self.derivatives.value(zero) <= s.value)[..., None], zero, x)
        return self._search_again(start, due, self._resolution() + rounding)[1]

    def _levels_off(self, way: Array, level: Array, wanted: Array) -> Array:
        """Whether the loss keeps its `level` far along `way`, but not back: redundant parameters are flat both ways."""
        x, loss = self.problems.x, self.derivatives.value
        way = self.xp.where(wanted[..., None], way * (abs(x).max(-1) / abs(way).max(-1))[..., None], 0)
        ahead, back = (loss(x + share * way) - self.scalars.value for share in (0.9, -0.9))
        return wanted & (ahead <= level - self.scalars.value) & (back > self.xp.maximum(1e-6 * abs(level), 1e4 * ahead))

    def _is_symmetry(self, move: Callable[[Array], Array], wanted: Array) -> Array:
        """Whether a small `move` of a point leaves the loss alone outside the valley too, at any size or sign.

        It does for collinear columns, a softmax or a product. It does not for two exponentials that share a rate.
        """
        xp, x, loss = self.xp, self.problems.x, self.derivatives.value
        uneven, askew = xp.asarray(abs(pattern(x.shape[-1])) - 0.1), xp.asarray(1 + pattern(x.shape[-1], 1))
        for scale in (1.0, -1.0, 1e4, 1e8, 1e12, 1e16):
            if wanted.any():
                point, step = scale * uneven * x, xp.where(wanted[..., None], scale * move(uneven * x), 0)
                value = loss(point.copy())
                along, across = (abs(loss(point + share * step) - value) for share in (1, askew))
                unseen = (scale != 1) & ~(across > 1e-10 * abs(value))  # the loss overflows, or is level
                wanted = wanted & (unseen | (along < 1e-3 * across))
        return wanted

    def _is_redundant(self, end: Array, slack: Array, wanted: Array) -> tuple[Array, Array]:
        """Whether the shift or the scaling that takes x to `end` is a symmetry; and whether it only seems to be one.

        ``a t / (k + t)`` with a huge k seems to have one, but changes by more than `slack` far along it.
        """
        xp, x = self.xp, self.problems.x
        growth = xp.where(end == x, 0, xp.log(abs(end / x)))
        growth /= abs(growth).max(-1, keepdims=True)
        shift = (end - x) / xp.where(end == x, 0, abs(end - x) / (abs(end) + abs(x))).max(-1, keepdims=True)
        shifts = self._is_symmetry(lambda point: 1e-3 * shift, wanted)
        lasts = scales = self._is_symmetry(lambda point: point * xp.expm1(1e-3 * growth), wanted & ~shifts)
        for power in (-5, 5, -15, 15, -40, 40):
            if lasts.any():
                value = self.derivatives.value(x * xp.exp(xp.where(lasts[..., None], power * growth, 0)))
                lasts = lasts & (abs(value - self.scalars.value) <= slack)
        return shifts | lasts, scales & ~lasts

    def _leave_valley(self, wanted: Array) -> Array:
        """Search again the problems that have stopped in a flat valley. Returns which are lower.

        A stop stands if a search returns to it, or ends as low at its image under a symmetry of the loss. Failing that,
        every search that finishes must end as low, and at least three must.

        The first start is near x. The second shrinks each parameter until it matters no more than the loss does. The
        third is on the other side of 0, where a valley that runs off to infinity comes back. The others are 0 and far
        out, where a narrow peak meets more of its data.
        """
        xp, s, x, stiffness = self.xp, self.scalars, self.problems.x, self.stiffness
        if not (due := wanted & (stiffness > 0).any(-1)).any():
            return due
        size, stiffest, moved = abs(s.value), stiffness.max(-1), xp.zeros(due.shape, bool)
        jolt = xp.asarray(pattern(x.shape[-1], 1))  # a search would keep any symmetry of its start
        shrunk = x * 1.3**jolt * xp.fmin(xp.sqrt(size[..., None] / stiffness), 0.5)
        signal = xp.fmin(size + abs(self.derivatives.value(shrunk) - s.value), stiffest)
        near = x + x * jolt * xp.fmin(0.1 * xp.sqrt(signal[..., None] / stiffness), 0.3)
        resolution = 1e-12 * signal
        level, slack = s.value + 1e-8 * size + resolution, 1e-3 * size + 1e-5 * signal
        due, cancels = due & (size > resolution), stiffest > CANCELLING * signal
        endless = (abs(x) > RAN_OFF * xp.maximum(abs(self.objective.start()), 1)).any(-1)
        endless |= self._levels_off(self.problems.direction, level, due)
        # The row of a parameter near 0 is mostly its coupling to the others, and overstates its own effect.
        vanished = abs(x) < VANISHED * self.problems.extent
        weights = stiffness * xp.where(vanished, xp.fmin(stiffness / signal[..., None], 1), 1)
        ties, doubted = 0, endless
        for count, start in enumerate((near, shrunk, -1e-3 * shrunk, 1e3 * x, 0 * x, 1e9 * x)):
            if not (needed := due & ~(doubted & (count == 5))).any():
                break
            other, lower = self._search_again(start, needed, resolution)
            end, stage = other.problems.x, other.scalars.stage
            way, same = end - x, needed & ~lower & (other.scalars.value <= level)
            back = weights * way**2 <= 1e-8 * signal[..., None] * x**2
            returned = same & back.all(-1)
            distinct = returned[..., None] & (abs(way) < 0.01 * abs(start - x)).all(-1, keepdims=True)
            self.stiffness, elsewhere = xp.where(distinct, 0, self.stiffness), same & ~returned
            levels_off = self._levels_off(way, level, elsewhere)
            symmetric, ends = self._is_redundant(xp.where(back, x, end), slack, elsewhere & ~levels_off)
            settled = returned | symmetric
            # Parameters that cancel can be a minimum only if a search does as well without.
            plain = (stage == rules.CONVERGED) & (other.stiffness.max(-1) <= 100 * signal)
            cancels &= ~(same & plain)
            # A long level line that is no symmetry is a ridge somewhere, or ends.
            straight = elsewhere & (count > 0) & (self.derivatives.value(x + way / 2) <= level)
            higher = ~same & (plain | (stage == rules.PLATEAU))
            ties, doubted = ties + same, doubted | (needed & (levels_off | ends | straight | higher))
            moved, due = moved | lower, due & ~lower & ~settled
        s.stage[...] = xp.where(due & (cancels | doubted | (ties < 3)), rules.VALLEY, s.stage)
        return moved

    def _contradicts_gradient(self, wanted: Array) -> Array:
        """Whether the loss falls beside x with a slope that the gradient lacks, and that a shorter step confirms."""
        xp, s, x = self.xp, self.scalars, self.problems.x
        way = xp.where(wanted[..., None], (abs(x) + (x == 0)) * xp.asarray(pattern(x.shape[-1], 2)), 0)
        slope, expected = (self.problems.gradient * way).sum(-1), None
        for step in (1e-4, 2.7e-5, 7e-6):
            if wanted.any():
                above, below = (self.derivatives.value(x + side * way) - s.value for side in (step, -step))
                excess = (above - below) / (2 * step) - slope
                expected = excess if expected is None else expected
                falls = xp.minimum(above, below) < -step * abs(slope) - 1e-11 * abs(s.value)
                wanted = wanted & falls & (abs(excess - expected) < 0.05 * abs(expected))
        return wanted

    def run(self) -> OptimizationResult:
        xp, s, objective = self.xp, self.scalars, self.objective
        self._solve(wanted := xp.ones(objective.batch, bool), objective.first_value)
        for searches in range(MOST_RESTARTS + 1):
            wanted = wanted & ((s.stage == rules.CONVERGED) | (s.stage == rules.PLATEAU))
            if searches == MOST_RESTARTS or not wanted.any():
                break
            moved = self._leave_zero(wanted)
            wanted = moved | self._leave_valley(wanted & ~moved)

        if self.derivatives.grad_fn is not None:
            wrong = self._contradicts_gradient(s.stage == rules.CONVERGED)
            s.stage[...], wanted = xp.where(wrong, rules.WRONG_GRADIENT, s.stage), wanted & ~wrong
        success = (s.stage == rules.CONVERGED) & ~wanted
        stage = xp.where(success & (self.stiffness > 0).any(-1), rules.FLAT, xp.where(wanted, rules.VALLEY, s.stage))
        stage = xp.where(success & (s.norm >= self.options.tol), rules.AT_ROUNDING, stage)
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
