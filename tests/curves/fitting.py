"""The curve that most tests share, so that they share its kernels too."""

import numpy as np
from scipy.optimize import least_squares

import gpuaurora as ga

START = np.array([3.0, 1.0, 0.5])
FIELDS = ("status", "coef", "stderr", "rss", "nobs")


def decay(t, size, rate, floor):
    return size * np.exp(-rate * t) + floor


def decays(count=5, n=23, seed=0):
    """t, y and weights."""
    rng, t = np.random.default_rng(seed), np.linspace(0, 5, n)
    truth = rng.uniform([3, 0.7, 1], [5, 1.5, 2], (count, 3))
    return t, rng.normal(decay(t, *truth.T[..., None]), 0.1), rng.uniform(0.5, 2, (count, n))


def fit_on(backend, t, y, p0=START, model=decay, **options):
    """Host arrays give a fit whose fields are on the host."""
    fit = ga.curve_fit(model, t, y, p0, **{"device": backend.device, "on_status": "ignore"} | options)
    assert fit.device == backend.device
    return fit


def jacobian(model, x, coef):
    """By complex steps, which are exact to rounding."""
    return np.stack([model(x, *(coef + 1e-100j * unit)).imag * 1e100 for unit in np.eye(len(coef))], axis=-1)


def by_scipy(t, y, weights=1.0, p0=START, model=decay, **options):
    """The estimates of one model, and their standard errors."""
    root = np.sqrt(weights) + 0 * y

    def slopes(b):
        return root[:, None] * jacobian(model, t, b)

    tight = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
    found = least_squares(lambda b: root * (model(t, *b) - y), p0, slopes, **tight, **options)
    return found.x, np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)) * 2 * found.cost / (len(y) - len(p0)))
