"""Three kinds of curve that people fit by the thousand, with noisy data and the start that they would give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Problem(NamedTuple):
    model: Callable
    x: Any
    y: np.ndarray
    p0: np.ndarray  # for each model


def logistic(dose, bottom, top, ec50, hill):
    return bottom + (top - bottom) / (1 + (dose / ec50) ** hill)


def biexponential(t, fast, fast_rate, slow, slow_rate, xp=np):
    return fast * xp.exp(-fast_rate * t) + slow * xp.exp(-slow_rate * t)


def spot(pixel, height, x0, y0, width, background, xp=np):
    return height * xp.exp(-((pixel[0] - x0) ** 2 + (pixel[1] - y0) ** 2) / (2 * width**2)) + background


def _noisy(model, x, lowest, highest, noise, count, seed):
    rng = np.random.default_rng(seed)
    curves = model(x, *rng.uniform(lowest, highest, (count, len(lowest))).T[..., None])
    return curves + noise * rng.standard_normal(curves.shape)


def logistics(count, seed=0, noise=5.0):
    """Twelve doses, the first of them 0, in duplicate."""
    dose = np.repeat([0, *np.geomspace(0.01, 100, 11)], 2)
    y = _noisy(logistic, dose, [0, 80, 0.1, 0.6], [20, 120, 5, 2], noise, count, seed)
    return Problem(logistic, dose, y, np.column_stack([y.min(axis=1), y.max(axis=1), np.ones((count, 2))]))


def biexponentials(count, seed=0, noise=0.01):
    t = np.linspace(0, 6, 32)
    y = _noisy(biexponential, t, [0.3, 2, 0.3, 0.2], [0.7, 5, 0.7, 0.6], noise, count, seed)
    return Problem(biexponential, t, y, np.tile([0.5, 3, 0.5, 0.3], (count, 1)))


def spots(count, seed=0, noise=5.0):
    """Images of 9 by 9 pixels."""
    pixel = tuple(np.indices((9, 9), float).reshape(2, -1))
    y = _noisy(spot, pixel, [50, 3, 3, 1, 5], [200, 5, 5, 2, 20], noise, count, seed)
    return Problem(
        spot, pixel, y, np.column_stack([np.ptp(y, axis=1), np.tile([4, 4, 1.5], (count, 1)), y.min(axis=1)])
    )
