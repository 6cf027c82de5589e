"""Batched IRLS on the normal equations, with R's start and stopping rule; and a loop of statsmodels."""

import numpy as np

from bench.peers import regression

MOST_STEPS = 25
TWEEDIE_POWER, THETA = 1.5, 4.0


def _logit(library, y, eta, theta):
    odds = library.xp.exp(-eta)
    mu = 1 / (1 + odds)
    return mu * (1 - mu), y - mu, library.xp.log1p(odds) + (1 - y) * eta


def _probit(library, y, eta, theta):
    xp, mu = library.xp, library.special().ndtr(eta)
    density = xp.exp(-0.5 * eta * eta) / (2 * np.pi) ** 0.5
    gain = density / (mu * (1 - mu))
    return gain * density, gain * (y - mu), -xp.log(xp.where(y > 0, mu, 1 - mu))


def _poisson(library, y, eta, theta):
    mu = library.xp.exp(eta)
    return mu, y - mu, mu - y * eta


def _gamma(library, y, eta, theta):
    ratio = y * library.xp.exp(-eta)
    return library.xp.ones_like(ratio), ratio - 1, ratio + eta


def _inverse_gaussian(library, y, eta, theta):
    weight = library.xp.exp(-eta)
    ratio = y * weight
    return weight, weight * (ratio - 1), weight * (ratio / 2 - 1)


def _tweedie(library, y, eta, theta):
    root = library.xp.exp(eta / 2)
    return root, y / root - root, 2 * (y / root + root)


def _negative_binomial(library, y, eta, theta):
    mu = library.xp.exp(eta)
    share = theta / (theta + mu)
    return mu * share, (y - mu) * share, -(y + theta) * library.xp.log(share) - y * eta


def _gaussian(library, y, eta, theta):
    return library.xp.ones_like(y), y - eta, (y - eta) ** 2 / 2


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


def next_theta(library, y, mu, theta):
    """Newton's step in log theta, with the slope by a difference, since trigamma is slow."""
    xp, digamma = library.xp, library.special().digamma

    def score(theta):
        return (digamma(y + theta) - digamma(theta) - xp.log1p(mu / theta) + (mu - y) / (mu + theta)).sum(-1)

    here = score(theta)
    step = 1e-4 * here / abs(here - score(theta * 1.0001))
    return theta * xp.exp(xp.clip(step, -1, 1))[..., None]


def fit(task, library, X, y, weights=None, offset=None):
    """`X` is ``(n, p)`` if it is shared. As in R, the standard errors are those of the last iterate but one."""
    xp, (row, start, known_dispersion) = library.xp, FAMILIES[task.family]
    X = regression.viewed(X, task.layout)
    nobs, p, precision = y.shape[-1], X.shape[-1], 1e-8 if y.itemsize == 8 else 1e-5
    if task.omit:
        weights = ~xp.isnan(y)
        y, nobs = xp.where(weights, y, 1), weights.sum(-1)
    # With these, every model's X'WX comes from one large matrix product.
    pairs = (X[:, :, None] * X[:, None, :]).reshape(-1, p * p) if X.ndim == 2 and p <= 32 else None

    def invert(gram):
        return regression.pseudo_inverse(xp, gram, 1e-11) if task.aliased else library.invert(gram)

    def evaluate(eta, theta):
        w, score, loss = (value if weights is None else value * weights for value in row(library, y, eta, theta))
        return w, w * (eta if offset is None else eta - offset) + score, loss.sum(-1)

    def step(state):
        _, count, w, working, previous, eta, theta, *_ = state
        gram = (X * w[..., None]).swapaxes(-1, -2) @ X if pairs is None else (w @ pairs).reshape(-1, p, p)
        if task.firth:  # of the logit
            leverage = w * ((X @ library.invert(gram)) * X).sum(-1)
            working = working + leverage * (0.5 - 1 / (1 + xp.exp(-eta)))
        moment = working @ X if X.ndim == 2 else (working[..., None, :] @ X)[..., 0, :]
        coef = (invert(gram) @ moment[..., None])[..., 0] if task.aliased else library.solve(gram, moment)
        eta, last = predictor(coef), theta
        if task.family == "negative binomial":
            theta = next_theta(library, y, xp.exp(eta), theta)
        w, working, loss = evaluate(eta, theta)
        moving = abs(loss - previous) > precision * (abs(loss) + 0.1)
        if task.family == "negative binomial":
            moving = (abs(theta - last) > 1e-4 * theta)[:, 0] & (theta[:, 0] < 1e4)
        return moving.any() & (count < MOST_STEPS), count + 1, w, working, loss, eta, theta, coef, gram

    def predictor(coef):
        eta = coef @ X.T if X.ndim == 2 else (X @ coef[..., None])[..., 0]
        return eta if offset is None else eta + offset

    eta, theta = start(xp, y), xp.zeros_like(y[:, :1]) + THETA
    *_, theta, coef, gram = library.repeat(step, step((True, 1, *evaluate(eta, theta), eta, theta)))
    inverse = invert(gram)
    variance = xp.einsum("...jj->...j", inverse)
    if task.cov_type != "nonrobust" or not known_dispersion:
        (w, score, _), prior = row(library, y, predictor(coef), theta), 1 if weights is None else weights
        if task.cov_type != "nonrobust":
            variance = regression.sandwich(xp, task, X, inverse, prior * score, nobs, prior * w)
        else:
            variance = variance * ((prior * score * score / w).sum(-1) / (nobs - p + task.aliased))[..., None]
    return coef, xp.sqrt(variance)


def statsmodels_loop(family, X, y):
    import statsmodels.api as sm

    family = {"logit": sm.families.Binomial, "poisson": sm.families.Poisson}[family]()
    designs = np.broadcast_to(X, (*y.shape, X.shape[-1]))
    fits = [sm.GLM(response, design, family=family).fit() for design, response in zip(designs, y, strict=True)]
    return np.array([fit.params for fit in fits]), np.array([fit.bse for fit in fits])
