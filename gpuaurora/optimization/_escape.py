"""Looks for a lower point near one where a search has stopped, in case that is a saddle point or a plateau.

A start that is symmetric in two parameters, as zeros are, leads exactly to a saddle point, and a parameter of far
larger scale than the others hardly moves. The search's own steps reveal neither. So the curvature is sampled by
conjugate gradients from a fixed pseudo-random vector, and if need be again after equilibration. Only a lower loss is
taken as proof. The thresholds are empirical margins.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._rules import Problems, SearchOptions
from gpuaurora.optimization._units import balanced_units, hessian_times, is_unbalanced, pattern

FEW_DIRECTIONS, MOST_DIRECTIONS, MOST_SHORTENINGS = 8, 200, 12
SOLVED = 1e-6  # the fall in the squared residual at which CG stops; it cannot reduce a component of negative curvature
LEVEL = 1e-10  # of the first curvature: less is that of a plateau
VALLEY = 1e-5  # of the first curvature: less is too near the error in the products for Newton's step to be trusted
INSENSITIVE = 1e-5  # of the Hessian's largest row: a parameter with a smaller row may have run off along a plateau
PLATEAU_PROBES = 20  # factors of 4, which make 1e12
NEAR = 0.01  # the distance of the single probe where the curvature is positive, relative to the size of x
LEEWAY = 10.0  # times the search's own tolerance, so that a point that it accepts is not rejected here by a hair


class LowerPoint(NamedTuple):
    found: Array  # for each problem
    x: Array
    value: Array
    metric: Array  # for the search that starts from x


class _Sample(NamedTuple):
    """What conjugate gradients show of the Hessian, in scaled parameters."""

    flattest: Array  # the unit direction of least curvature among those tried
    curvature: Array  # along it, relative to the magnitude of that along the first direction
    step: Array  # an estimate of Newton's step
    row_sizes: Array  # an estimate of the size of each row of the Hessian


def _dot(a: Array, b: Array) -> Array:
    return (np.vecdot(a, b) if type(a) is np.ndarray else (a * b).sum(-1))[..., None]


class _Escape:
    def __init__(self, derivatives: Derivatives, problems: Problems, options: SearchOptions) -> None:
        self.derivatives, self.problems, self.options = derivatives, problems, options
        self.xp, self.s = derivatives.objective.xp, problems.scalars
        self.x, self.lowest = problems.x, self.s.value
        s, size = self.s, abs(self.s.value)
        # A sum of small residuals is rounded by far more than its own last digits.
        self.loss_error = s.noise + rules.LOSS_ROUNDING * size + 1e-11 * self.xp.minimum(size, s.highest - s.value)

    def sample(self, units: Array, wanted: Array) -> _Sample:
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
            change = xp.where(going, hessian_times(self.derivatives, problems, units, direction), 0)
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
        xp, derivatives, x = self.xp, self.derivatives, self.problems.x
        points = xp.where(probing[..., None], x + move, x)
        # JAX has compiled the loss with its gradient, and would have to compile it again without.
        value = derivatives.evaluate(points)[0] if derivatives.automatic else derivatives.objective.value(points)
        return value, xp.where(probing & (value > -np.inf), self.s.value - self.loss_error - value, -np.inf)

    def _keep(self, move: Array, value: Array, lower: Array) -> None:
        if (best := lower & (value < self.lowest)).any():
            self.x = self.xp.where(best[..., None], self.problems.x + move, self.x)
            self.lowest = self.xp.where(best, value, self.lowest)

    def leave_saddle(self, move: Array, upwards: Array, probing: Array) -> Array:
        """Probe on both sides along `move`, at decreasing distances. Returns which problems are lower there."""
        move = move * self.xp.where(upwards, NEAR, 1)[..., None]
        found = self.xp.zeros(probing.shape, bool)
        for count in range(int(rules.MOST_PROBES)):
            value, fall = self._fall(move, probing)
            lower = fall > abs(self._gain(move))  # no convex loss falls faster than its gradient says
            self._keep(move, value, lower)
            found, probing = found | lower, probing & ~(lower | upwards)
            if not probing.any():
                break
            move *= -0.4 if count else -1
        return found

    def _walk(self, way: Array, shares: Iterable[float], probing: Array) -> Array:
        """Probe at these `shares` of `way`, until the loss has clearly risen. Returns which problems were lower."""
        found, probing = self.xp.zeros(probing.shape, bool), probing & (way != 0).any(-1)
        for share in shares:
            if not probing.any():
                break
            value, fall = self._fall(share * way, probing)
            self._keep(share * way, value, fall > 0)
            found, probing = found | (fall > 0), probing & ~(fall < -0.1 * abs(self.s.value))
        return found

    def leave_plateau(self, insensitive: Array, probing: Array) -> Array:
        """Probe the `insensitive` parameters, which the loss hardly depends on. Returns which problems are lower.

        A parameter that has grown far beyond its start is moved back towards it. Another may have started on the
        plateau, and is scaled down, and then up, by powers of 4.
        """
        xp, x = self.xp, self.problems.x
        if not (probing & insensitive.any(-1)).any():
            return xp.zeros(probing.shape, bool)
        start = self.derivatives.objective.start()
        ran_off = abs(x) > 2 * abs(start)
        back = (1 - 0.3**count for count in range(1, MOST_SHORTENINGS + 1))
        found = self._walk(xp.where(insensitive & ran_off, start - x, 0), back, probing)
        for ratio in (0.25, 4.0):
            shares = (ratio**count - 1 for count in range(1, PLATEAU_PROBES + 1))
            found |= self._walk(xp.where(insensitive & ~ran_off, x, 0), shares, probing & ~found)
        return found

    def _gain(self, move: Array) -> Array:
        return -_dot(self.problems.gradient, move)[..., 0]

    def _is_far(self, move: Array, gain: Array) -> Array:
        problems = self.problems
        entries = problems.x.T, move.T / LEEWAY, problems.extent.T
        return (gain > 0) & rules.is_far(self.s, self.options, gain / LEEWAY**2, *entries).any(0)

    def follow(self, move: Array, probing: Array, excused: Value = 0.0) -> Array:
        """Try a downhill `move` and shorter ones, as long as they exceed the tolerance of convergence.

        Returns which problems are lower by more than `excused`.
        """
        found = self.xp.zeros(probing.shape, bool)
        for _ in range(MOST_SHORTENINGS):
            probing = probing & self._is_far(move, self._gain(move) - self.loss_error - excused)
            if not probing.any():
                break
            value, fall = self._fall(move, probing)
            lower = self._is_far(move, fall - excused)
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
        at_saddle |= self.leave_plateau(
            row_sizes <= INSENSITIVE * row_sizes.max(-1, keepdims=True), wanted & ~at_saddle
        )
        step *= units
        short = self.follow(step, wanted & ~at_saddle)
        # Along a ridge of minima, a long move can pick up the little that a short step across it has left.
        excused = self.xp.where(self._is_far(step, self._gain(step)), 0, abs(self._gain(step)))
        short |= self.follow(along, wanted & ~(at_saddle | short | (curvature > VALLEY)), excused)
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
    return LowerPoint(escape.lowest < escape.s.value, escape.x, escape.lowest, metric)
