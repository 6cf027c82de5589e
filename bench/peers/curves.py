"""Nonlinear least squares, by a loop and under `jax.vmap`."""

import numpy as np
from scipy.optimize import curve_fit, least_squares

from bench.peers.libraries import thread_pools

STEP_TOLERANCE = 1e-6  # Optimistix has no default. This gives about the accuracy of SciPy's


def to_rounding(model, x, y, p0):
    """The reference: the estimates and standard errors of one model, with exact derivatives by complex steps."""

    def jacobian(b):
        return np.stack([model(x, *(b + 1e-100j * unit)).imag * 1e100 for unit in np.eye(len(b))], axis=-1)

    with np.errstate(all="ignore"):
        coef = least_squares(lambda b: model(x, *b) - y, p0, jacobian, method="lm").x
    for _ in range(100):  # plain steps go on where the sum of squares is too coarse to guide them
        coef = coef + np.linalg.lstsq(jacobian(coef), y - model(x, *coef))[0]
    variance = ((y - model(x, *coef)) ** 2).sum() / (len(y) - len(coef))
    return coef, np.linalg.norm(np.linalg.pinv(jacobian(coef)), axis=1) * np.sqrt(variance)


def scipy_loop(model, x, Y, starts):
    x = np.array(x)
    with thread_pools().limit(limits=1), np.errstate(all="ignore"):
        fits = [curve_fit(model, x, y, p0, maxfev=10_000) for y, p0 in zip(Y, starts, strict=True)]
    return np.array([coef for coef, _ in fits]), np.sqrt([cov.diagonal() for _, cov in fits])


def with_optimistix(model, library, Y, starts, *predictors):
    """It gives no standard errors. A predictor of 0 becomes a tiny one, or the slope of a power would be NaN."""
    import optimistix

    xp, solver = library.xp, optimistix.LevenbergMarquardt(STEP_TOLERANCE, STEP_TOLERANCE)
    x = predictors if len(predictors) > 1 else xp.maximum(predictors[0], 1e-100)

    def one(y, start):
        return optimistix.least_squares(lambda b, _: model(x, *b, xp=xp) - y, solver, start, throw=False).value

    return (library.jax.vmap(one)(Y, starts),)
