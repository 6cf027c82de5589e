"""Looks for a lower point near one where a search has stopped, in case that is a saddle point or a plateau.

A start that is symmetric in two parameters, as zeros are, leads exactly to a saddle point, and a parameter of far
larger scale than the others hardly moves. The search's own steps reveal neither. So the curvature is sampled by
conjugate gradients from a fixed pseudo-random vector, and if need be again after equilibration. Only a lower loss is
taken as proof. The thresholds are empirical margins.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuaurora._linalg.stacks import inner
from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._rules import Problems, SearchOptions
from gpuaurora.optimization._units import balanced_units, hessian_times, hessian_times_checked, is_unbalanced, pattern

FEW_DIRECTIONS, MOST_DIRECTIONS, MOST_SHORTENINGS, MOST_PROBES = 8, 200, 12, 16
SOLVED = 1e-6  # the fall in the squared residual at which CG stops; it cannot reduce a component of negative curvature
LEVEL = 1e-10  # of the first curvature: less is that of a plateau
INSENSITIVE = 1e-5  # of the Hessian's largest row: a parameter with a smaller row may have run off along a plateau
PLATEAU_PROBES, MOST_ALONE = 21, 8  # factors of 4, which make 1e12, and a change of sign; parameters probed one by one
ABRUPT = 1e4  # growth of the loss's rise between two such probes: more than a sixth power gives
FLAT = 1e-4  # of the first curvature: less may be that of a valley with no minimum
NEAR = 0.01  # the distance of the single probe where the curvature is positive, relative to the size of x
LEEWAY = 10.0  # times the search's own tolerance, so that a point that it accepts is not rejected here by a hair


class LowerPoint(NamedTuple):
    found: Array  # for each problem
    x: Array
    value: Array
    metric: Array  # for the search that starts from x
    plateau: Array  # whether the loss levels off in a parameter that it depends on elsewhere
    stiffness: Array  # in a flat valley, the Hessian's row sizes for relative changes of x; elsewhere 0


class _Sample(NamedTuple):
    """What conjugate gradients show of the Hessian, in scaled parameters."""

    flattest: Array  # the unit direction of least curvature among those tried
    curvature: Array  # along it, relative to the magnitude of that along the first direction
    step: Array  # an estimate of Newton's step
    row_sizes: Array  # an estimate of the size of each row of the Hessian


def _dot(a: Array, b: Array) -> Array:
    return inner(a, b)[..., None]


class _Escape:
    def __init__(self, derivatives: Derivatives, problems: Problems, options: SearchOptions) -> None:
        self.derivatives, self.problems, self.options = derivatives, problems, options
        self.xp, self.s = derivatives.objective.xp, problems.scalars
        self.x, self.lowest = problems.x, self.s.value
        s, size = self.s, abs(self.s.value)
        self.plateau, self.flat = self.xp.zeros(size.shape, bool), self.xp.zeros(size.shape, bool)
        # A sum of small residuals is rounded by far more than its own last digits.
        self.loss_error = s.noise + rules.LOSS_ROUNDING * size + 1e-11 * self.xp.minimum(size, s.highest - s.value)

    def sample(self, units: Array, wanted: Array, times: Callable[..., Array] = hessian_times) -> _Sample:
        """Run conjugate gradients, which on an indefinite Hessian meet negative curvature before they converge."""
        xp, problems, p = self.xp, self.problems, units.shape[-1]
        going, on_host = wanted[..., None], self.derivatives.objective.backend.on_host
        direction = residual = going * xp.asarray(pattern(p))
        square = first_square = _dot(residual, residual)
        flattest, least = xp.zeros(units.shape), xp.full(going.shape, np.inf)
        step, left, row_sizes = xp.zeros(units.shape), problems.gradient * units, xp.zeros(units.shape)
        # If the search has moved every parameter, its number of steps indicates how many directions are needed.
        is_explored = (self.s.nit > 0) & (problems.extent > 0).all(-1)
        allowed = xp.where(is_explored, FEW_DIRECTIONS + self.s.nit / 2, MOST_DIRECTIONS)[..., None]
        for count in range(min(2 * p, MOST_DIRECTIONS)):
            # Reading `going` from another device's memory waits for that device, so the first rounds skip it.
            if (on_host or count >= min(p, FEW_DIRECTIONS)) and not going.any():
                break
            direction = xp.where(going, direction, 0)
            norm = xp.sqrt(_dot(direction, direction))
            direction /= xp.where(going, norm, 1)
            change = xp.where(going, times(self.derivatives, problems, units, direction), 0)
            row_sizes = xp.maximum(row_sizes, abs(change) / xp.where(going, abs(direction).max(-1, keepdims=True), 1))
            curvature = _dot(direction, change)
            if not count:
                first = abs(curvature)
            flatter = going & (curvature < least)
            flattest, least = xp.where(flatter, direction, flattest), xp.where(flatter, curvature, least)
            going = going & (curvature > LEVEL * first) & (curvature < np.inf)
            change = xp.where(going, change / curvature, 0)
            slope = _dot(left, direction)
            step -= xp.where(going, slope / curvature, 0) * direction
            left -= slope * change
            residual = residual - _dot(residual, direction) * change
            before, square = square, _dot(residual, residual)
            going = going & (square > min(SOLVED, 0.01 / p) * first_square) & (count + 1 < allowed)
            direction = residual + square / before * norm * direction
        # The rest of the gradient gets a diagonal Newton step.
        step -= xp.where(left == 0, 0, left / xp.maximum(row_sizes, abs(left)))
        return _Sample(flattest, (least / first)[..., 0], step, row_sizes)

    def _fall(self, move: Array, probing: Array) -> tuple[Array, Array]:
        """The loss after a `move`, and its decrease beyond rounding error."""
        xp, x = self.xp, self.problems.x
        value = self.derivatives.value(xp.where(probing[..., None], x + move, x))
        return value, xp.where(probing & (value > -np.inf), self.s.value - self.loss_error - value, -np.inf)

    def _keep(self, move: Array, value: Array, lower: Array) -> None:
        if (best := lower & (value < self.lowest)).any():
            self.x = self.xp.where(best[..., None], self.problems.x + move, self.x)
            self.lowest = self.xp.where(best, value, self.lowest)

    def leave_saddle(self, move: Array, upwards: Array, probing: Array) -> Array:
        """Probe on both sides along `move`, at decreasing distances. Returns which problems are lower there."""
        move = move * self.xp.where(upwards, NEAR, 1)[..., None]
        found = self.xp.zeros(probing.shape, bool)
        for count in range(MOST_PROBES):
            value, fall = self._fall(move, probing)
            lower = fall > abs(self._gain(move))  # no convex loss falls faster than its gradient says
            self._keep(move, value, lower)
            found, probing = found | lower, probing & ~(lower | upwards)
            if not probing.any():
                break
            move *= -0.4 if count else -1
        return found

    def leave_plateau(self, insensitive: Array, probing: Array) -> Array:
        """Scale the `insensitive` parameters down and up: each alone, and then together. Returns which are lower.

        A problem is on a plateau if the loss stays level as a parameter grows, and yet depends on it further away. So
        it is if the loss stays level as one shrinks, and rises abruptly as it grows, as with the width of a peak that
        meets one point. From a minimum at 0 it would rise as a low power.
        """
        xp, x, error = self.xp, self.problems.x, self.loss_error
        found, number = xp.zeros(probing.shape, bool), xp.cumsum(insensitive, -1) - 1
        count = int(xp.where(probing, number[..., -1] + 1, 0).max())
        lifted = xp.sign(x) * xp.maximum(abs(x), 1e-12 * self.problems.extent)  # so that growth reaches past the start
        ways = [number % MOST_ALONE == each for each in range(min(count, MOST_ALONE))]
        ways += [1, 1 - 2 * (number % 2), 1 - 2 * (number // 2 % 2)][: count * (count > 1)]
        for index, way in enumerate(ways):
            powers = way * insensitive
            wanted = probing & ~found & ((powers != 0).sum(-1) > (index >= min(count, MOST_ALONE)))
            rise = -self._fall(abs(powers) * (x + xp.copysign(1.0, x)), wanted)[1] - error
            level, changes = wanted & (rise <= error), xp.zeros(probing.shape, bool)
            shrinks = changes.copy()  # whether the loss rises as the parameters shrink
            for ratio, base in ((0.25, x), (4.0, lifted)):
                going, from_level = wanted & ~found, wanted & ~shrinks & (ratio > 1)
                before = xp.where(((base != x) & (powers != 0)).any(-1), np.inf, 0)
                for step in range(1, PLATEAU_PROBES + 1):
                    if not going.any():
                        break
                    scaled = step < PLATEAU_PROBES
                    move = abs(powers) * (base * ratio ** (step * powers) - x if scaled else -2 * x)
                    value, fall = self._fall(move, going)
                    self._keep(move, value, fall > 0)
                    rises = going & (fall < -10 * error) & (value < np.inf)
                    if scaled and index < min(count, MOST_ALONE):
                        level |= from_level & rises & (-fall > ABRUPT * xp.maximum(before, error))
                        shrinks, before = shrinks | (rises & (ratio < 1)), abs(fall)
                    changes |= rises
                    found, going = found | (fall > 0), going & ~(fall < -0.1 * abs(self.s.value))
            self.plateau |= level & changes
        return found

    def _gain(self, move: Array) -> Array:
        return -_dot(self.problems.gradient, move)[..., 0]

    def _is_far(self, move: Array, gain: Array) -> Array:
        problems = self.problems
        entries = problems.x.T, move.T / LEEWAY, problems.extent.T
        return (gain > 0) & rules.is_far(self.s, self.options, gain / LEEWAY**2, *entries).any(0)

    def follow(self, move: Array, probing: Array) -> Array:
        """Try a downhill `move` and shorter ones, as long as they exceed the tolerance of convergence.

        Returns which problems are lower.
        """
        found = self.xp.zeros(probing.shape, bool)
        for _ in range(MOST_SHORTENINGS):
            probing = probing & self._is_far(move, self._gain(move) - self.loss_error)
            if not probing.any():
                break
            value, fall = self._fall(move, probing)
            lower = self._is_far(move, fall)
            self._keep(move, value, lower)
            found, probing, move = found | lower, probing & ~lower, move / 4
        return found

    def look(self, units: Array, wanted: Array) -> tuple[Array, Array, Array]:
        """Masks of the `wanted` problems: at a saddle point or on a plateau; short of a minimum; badly scaled."""
        if not wanted.any():
            return wanted, wanted, wanted
        flattest, curvature, step, row_sizes = self.sample(units, wanted)
        # Downhill first. Where it is level, the side whose curvature was not sampled, which differs at an inflection.
        along = self.xp.where(_dot(self.problems.gradient, units * flattest) < 0, units, -units) * flattest
        at_saddle = self.leave_saddle(along, curvature > LEVEL, wanted)
        size = abs(self.s.value)[..., None]
        insensitive = row_sizes <= INSENSITIVE * self.xp.maximum(row_sizes.max(-1, keepdims=True), size)
        at_saddle |= self.leave_plateau(insensitive, wanted & ~at_saddle)
        self.flat |= wanted & ~(curvature > 100 * FLAT)
        step *= units
        short = self.follow(step, wanted & ~at_saddle)
        span = abs(self.s.value) + self.s.highest - self.s.value
        too_large = ((row_sizes > 1e6 * span[..., None]) & (units > 1e3 * self.problems.extent)).any(-1)
        return at_saddle, short, wanted & (too_large | is_unbalanced(self.problems, row_sizes))


def find_lower_point(derivatives: Derivatives, problems: Problems, options: SearchOptions, wanted: Array) -> LowerPoint:
    """Which of the `wanted` problems have a lower point nearby, and the point from which each problem should go on."""
    escape, xp = _Escape(derivatives, problems, options), derivatives.objective.xp
    at_saddle, short, unbalanced = escape.look(xp.maximum(abs(problems.x), 1), wanted)
    metric = problems.metric
    if (rescaled := ~at_saddle & (short | unbalanced)).any():
        units = balanced_units(derivatives, problems, rescaled)
        short = short | escape.look(units, rescaled & unbalanced)[1]
        metric = xp.where((rescaled & short)[..., None], units * units, metric)
    found, stiffness = escape.lowest < escape.s.value, xp.zeros(metric.shape)
    if (flat := escape.flat & ~found).any():  # which may be only the fault of the units, or of forward differences
        sample = escape.sample(abs(problems.x) + (problems.x == 0), flat, hessian_times_checked)
        s, stiffest = escape.s, sample.row_sizes.max(-1)
        # A stop that is accurate beside the loss leaves a false curvature where every parameter matters far less.
        flat &= ~(
            sample.curvature * stiffest > FLAT * xp.maximum(stiffest, xp.minimum(abs(s.value), s.highest - s.value))
        )
        sizes = xp.where(stiffest[..., None] > 0, sample.row_sizes, abs(s.value)[..., None])
        stiffness = xp.where(flat[..., None], sizes, 0)
    return LowerPoint(found, escape.x, escape.lowest, metric, escape.plateau, stiffness)
