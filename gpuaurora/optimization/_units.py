"""Units for the parameters in which each counts about alike, found from a few products with the Hessian."""

from functools import lru_cache

import numpy as np

from gpuaurora._types import Array
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._rules import Problems

PATTERNS, MOST_RESCALINGS = 3, 10
UNBALANCED, BALANCED = 1e-3, 0.03  # the weakest response over the strongest, to begin and to end a change of units


@lru_cache(PATTERNS)
def pattern(p: int, number: int = 0) -> Array:
    """A direction that moves every parameter, and no two alike."""
    rng = np.random.default_rng(number)
    return rng.permutation(np.linspace(0.3, 1, p)) * (rng.choice([-1, 1], p) if number else np.resize([1, -1], p))


def hessian_times(derivatives: Derivatives, problems: Problems, units: Array, vector: Array) -> Array:
    """The product, with the Hessian and the vector in `units`. It takes one gradient."""
    length = 1e-5 if derivatives.differences else 1e-7
    return (derivatives.gradient(problems.x + length * units * vector) - problems.gradient) * units / length


def is_unbalanced(problems: Problems, response: Array, least: float = UNBALANCED) -> Array:
    """Whether a parameter that the loss depends on has next to no `response`, which is the size of its row."""
    strongest = response.max(-1, keepdims=True)
    is_weak = ((response > 0) | (problems.gradient != 0)) & (response <= least * strongest)
    return is_weak.any(-1) | ~(strongest[..., 0] < np.inf)


def balanced_units(derivatives: Derivatives, problems: Problems, wanted: Array) -> Array:
    """Raise the `wanted` problems' weak rows and columns of the Hessian, as in Ruiz's equilibration."""
    xp, extent = derivatives.objective.xp, problems.extent
    # Units are only ever raised, so a parameter that has always been small starts small.
    units = xp.maximum(abs(problems.x), xp.where(extent > 0, xp.minimum(1e3 * extent, 1), 1))
    for count in range(MOST_RESCALINGS):
        response, unsure = xp.zeros(units.shape), wanted
        for number in range(PATTERNS):  # in any one product, a row may cancel by chance
            vector = unsure[..., None] * xp.asarray(pattern(units.shape[-1], number))
            product = hessian_times(derivatives, problems, units, vector)
            response = xp.where(unsure[..., None], xp.maximum(response, abs(product)), response)
            unsure = unsure & is_unbalanced(problems, response, BALANCED if count else UNBALANCED)
            if not unsure.any():
                break
        strongest = response.max(-1, keepdims=True)
        unseen = xp.where(problems.gradient == 0, 1, 1e6)  # a response may be lost in the gradient's rounding
        growth = xp.where(response > 0, xp.minimum(xp.sqrt(strongest / response), 1e8), unseen)
        units *= xp.where(wanted[..., None], xp.where(strongest < np.inf, growth, 1e-3), 1)
        if not (wanted := unsure).any():
            break
    return units
