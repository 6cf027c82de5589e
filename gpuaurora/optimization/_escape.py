"""A way down from a point where a search has stopped, but which is no minimum.

A start that treats two parameters alike, as zeros do, leads exactly to a saddle, and a parameter of far larger scale
than the others is hardly moved. No step of the search ever shows either. So the curvature is sampled in directions
that owe nothing to the search, and if need be again in units in which all parameters count alike. Only a lower loss
is taken as proof.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._rules import Limits, Problems
from gpuaurora.optimization._units import balanced_units, hessian_times, is_unbalanced, pattern

FEW_DIRECTIONS, MOST_DIRECTIONS, MOST_CUTS = 8, 200, 12
SOLVED = 1e-6  # of the squared residual, which keeps all that it had of any direction of negative curvature
LEVEL = 1e-10  # of the first curvature: less is that of a plateau
VALLEY = 1e-5  # of the first curvature: less is too near the error in the products for Newton's step to be trusted
DEAD = 1e-5  # of the strongest response: less may be that of a parameter that has run off along a plateau
PLATEAU_RUNGS = 20  # factors of 4, which make 1e12
NEAR = 0.01  # of the size of x: how far off the one probe is, where the loss curves upwards
LEEWAY = 10.0  # times the error that the search allows itself, so that two estimates of it do not quarrel


class Way(NamedTuple):
    found: Array  # for each problem
    x: Array
    value: Array
    metric: Array  # for the search that starts from x


class _Sample(NamedTuple):
    """What conjugate directions show of the Hessian. Vectors are in the units that they were given."""

    flattest: Array  # the least curved of them, of length 1
    curvature: Array  # along that, over the size of the first
    step: Array  # an estimate of Newton's
    response: Array  # about the size of each row


def _dot(a: Array, b: Array) -> Array:
    return (np.vecdot(a, b) if type(a) is np.ndarray else (a * b).sum(-1))[..., None]


class _Escape:
    def __init__(self, derivatives: Derivatives, problems: Problems, limits: Limits) -> None:
        self.derivatives, self.problems, self.limits = derivatives, problems, limits
        self.xp, self.s = derivatives.objective.xp, problems.scalars
        self.x, self.lowest = problems.x, self.s.value
        s, size = self.s, abs(self.s.value)
        # A sum of small residuals is rounded by far more than its own last digits.
        self.blur = s.noise + rules.LOSS_ROUNDING * size + 1e-11 * self.xp.minimum(size, s.highest - s.value)

    def sample(self, units: Array, wanted: Array) -> _Sample:
        """Conjugate gradients cannot solve a system that is not positive definite without meeting a way to show it."""
        xp, problems, p = self.xp, self.problems, units.shape[-1]
        going = wanted[..., None]
        direction = residual = going * xp.asarray(pattern(p))
        square = first_square = _dot(residual, residual)
        flattest, least = xp.zeros(units.shape), xp.full(going.shape, np.inf)
        step, left, response = xp.zeros(units.shape), problems.gradient * units, xp.zeros(units.shape)
        # A search that has moved every parameter has shown how hard the system is, and needed far more digits of it.
        is_explored = (self.s.nit > 0) & (problems.extent > 0).all(-1)
        allowed = xp.where(is_explored, FEW_DIRECTIONS + self.s.nit / 2, MOST_DIRECTIONS)[..., None]
        for count in range(min(2 * p, MOST_DIRECTIONS)):
            if (xp is np or count >= min(p, FEW_DIRECTIONS)) and not going.any():  # to look costs a GPU time
                break
            direction = xp.where(going, direction, 0)
            norm = xp.sqrt(_dot(direction, direction))
            direction /= xp.where(going, norm, 1)
            change = xp.where(going, hessian_times(self.derivatives, problems, units, direction), 0)
            response = xp.maximum(response, abs(change) / xp.where(going, abs(direction).max(-1, keepdims=True), 1))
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
        # What the directions leave of the gradient is put down to each parameter alone.
        step -= xp.where(left == 0, 0, left / xp.maximum(response, abs(left)))
        return _Sample(flattest, (least / first)[..., 0], step, response)

    def _fall(self, move: Array, probing: Array) -> tuple[Array, Array]:
        """The loss after a `move`; and how much lower that is, beyond rounding."""
        xp, derivatives, x = self.xp, self.derivatives, self.problems.x
        points = xp.where(probing[..., None], x + move, x)
        # JAX has compiled the loss with its gradient, and would have to compile it again without.
        value = derivatives.evaluate(points)[0] if derivatives.automatic else derivatives.objective.value(points)
        return value, xp.where(probing & (value > -np.inf), self.s.value - self.blur - value, -np.inf)

    def _keep(self, move: Array, value: Array, lower: Array) -> None:
        if (best := lower & (value < self.lowest)).any():
            self.x = self.xp.where(best[..., None], self.problems.x + move, self.x)
            self.lowest = self.xp.where(best, value, self.lowest)

    def leave_saddle(self, move: Array, upwards: Array, probing: Array) -> Array:
        """Probe on both sides along `move`, at falling distances. Which problems are lower there."""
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
        """Probe at these `shares` of the `way`, until the loss has clearly risen. Which problems were lower."""
        found, probing = self.xp.zeros(probing.shape, bool), probing & (way != 0).any(-1)
        for share in shares:
            if not probing.any():
                break
            value, fall = self._fall(share * way, probing)
            self._keep(share * way, value, fall > 0)
            found, probing = found | (fall > 0), probing & ~(fall < -0.1 * abs(self.s.value))
        return found

    def leave_plateau(self, dead: Array, probing: Array) -> Array:
        """Probe the `dead` parameters. Which problems are lower there.

        Those that have run off go ever further back towards the start. The others may have started on the plateau,
        and are made ever smaller, and then ever larger.
        """
        xp, x = self.xp, self.problems.x
        if not (probing & dead.any(-1)).any():
            return xp.zeros(probing.shape, bool)
        start = self.derivatives.objective.start()
        ran_off = abs(x) > 2 * abs(start)
        back = (1 - 0.3**count for count in range(1, MOST_CUTS + 1))
        found = self._walk(xp.where(dead & ran_off, start - x, 0), back, probing)
        for ratio in (0.25, 4.0):
            rungs = (ratio**count - 1 for count in range(1, PLATEAU_RUNGS + 1))
            found |= self._walk(xp.where(dead & ~ran_off, x, 0), rungs, probing & ~found)
        return found

    def _gain(self, move: Array) -> Array:
        return -_dot(self.problems.gradient, move)[..., 0]

    def _is_far(self, move: Array, gain: Array) -> Array:
        problems = self.problems
        entries = problems.x.T, move.T / LEEWAY, problems.extent.T
        return (gain > 0) & rules.is_far(self.s, self.limits, gain / LEEWAY**2, *entries).any(0)

    def follow(self, move: Array, probing: Array, excused: Value = 0.0) -> Array:
        """Try a step downhill, and shorter ones, while too long for x to be a minimum.

        Which problems are lower, by more than is `excused`.
        """
        found = self.xp.zeros(probing.shape, bool)
        for _ in range(MOST_CUTS):
            probing = probing & self._is_far(move, self._gain(move) - self.blur - excused)
            if not probing.any():
                break
            value, fall = self._fall(move, probing)
            lower = self._is_far(move, fall - excused)
            self._keep(move, value, lower)
            found, probing, move = found | lower, probing & ~lower, move / 4
        return found

    def look(self, units: Array, wanted: Array) -> tuple[Array, Array, Array]:
        """Which `wanted` problems are at a saddle or a plateau, which short of a minimum, and which in poor units."""
        if not wanted.any():
            return wanted, wanted, wanted
        flattest, curvature, step, response = self.sample(units, wanted)
        # Downhill first. Where it is level, the side whose curvature was not sampled, which differs at an inflection.
        along = self.xp.where(_dot(self.problems.gradient, units * flattest) < 0, units, -units) * flattest
        bent = self.leave_saddle(along, curvature > LEVEL, wanted)
        bent |= self.leave_plateau(response <= DEAD * response.max(-1, keepdims=True), wanted & ~bent)
        step *= units
        short = self.follow(step, wanted & ~bent)
        # Along a ridge of minima, a long move can pick up the little that a short step across it has left.
        excused = self.xp.where(self._is_far(step, self._gain(step)), 0, abs(self._gain(step)))
        short |= self.follow(along, wanted & ~(bent | short | (curvature > VALLEY)), excused)
        span = abs(self.s.value) + self.s.highest - self.s.value
        too_large = ((response > 1e6 * span[..., None]) & (units > 1e3 * self.problems.extent)).any(-1)
        return bent, short, wanted & (too_large | is_unbalanced(self.problems, response))


def way_down(derivatives: Derivatives, problems: Problems, limits: Limits, wanted: Array) -> Way:
    """Which of the `wanted` problems were shown to be at no minimum; and where every problem should go on from."""
    escape, xp = _Escape(derivatives, problems, limits), derivatives.objective.xp
    bent, short, unbalanced = escape.look(xp.maximum(abs(problems.x), 1), wanted)
    metric = problems.metric
    if (rescaled := ~bent & (short | unbalanced)).any():
        units = balanced_units(derivatives, problems, rescaled)
        short = short | escape.look(units, rescaled & unbalanced)[1]
        metric = xp.where((rescaled & short)[..., None], units * units, metric)
    return Way(escape.lowest < escape.s.value, escape.x, escape.lowest, metric)
