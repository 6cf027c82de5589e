"""Derivatives by central differences, for libraries that have none of their own.

The usual steps suit parameters of size 1. A search that has stopped on them is checked, and where that fails the
steps are chosen anew for each parameter from how the loss behaves, and the search goes on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuaurora._trace import Value
from gpuaurora._types import Array
from gpuaurora.optimization._objective import Objective

EPS = 2.0**-52
RATIO = 3.7  # between steps; with a power of two, their rounding errors would often agree
RUNGS = 31  # steps from RATIO^-RUNGS, which is 2e-18, to 1, times the size of the parameter


class Estimate(NamedTuple):
    gradient: Array
    error: Array
    bend: Array  # the second derivative times the step: what the error must be small against


class _Rung(NamedTuple):
    step: Array
    slope: Array
    bend: Array
    rounding: Array  # of `slope`
    level: Array  # whether the loss is the same at all three points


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
    """Richardson's rule, which removes the error in the square of the step."""
    return near + (near - far) / (RATIO**2 - 1)


def hessian_from_gradients(objective: Objective, gradient: Callable[[Array], Array], x: Array) -> Array:
    xp = objective.xp
    step = _exact(x, xp.maximum(EPS ** (1 / 3) * abs(x), EPS**0.5))
    above, below = _sides(gradient, x, step, xp.empty((2, x.shape[-1], *x.shape)))
    return xp.moveaxis(above - below, 0, -2) / (2 * step[..., None])


class Differences:
    """The gradient and Hessian of an objective, from its values."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.xp = objective, objective.xp
        self.steps: Array | None = None  # once calibrated

    def _size(self, x: Array) -> Array:
        return self.xp.maximum(abs(x), 1)

    def _values(self, x: Array, step: Array) -> tuple[Array, Array]:
        above, below = _sides(self.objective.value, x, step, self.xp.empty((2, *x.shape[::-1])))
        return above.T, below.T

    def _slope(self, x: Array, step: Array) -> Array:
        step = _exact(x, step)
        above, below = self._values(x, step)
        return (above - below) / (2 * step)

    def _rung(self, x: Array, value: Array, step: Array) -> _Rung:
        step, centre = _exact(x, step), value[..., None]
        above, below = self._values(x, step)
        bend = abs((above - centre) + (below - centre)) / step
        # The loss is rounded, and so is x: the gradient can come no nearer 0 than one ulp of x takes it.
        rounding = EPS * (self.xp.maximum(abs(above), abs(below)) + bend * abs(x)) / step
        return _Rung(step, (above - below) / (2 * step), bend, rounding, (above == centre) & (below == centre))

    def gradient(self, x: Array) -> Array:
        if self.steps is None:
            slope = self._slope(x, EPS ** (1 / 3) * self._size(x))
        else:
            step = self.xp.maximum(self.steps, 64 * EPS * abs(x))
            slope = _extrapolate(self._slope(x, step), self._slope(x, RATIO * step))
        return self.xp.ascontiguousarray(slope)

    def hessian(self, x: Array, value: Array) -> Array:
        xp, step = self.xp, EPS**0.25 * self._size(x)
        if self.steps is None:
            return self._second_differences(x, value, step)
        # A large loss hides small differences; but a step calibrated where the loss is symmetric can be any length.
        step = xp.minimum(self.steps, 4 * step * xp.maximum(abs(value), 1)[..., None] ** (1 / 6))
        step = xp.maximum(step, 64 * EPS * abs(x))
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

    def confirms(self, x: Array, value: Array, gradient: Array, tol: float) -> Array:
        """Whether longer steps agree that a gradient from the usual ones is under `tol`."""
        far = self._rung(x, value, RATIO * EPS ** (1 / 3) * self._size(x))
        better, norm = _extrapolate(gradient, far.slope), self.xp.linalg.norm
        is_small = norm(abs(better) + RATIO * far.rounding, axis=-1) < tol
        return is_small & (norm(better - gradient, axis=-1) < tol) & ~far.level.any(-1)

    def calibrate(self, x: Array, value: Array, wanted: Array) -> Estimate:
        """Give the `wanted` problems the longest steps that lose nothing, by climbing from far too short a step.

        Going up, rounding shrinks and truncation grows. Each estimate's error is its distance from its neighbours.
        """
        xp, size = self.xp, self._size(x)
        best = Estimate(xp.full(x.shape, np.nan), xp.full(x.shape, np.inf), xp.zeros(x.shape))
        steps, least = EPS ** (1 / 3) * size, best.error
        climbing = xp.broadcast_to(wanted[..., None], x.shape)
        level = xp.ones(x.shape, bool)
        rungs: list[_Rung] = []
        for power in range(-RUNGS, 3):
            step = xp.where(climbing, size * RATIO**power, 0)
            if not rungs and not (step > 8 * EPS * abs(x)).any():
                continue
            rung = self._rung(x, value, step)
            level &= rung.level
            usable = (step > 8 * EPS * abs(x)) & ~level
            rungs = [*rungs[-3:], rung._replace(slope=xp.where(usable, rung.slope, np.nan))]
            if len(rungs) < 4:
                continue
            shorter, slope, longer = (_extrapolate(rungs[k].slope, rungs[k + 1].slope) for k in range(3))
            # Truncation grows RATIO^4-fold a rung, so most of the distance to the longer estimate is that one's error.
            error = xp.maximum(abs(slope - shorter), abs(slope - longer) / RATIO**2) + rungs[1].rounding
            # Far steps can agree with one another, on a plateau say, and yet not with the near ones.
            consistent = ~(abs(slope - best.gradient) > 30 * (best.error + error))
            better = climbing & consistent & (error <= 3 * least)
            best = Estimate._make(
                xp.where(better, new, old) for new, old in zip((slope, error, rungs[1].bend), best, strict=True)
            )
            steps, least = xp.where(better, rungs[1].step, steps), xp.where(better, xp.minimum(error, least), least)
            climbing = climbing & ~(xp.isfinite(least) & ~(error <= 1e4 * least))
            if not climbing.any():
                break
        self.steps = steps if self.steps is None else xp.where(wanted[..., None], steps, self.steps)
        # The loss does not depend on a parameter that no step made any difference to.
        return Estimate(xp.where(level, 0, best.gradient), xp.where(level, 0, best.error), best.bend)
