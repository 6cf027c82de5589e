"""Derivatives by central differences, for libraries that have no automatic differentiation.

The default steps, eps^(1/3) for the gradient and eps^(1/4) for the Hessian, balance truncation against rounding for
parameters of size 1. A search that stops on them is checked. If the check fails, each parameter's step is calibrated on
the loss itself, and the search resumes. The other thresholds are empirical margins.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._objective import Objective
from gpuaurora.optimization._rules import Problems, SearchOptions

MACHINE_EPS = 2.0**-52
RATIO = 3.7  # of successive steps; with a power of two, their rounding errors would often agree
RESOLVED = 1e-3  # of a step: an error that moves the minimum by less than this is rounding, not noise
COUPLING = 100.0  # how much further an error may move the minimum along a valley than along one parameter
MOST_STEP_CHANGES = 4
MOST_POWER = 31  # the steps tried run from RATIO^-31, which is 2e-18, to RATIO^31, times the size of the parameter


class Measurement(NamedTuple):
    """A gradient, with an estimate of the error of each entry."""

    gradient: Array
    error: Array
    sensitivity: Array  # the change of the gradient, for a change of the parameters by their own size
    is_known: Array  # for each problem, whether the errors are those of rounding, and not of noise or a kink


class _Estimate(NamedTuple):
    gradient: Array
    error: Array
    bend: Array  # the second derivative times the step: what the error must be small against


class _Difference(NamedTuple):
    """The first and second central differences at one step, for each parameter."""

    step: Array
    slope: Array
    bend: Array
    rounding: Array  # of `slope`
    level: Array  # whether the loss is the same at all three points
    falls: Array  # whether it is lower on either side


def _exact(x: Array, step: Array) -> Array:
    """The nearest step by which x can move both ways without rounding."""
    return (abs(x) + step) - abs(x)


def _sides(function: Callable[[Array], Value], x: Array, step: Array, out: Array) -> Array:
    """Fill ``out[side, j]`` with `function` a step above (side 0) and below x in parameter j."""
    for side, moved in enumerate((x + step, x - step)):
        for j in range(x.shape[-1]):
            point = x.copy()
            point[..., j] = moved[..., j]
            out[side, j] = function(point)
    return out


def _extrapolate(near: Array, far: Array) -> Array:
    """Richardson extrapolation from the steps h and RATIO h, which removes the error term in h^2."""
    return near + (near - far) / (RATIO**2 - 1)


def hessian_from_gradients(xp: Any, function: Callable[[Array], Array], x: Array, gradient: Array) -> Array:
    """The Hessian by central differences of `function`, whose value at x is `gradient`.

    A step is shortened if the gradient is far from linear over it, and lengthened if its effect is lost in rounding.
    """
    step = xp.maximum(MACHINE_EPS ** (1 / 3) * abs(x), MACHINE_EPS**0.5)
    for cuts in range(MOST_STEP_CHANGES + 1):
        exact = _exact(x, step)
        sides = xp.moveaxis(_sides(function, x, exact, xp.empty((2, x.shape[-1], *x.shape))), 1, -2)
        above, below = xp.diagonal(sides, axis1=-2, axis2=-1) - gradient
        is_linear = abs(above + below) <= 1e-3 * abs(above - below) + 1e-6 * abs(gradient)
        is_long = ~(is_linear & xp.isfinite(above - below)) & xp.isfinite(gradient) & (step > 1e-9 * abs(x))
        is_short = abs(above - below) < 1e-11 * abs(gradient)
        if cuts == MOST_STEP_CHANGES or not (is_long | is_short).any():
            break
        step = xp.where(is_long, 1e-3 * step, xp.where(is_short, 1e4 * step, step))
    return (sides[0] - sides[1]) / (2 * exact[..., None])


class _StepChooser:
    """Chooses each parameter's steps for the gradient and the Hessian, from differences at increasing steps.

    As the step grows, rounding error falls and truncation error rises. An estimate's error is taken to be its distance
    from those at the neighbouring steps.
    """

    def __init__(self, xp: Any, size: Array, wanted: Array) -> None:
        self.xp, self.size = xp, size
        self.recent = [_Difference._make([xp.full(size.shape, np.nan)] * len(_Difference._fields))] * 3
        self.searching, self.level = xp.broadcast_to(wanted[..., None], size.shape), xp.ones(size.shape, bool)
        self.flat, self.falls = xp.zeros(size.shape, bool), xp.zeros(size.shape, bool)
        self.best = _Estimate(xp.full(size.shape, np.nan), xp.full(size.shape, np.inf), xp.zeros(size.shape))
        self.steps, self.least = MACHINE_EPS ** (1 / 3) * size, self.best.error
        self.bend_steps, self.bend_error = size, xp.full(size.shape, np.inf)

    def add(self, difference: _Difference, usable: Array) -> None:
        self.level &= difference.level | ~usable
        self.flat |= self.level & (difference.step > MACHINE_EPS**0.5 * self.size)
        self.falls |= difference.falls & usable
        slope, bend = (
            self.xp.where(usable & ~self.level, part, np.nan) for part in (difference.slope, difference.bend)
        )
        self.recent = [*self.recent[-3:], difference._replace(slope=slope, bend=bend)]
        self._update_hessian_step()
        self._update_gradient_step()

    def _error(self, shorter: Array, middle: Array, longer: Array) -> Array:
        # Most of the distance to the longer estimate is that one's own truncation.
        return self.xp.maximum(abs(middle - shorter), abs(middle - longer) / RATIO**2)

    def _update_gradient_step(self) -> None:
        xp, recent, best = self.xp, self.recent, self.best
        slopes = [_extrapolate(recent[k].slope, recent[k + 1].slope) for k in range(3)]
        found = _Estimate(slopes[1], self._error(*slopes) + recent[1].rounding, abs(recent[1].bend))
        # Far steps can agree with one another, on a plateau say, and yet not with the near ones.
        consistent = ~(abs(found.gradient - best.gradient) > 30 * (best.error + found.error))
        # Steps that reach over a narrow dip, such as a peak's at a timestamp, would agree on a slope of 0.
        over = (best.error <= RESOLVED * best.bend) & (found.bend / recent[1].step < 0.5 * best.bend / self.steps)
        self.searching = self.searching & ~over
        better = self.searching & consistent & (found.error <= 3 * self.least) & xp.isfinite(found.error)
        self.best = _Estimate._make(xp.where(better, *both) for both in zip(found, best, strict=True))
        self.steps = xp.where(better, recent[1].step, self.steps)
        self.least = xp.where(better, xp.minimum(found.error, self.least), self.least)
        # The Hessian's best step is the longer one, so go on until both errors are past their minima.
        passed = ~(found.error <= 1e4 * self.least) & ~self.bend_improved
        # Only a parameter whose curvature has not shown yet can have a scale far above its size.
        topped = (
            (recent[3].step > RATIO**1.5 * self.size) & ~(abs(recent[3].bend) <= 1e6 * recent[3].rounding) & ~self.level
        )
        self.searching = self.searching & ~(xp.isfinite(self.least) & passed) & ~topped

    def _update_hessian_step(self) -> None:
        xp, middle = self.xp, self.recent[2]
        curvatures = [difference.bend / difference.step for difference in self.recent[1:]]
        error = xp.maximum((self._error(*curvatures) + middle.rounding / middle.step) / abs(curvatures[1]), 1e-9)
        # Of equally good steps, a longer one also serves where the loss is larger, and so is rounded more coarsely.
        as_good = (error == 1e-9) & (middle.step < MACHINE_EPS**0.25 * self.size)
        self.bend_improved = self.searching & ((error < self.bend_error) | as_good)
        self.bend_steps = xp.where(self.bend_improved, middle.step, self.bend_steps)
        self.bend_error = xp.where(self.bend_improved, error, self.bend_error)

    def hessian_steps(self) -> Array:
        otherwise = self.xp.minimum(self.steps, MACHINE_EPS**0.25 * self.size)
        return self.xp.where(self.bend_error < 0.01, self.bend_steps, otherwise)

    def measurement(self, sizes: Array, value: Array, harmless: Array) -> Measurement:
        """The best gradient and its error. An error under `harmless` counts as rounding, whatever its cause."""
        xp, (gradient, error, bend) = self.xp, self.best
        resolved = error <= RESOLVED * bend
        # The search cannot place one parameter better than the errors in the others allow. That excuses a slope only
        # while the loss could not show the gain from following it.
        stiffness = xp.where(resolved, xp.sqrt(bend / self.steps), 0)
        worst = xp.where(stiffness > 0, error / stiffness, 0).max(-1)
        shared = stiffness * xp.minimum(worst, xp.sqrt(MACHINE_EPS * abs(value)) / 4)[..., None]
        # A loss that is flat near x and nowhere lower, as a hinge is, has no slope, whatever far steps make of it.
        is_flat = self.flat & ~self.falls & ~resolved
        is_known = (resolved | is_flat | (error < harmless[..., None] / 4)).all(-1)
        gradient, error = xp.where(is_flat, 0, gradient), xp.where(is_flat, 0, xp.maximum(error, shared))
        return Measurement(gradient, error, stiffness**2 * sizes, is_known)


class Differences:
    """The gradient and Hessian of an objective, from its values."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.xp = objective, objective.xp
        # A problem keeps the usual steps until it is calibrated itself, so that it goes the same way in any batch.
        self.calibrated = self.xp.zeros(objective.batch, bool)
        self.steps: Array | None = None  # once any is calibrated
        self.hessian_steps: Array | None = None

    def _size(self, x: Array) -> Array:
        return self.xp.maximum(abs(x), 1)

    def _values(self, x: Array, step: Array) -> tuple[Array, Array]:
        above, below = _sides(self.objective.value, x, step, self.xp.empty((2, *x.shape[::-1])))
        return above.T, below.T

    def _slope(self, x: Array, step: Array) -> Array:
        step = _exact(x, step)
        above, below = self._values(x, step)
        return (above - below) / (2 * step)

    def _difference(self, x: Array, value: Array, step: Array) -> _Difference:
        step, centre = _exact(x, step), value[..., None]
        above, below = self._values(x, step)
        bend = ((above - centre) + (below - centre)) / step
        # The loss is rounded, and so is x: the gradient can come no nearer 0 than one ulp of x takes it.
        rounding = MACHINE_EPS * (self.xp.maximum(abs(above), abs(below)) + abs(bend * x)) / step
        level, falls = (above == centre) & (below == centre), (above < centre) | (below < centre)
        return _Difference(step, (above - below) / (2 * step), bend, rounding, level, falls)

    def gradient(self, x: Array) -> Array:
        xp, step = self.xp, MACHINE_EPS ** (1 / 3) * self._size(x)
        if self.steps is None:
            return xp.ascontiguousarray(self._slope(x, step))
        calibrated = self.calibrated[..., None]
        step = xp.where(calibrated, xp.maximum(self.steps, 64 * MACHINE_EPS * abs(x)), step)
        near = self._slope(x, step)
        return xp.ascontiguousarray(xp.where(calibrated, _extrapolate(near, self._slope(x, RATIO * step)), near))

    def hessian(self, x: Array, value: Array) -> Array:
        if self.hessian_steps is None:
            return self._second_differences(x, value, MACHINE_EPS**0.25 * self._size(x))
        step = self.xp.maximum(self.hessian_steps, 64 * MACHINE_EPS * abs(x))
        return _extrapolate(*(self._second_differences(x, value, length) for length in (step, RATIO * step)))

    def _second_differences(self, x: Array, value: Array, step: Array) -> Array:
        xp, p, step = self.xp, x.shape[-1], _exact(x, step)
        sides = x + step, x - step
        bends = xp.zeros((*x.shape, p))
        for i in range(p):
            for j in range(i + 1):
                for moved in sides:
                    point = x.copy()
                    point[..., i], point[..., j] = moved[..., i], moved[..., j]
                    bends[..., i, j] += self.objective.value(point) - value
        alone = xp.diagonal(bends, axis1=-2, axis2=-1)
        mixed = xp.tril(bends - alone[..., :, None] - alone[..., None, :], -1) / 2
        bends = mixed + xp.swapaxes(mixed, -1, -2) + xp.where(xp.eye(p, dtype=bool), bends, 0)
        return bends / (step[..., :, None] * step[..., None, :])

    def confirms(self, problems: Problems, options: SearchOptions) -> Array:
        """Whether longer steps agree that the gradient is under `tol`, with too small an error to move the minimum."""
        s, x, gradient, tol = problems.scalars, problems.x, problems.gradient, options.tol
        far = self._difference(x, s.value, RATIO * MACHINE_EPS ** (1 / 3) * self._size(x))
        better, norm = _extrapolate(gradient, far.slope), self.xp.linalg.norm
        is_small = norm(abs(better) + RATIO * far.rounding, axis=-1) < tol
        error = COUPLING * abs(better - gradient) + RATIO * far.rounding
        shift = error * far.step / far.bend
        is_far = rules.is_far(s, options, (error * shift).sum(-1), x.T, shift.T, problems.extent.T).any(0)
        # A step suits a parameter if it shows the curvature, and yet changes the loss little.
        is_gentle = far.bend * far.step < 1e-3 * (abs(s.value) + s.highest - s.value)[..., None]
        suits = (far.bend > 10 * far.rounding) & is_gentle
        return is_small & (norm(better - gradient, axis=-1) < tol) & suits.all(-1) & ~is_far

    def calibrate(self, x: Array, sizes: Array, value: Array, wanted: Array, harmless: Array) -> Measurement:
        """Choose the `wanted` problems' steps, by trying ever longer ones from far too short a step."""
        xp, size = self.xp, self._size(x)
        chooser = _StepChooser(xp, size, wanted)
        for power in range(-MOST_POWER, MOST_POWER + 1):
            step = xp.where(chooser.searching, size * RATIO**power, 0)
            usable = step > 8 * MACHINE_EPS * abs(x)
            if usable.any():
                chooser.add(self._difference(x, value, step), usable)
            if not chooser.searching.any():
                break
        steps, hessian_steps = chooser.steps, chooser.hessian_steps()
        if self.steps is not None:
            steps = xp.where(wanted[..., None], steps, self.steps)
            hessian_steps = xp.where(wanted[..., None], hessian_steps, self.hessian_steps)
        self.steps, self.hessian_steps, self.calibrated = steps, hessian_steps, self.calibrated | wanted
        return chooser.measurement(sizes, value, harmless)
