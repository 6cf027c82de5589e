"""A way down from a point where the gradient is small, but which is a saddle, a maximum, an inflection or a plateau.

A start that treats two parameters alike, as zeros do, leads exactly to such a point, and no step of the search ever
shows it. So the curvature is sampled in directions that owe nothing to the search.
"""

from functools import lru_cache

import numpy as np

from gpuaurora import _descent_rules as rules
from gpuaurora._descent_rules import Problems
from gpuaurora._types import Array
from gpuaurora.optimization._derivatives import Derivatives

MOST_DIRECTIONS = 8
SOLVED = 1e-6  # of the squared residual, which keeps all that it had of any direction of negative curvature
LEVEL = 1e-10  # of the first curvature: less is that of a plateau
NEAR = 0.01  # of the size of x: how far off the one probe is, where the loss curves upwards


@lru_cache(1)
def _pattern(p: int) -> Array:
    rng = np.random.default_rng(0)
    return rng.permutation(np.linspace(0.3, 1, p)) * np.resize([1, -1], p)


def _dot(a: Array, b: Array) -> Array:
    return (np.vecdot(a, b) if type(a) is np.ndarray else (a * b).sum(-1))[..., None]


def _least_curved(derivatives: Derivatives, problems: Problems, size: Array, wanted: Array) -> tuple[Array, Array]:
    """The least curved of some conjugate directions, of length 1 in units of `size`; and whether it curves upwards.

    Conjugate gradients cannot solve a system that is not positive definite without meeting a direction that shows it.
    """
    xp, x = derivatives.objective.xp, problems.x
    step = size * (1e-5 if derivatives.differences else 1e-7)
    going = wanted[..., None]
    direction = residual = going * xp.asarray(_pattern(x.shape[-1]))
    square = first_square = _dot(residual, residual)
    flattest, least = xp.zeros(x.shape), xp.full(going.shape, np.inf)
    for count in range(min(x.shape[-1], MOST_DIRECTIONS)):
        unit = xp.where(going, direction / xp.sqrt(_dot(direction, direction)), 0)
        change = (derivatives.gradient(x + step * unit) - problems.gradient) * size
        curvature = _dot(unit, change)
        if not count:
            level = LEVEL * abs(curvature)
        flatter = going & (curvature < least)
        flattest, least = xp.where(flatter, unit, flattest), xp.where(flatter, curvature, least)
        residual = residual - _dot(residual, unit) / curvature * change
        before, square = square, _dot(residual, residual)
        going = going & (curvature > level) & (square > SOLVED * first_square)
        if xp is np and not going.any():  # on a GPU, to look costs more than to go on
            break
        direction = residual + square / before * direction
    return flattest, (least > level)[..., 0]


def way_down(derivatives: Derivatives, problems: Problems, wanted: Array) -> tuple[Array, Array, Array]:
    """Which of the `wanted` problems were shown to be at no minimum; and every problem's point and loss after that."""
    objective, s, x = derivatives.objective, problems.scalars, problems.x
    xp = objective.xp
    size = xp.maximum(abs(x), 1)
    unit, upwards = _least_curved(derivatives, problems, size, wanted)
    # Downhill first. Where it is level, the side whose curvature was not sampled, which differs at an inflection.
    move = xp.where(_dot(problems.gradient, size * unit) < 0, size, -size) * unit
    move *= xp.where(upwards, NEAR, 1)[..., None]
    floor = s.value - s.noise - rules.LOSS_ROUNDING * abs(s.value)
    found, lowest, probing = xp.zeros(wanted.shape, bool), s.value, wanted
    for count in range(int(rules.MOST_PROBES)):
        points = xp.where(probing[..., None], x + move, x)
        # JAX has compiled the loss with its gradient, and would have to compile it again without.
        value = derivatives.evaluate(points)[0] if derivatives.automatic else objective.value(points)
        # No convex loss falls faster than its gradient says.
        lower = probing & (value < floor - abs(_dot(problems.gradient, move))[..., 0]) & (value > -np.inf)
        found, lowest, probing = found | lower, xp.where(lower, value, lowest), probing & ~(lower | upwards)
        if not probing.any():
            break
        move *= xp.where(probing, -0.4 if count else -1, 1)[..., None]
    return found, x + move, lowest
