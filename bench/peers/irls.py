"""Batched IRLS with R's start and stopping rule, written once for NumPy, CuPy, PyTorch and JAX."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.special

from bench.peers import regression, stacking
from bench.sweep.interfaces import as_library

MOST_STEPS = 25
TWEEDIE_POWER, THETA = 1.5, 4.0


@dataclass(frozen=True)
class Task(regression.Task):
    family: str = "logit"
    aliased: bool = False
    stack: tuple = ()  # a function of `stacking` that makes the models, and its options


def _logit(xp, y, eta, theta):
    odds = xp.exp(-eta)
    mu = 1 / (1 + odds)
    return mu * (1 - mu), y - mu, xp.log1p(odds) + (1 - y) * eta


def _probit(xp, y, eta, theta):
    mu = _special(xp).ndtr(eta)
    density = xp.exp(-0.5 * eta * eta) / (2 * np.pi) ** 0.5
    gain = density / (mu * (1 - mu))
    return gain * density, gain * (y - mu), -xp.log(xp.where(y > 0, mu, 1 - mu))


def _poisson(xp, y, eta, theta):
    mu = xp.exp(eta)
    return mu, y - mu, mu - y * eta


def _gamma(xp, y, eta, theta):
    ratio = y * xp.exp(-eta)
    return xp.ones_like(ratio), ratio - 1, ratio + eta


def _inverse_gaussian(xp, y, eta, theta):
    weight = xp.exp(-eta)
    ratio = y * weight
    return weight, weight * (ratio - 1), weight * (ratio / 2 - 1)


def _tweedie(xp, y, eta, theta):
    root = xp.exp(eta / 2)
    return root, y / root - root, 2 * (y / root + root)


def _negative_binomial(xp, y, eta, theta):
    mu = xp.exp(eta)
    share = theta / (theta + mu)
    return mu * share, (y - mu) * share, -(y + theta) * xp.log(share) - y * eta


def _gaussian(xp, y, eta, theta):
    return xp.ones_like(y), y - eta, (y - eta) ** 2 / 2


def _of_counts(xp, y):
    return xp.log(y + 0.1)


# A row's expected information, score and loss; the first eta; and whether the dispersion is known.
FAMILIES = {
    "logit": (_logit, lambda xp, y: xp.log((y + 0.5) / (1.5 - y)), True),
    "probit": (_probit, lambda xp, y: 1.35 * (y - 0.5), True),
    "poisson": (_poisson, _of_counts, True),
    "quasipoisson": (_poisson, _of_counts, False),
    "gamma": (_gamma, lambda xp, y: xp.log(y), False),
    "inverse gaussian": (_inverse_gaussian, lambda xp, y: xp.log(y), False),
    "Tweedie": (_tweedie, _of_counts, False),
    "gaussian": (_gaussian, lambda xp, y: y, False),
    "given theta": (_negative_binomial, _of_counts, True),
    "negative binomial": (_negative_binomial, _of_counts, True),
}


def _special(xp):
    if xp.__name__ == "jax.numpy":
        from jax.scipy import special
    elif xp.__name__ == "cupy":
        from cupyx.scipy import special
    else:
        special = scipy.special if xp is np else xp.special
    return special


def next_theta(xp, y, mu, theta):
    """Newton's step in log theta, with the slope by a difference, since trigamma is slow."""
    digamma = _special(xp).digamma

    def score(theta):
        return (digamma(y + theta) - digamma(theta) - xp.log1p(mu / theta) + (mu - y) / (mu + theta)).sum(-1)

    here = score(theta)
    step = 1e-4 * here / abs(here - score(theta * 1.0001))
    return theta * xp.exp(xp.clip(step, -1, 1))[..., None]


def _pseudo_inverse(xp, gram):
    values, vectors = xp.linalg.eigh(gram)
    kept = values > 1e-11 * values[..., -1:]
    return (vectors * (kept / xp.where(kept, values, 1))[..., None, :]) @ vectors.swapaxes(-1, -2)


def _whole(name, task, X, y, weights, offset, *more):
    """`X` is ``(n, p)`` if it is shared."""
    library = regression.library_named(name)
    xp, (row, start, known_dispersion) = library.xp, FAMILIES[task.family]
    X = regression.viewed(X, task.layout)
    if task.stack:
        X, y = getattr(stacking, task.stack[0])(xp, X, y, *more, *task.stack[1:])
    nobs, p = y.shape[-1], X.shape[-1]
    if task.omit:
        weights = ~xp.isnan(y)
        y, nobs = xp.where(weights, y, 1), weights.sum(-1)
    pairs = (X[:, :, None] * X[:, None, :]).reshape(-1, p * p) if X.ndim == 2 and p <= 32 else None

    def information(w):
        return (X * w[..., None]).swapaxes(-1, -2) @ X if pairs is None else (w @ pairs).reshape(-1, p, p)

    def weighed(eta, theta):
        return [value if weights is None else value * weights for value in row(xp, y, eta, theta)]

    def step(state):
        count, _, previous, eta, theta, *_ = state
        w, score, loss = weighed(eta, theta)
        working = w * (eta if offset is None else eta - offset) + score
        gram = information(w)
        moment = working @ X if X.ndim == 2 else (working[..., None, :] @ X)[..., 0, :]
        if task.aliased:
            coef = _pseudo_inverse(xp, gram) @ moment[..., None]
        else:
            coef = xp.linalg.solve(gram, moment[..., None])
        eta = coef[..., 0] @ X.T if X.ndim == 2 else (X @ coef)[..., 0]
        eta, loss = eta if offset is None else eta + offset, loss.sum(-1)
        moving = abs(loss - previous) > precision * (abs(loss) + 0.1)
        if task.family == "negative binomial":
            theta, last = next_theta(xp, y, xp.exp(eta), theta), theta
            moving = (abs(theta - last) > 1e-4 * theta)[:, 0] & (theta[:, 0] < 1e4)
        return count + 1, moving.any() & (count < MOST_STEPS), loss, eta, theta, coef[..., 0], gram

    precision = 1e-8 if y.itemsize == 8 else 1e-5
    zeros = xp.zeros_like(y[:, 0])
    state = step((0, True, zeros + np.inf, start(xp, y), zeros[:, None] + THETA))
    if name == "JAX":
        import jax

        state = jax.lax.while_loop(lambda state: state[1], step, state)
    while name != "JAX" and state[1]:
        state = step(state)
    eta, theta, coef, gram = state[3:]
    inverse = _pseudo_inverse(xp, gram) if task.aliased else library.invert_gram(gram)
    variance = xp.einsum("...jj->...j", inverse)
    if task.cov_type != "nonrobust":
        (w, score, _), influence = weighed(eta, theta), X @ inverse
        if task.cov_type == "HC3":
            score = score / (1 - w * xp.einsum("...nj,...nj->...n", influence, X))
        variance = ((score * score)[..., None, :] @ (influence * influence))[..., 0, :]
    elif not known_dispersion:
        w, score, _ = row(xp, y, eta, theta)
        squares = score * score / w if weights is None else weights * score * score / w
        variance = variance * (squares.sum(-1) / (nobs - p + task.aliased))[..., None]
    return coef, xp.sqrt(variance)


def fit(name, task, *arrays):
    """`arrays` are X, y, the weights or None, the offset or None, and what `task.stack` needs."""
    whole = partial(_whole, "NumPy" if name == "Dask" else name, task)
    if name == "Dask":
        return regression.by_blocks(lambda X, y, _: whole(X, y, None, None), arrays)
    return regression.compiled(name, whole, [as_library(name, array) for array in arrays])


def bind(function, *inputs):
    return function(*inputs)
