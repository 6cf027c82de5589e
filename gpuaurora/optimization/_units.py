"""Scales for the parameters that equilibrate the Hessian, estimated from a few Hessian-vector products."""

from functools import lru_cache

import numpy as np

from gpuaurora._types import Array
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._rules import Problems

PATTERNS, MOST_RESCALINGS = 3, 10
# Empirical ratios of the smallest row to the largest, at which rescaling begins and ends.
UNBALANCED, BALANCED = 1e-3, 0.03


@lru_cache(PATTERNS)
def pattern(p: int, number: int = 0) -> Array:
    """A fixed pseudo-random vector, whose entries are nonzero and all differ in magnitude."""
    rng = np.random.default_rng(number)
    return rng.permutation(np.linspace(0.3, 1, p)) * (rng.choice([-1, 1], p) if number else np.resize([1, -1], p))


def hessian_times(derivatives: Derivatives, problems: Problems, units: Array, vector: Array) -> Array:
    """``D H D vector``, with ``D = diag(units)``, by a forward difference of the gradient."""
    length = 1e-5 if derivatives.differences else 1e-7
    return (derivatives.gradient(problems.x + length * units * vector) - problems.gradient) * units / length


def hessian_times_checked(derivatives: Derivatives, problems: Problems, units: Array, vector: Array) -> Array:
    """The same by a central difference, over a step on which the gradient is nearly linear; 0 if there is none."""
    xp, x, gradient = derivatives.objective.xp, problems.x, problems.gradient
    product, unsure = xp.zeros(x.shape), vector.any(-1, keepdims=True)
    for length in (1e-5, 1e-8, 1e-11):
        above, below = (
            (derivatives.gradient(x + step * units * vector) - gradient) * units / step for step in (length, -length)
        )
        is_linear = abs(above - below).max(-1, keepdims=True) < 0.1 * abs(above + below).max(-1, keepdims=True)
        product = xp.where(unsure & is_linear, (above + below) / 2, product)
        if not (unsure := unsure & ~is_linear).any():
            break
    return product


def is_unbalanced(problems: Problems, row_sizes: Array, least: float = UNBALANCED) -> Array:
    """Whether a parameter that the loss depends on has a row of the Hessian under `least` times the largest."""
    largest = row_sizes.max(-1, keepdims=True)
    is_weak = ((row_sizes > 0) | (problems.gradient != 0)) & (row_sizes <= least * largest)
    return is_weak.any(-1) | ~(largest[..., 0] < np.inf)


def balanced_units(derivatives: Derivatives, problems: Problems, wanted: Array) -> Array:
    """Scale up the small rows and columns of the `wanted` problems' Hessians, as in Ruiz's equilibration."""
    xp, extent = derivatives.objective.xp, problems.extent
    # Units are only ever raised, so a parameter that has always been small starts small.
    units = xp.maximum(abs(problems.x), xp.where(extent > 0, xp.minimum(1e3 * extent, 1), 1))
    for count in range(MOST_RESCALINGS):
        row_sizes, unsure = xp.zeros(units.shape), wanted
        for number in range(PATTERNS):  # in any one product, a row may cancel by chance
            vector = unsure[..., None] * xp.asarray(pattern(units.shape[-1], number))
            product = hessian_times(derivatives, problems, units, vector)
            row_sizes = xp.where(unsure[..., None], xp.maximum(row_sizes, abs(product)), row_sizes)
            unsure = unsure & is_unbalanced(problems, row_sizes, BALANCED if count else UNBALANCED)
            if not unsure.any():
                break
        largest = row_sizes.max(-1, keepdims=True)
        unseen = xp.where(problems.gradient == 0, 1, 1e6)  # a row may be lost in the gradient's rounding
        growth = xp.where(row_sizes > 0, xp.minimum(xp.sqrt(largest / row_sizes), 1e8), unseen)
        units *= xp.where(wanted[..., None], xp.where(largest < np.inf, growth, 1e-3), 1)
        if not (wanted := unsure).any():
            break
    return units
