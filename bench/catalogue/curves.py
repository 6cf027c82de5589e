"""The cases of `curve_fit`: three kinds of curve, with noisy data and the start that people would give.

Shapes are models, rows and parameters.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import gpuaurora as ga
from bench.case import Case, Peer, log_uniform, our_call
from bench.peers import curves
from bench.peers.libraries import peer_in

LOOPED, VMAPPED = 200, 5000  # models. The latter is for the CPU, where larger batches are slower for each


class Problem(NamedTuple):
    model: Callable
    x: Any
    y: np.ndarray
    p0: np.ndarray  # for each model


def logistic(dose, bottom, top, ec50, hill, xp=np):
    return bottom + (top - bottom) / (1 + (dose / ec50) ** hill)


def biexponential(t, fast, fast_rate, slow, slow_rate, xp=np):
    return fast * xp.exp(-fast_rate * t) + slow * xp.exp(-slow_rate * t)


def spot(pixel, height, x0, y0, width, background, xp=np):
    return height * xp.exp(-((pixel[0] - x0) ** 2 + (pixel[1] - y0) ** 2) / (2 * width**2)) + background


def _noisy(model, x, lowest, highest, noise, count, seed):
    rng = np.random.default_rng(seed)
    curves = model(x, *rng.uniform(lowest, highest, (count, len(lowest))).T[..., None])
    return curves + noise * rng.standard_normal(curves.shape)


def logistics(count, n=24, seed=0, noise=5.0):
    """Doses in duplicate, the first of them 0."""
    dose = np.repeat([0, *np.geomspace(0.01, 100, (n - 1) // 2)], 2)[-n:]
    y = _noisy(logistic, dose, [0, 80, 0.1, 0.6], [20, 120, 5, 2], noise, count, seed)
    return Problem(logistic, dose, y, np.column_stack([y.min(axis=1), y.max(axis=1), np.ones((count, 2))]))


def biexponentials(count, n=32, seed=0, noise=0.01):
    t = np.linspace(0, 6, n)
    y = _noisy(biexponential, t, [0.3, 2, 0.3, 0.2], [0.7, 5, 0.7, 0.6], noise, count, seed)
    return Problem(biexponential, t, y, np.tile([0.5, 3, 0.5, 0.3], (count, 1)))


def spots(count, n=81, seed=0, noise=5.0):
    """Square images of n pixels."""
    pixel = tuple(each.ravel() for each in np.meshgrid(*[np.linspace(0, 8, round(n**0.5))] * 2))
    y = _noisy(spot, pixel, [50, 3, 3, 1, 5], [200, 5, 5, 2, 20], noise, count, seed)
    start = np.column_stack([np.ptp(y, axis=1), np.tile([4, 4, 1.5], (count, 1)), y.min(axis=1)])
    return Problem(spot, pixel, y, start)


def fitting(plan, rng, shape, problems):
    count = shape[0]
    model, x, y, p0 = problems(*shape[:2], seed=rng)
    predictors = [plan.place(each) for each in (x if isinstance(x, tuple) else [x])]
    arrays = [plan.place(y), plan.place(p0)]

    def call():
        own = tuple(predictors) if len(predictors) > 1 else predictors[0]
        fit = ga.curve_fit(model, own, *arrays, on_status="ignore", device=plan.device)
        return fit.coef, fit.stderr

    def reference(index):
        return curves.to_rounding(model, x, y[index], p0[index])

    looped, mapped = min(count, LOOPED), count if plan.gpu else min(count, VMAPPED)
    loop = partial(curves.scipy_loop, model, x, y[:looped], p0[:looped])
    peers = [Peer.calling("SciPy curve_fit", loop, stable=True, models=looped, tolerance=1e-3)]
    if find_spec("optimistix"):
        inputs = [*(each[:mapped] for each in arrays), *predictors]
        function = partial(curves.with_optimistix, model)
        peers.append(peer_in("JAX", "with Optimistix LM", function, inputs, stable=True, models=mapped, tolerance=1e-3))
    return Case(count, reference, [our_call(call, 1e-6)], peers, arrays)


KINDS = {"logistic": (logistics, 24, 4), "bi-exponential": (biexponentials, 32, 4), "Gaussian spot": (spots, 81, 5)}


def fixed(plan):
    count = 1_000_000 if plan.gpu else 100_000
    return [plan.row(f"curve_fit, {name}", fitting, (count, n, p), make) for name, (make, n, p) in KINDS.items()]


def drawn(plan):
    rng = plan.rng("curves")
    for name, (make, least, p) in KINDS.items():
        for longest in 4, 100:
            n = log_uniform(rng, least, longest * least)
            n = round(n**0.5) ** 2 if make is spots else n
            most = plan.size // (8 * n)
            count = log_uniform(rng, most // 8, most) if longest == 4 else log_uniform(rng, 1, min(most, 100))
            yield plan.row(f"curve_fit, {name}", fitting, (count, n, p), make)
