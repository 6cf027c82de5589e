"""Right answers for generalised linear models, from textbook formulas that share no code with the library."""

import itertools
from fractions import Fraction
from types import SimpleNamespace

import mpmath as mp
import numpy as np
from scipy import optimize, stats

from tests.oracles import _inverse, _precise

# mu, and d mu / d eta.
MEANS = {
    "identity": (lambda eta: eta, lambda eta: 1),
    "log": (mp.exp, mp.exp),
    "logit": (lambda eta: 1 / (1 + mp.exp(-eta)), lambda eta: 1 / (2 + 2 * mp.cosh(eta))),
    "probit": (mp.ncdf, mp.npdf),
    "cloglog": (lambda eta: -mp.expm1(-mp.exp(eta)), lambda eta: mp.exp(eta - mp.exp(eta))),
    "cauchit": (lambda eta: mp.atan2(1, -eta) / mp.pi, lambda eta: 1 / (mp.pi * (1 + eta**2))),
    "inverse": (lambda eta: 1 / eta, lambda eta: -1 / eta**2),
    "inverse_squared": (lambda eta: 1 / mp.sqrt(eta), lambda eta: -1 / (2 * mp.sqrt(eta) ** 3)),
    "sqrt": (lambda eta: eta**2, lambda eta: 2 * eta),
}
LINKS = {
    "identity": lambda mu: mu,
    "log": mp.log,
    "logit": lambda mu: mp.log(mu / (1 - mu)),
    "probit": lambda mu: mp.findroot(lambda eta: mp.log(mp.ncdf(eta) / mu), stats.norm.ppf(float(mu))),
    "cloglog": lambda mu: mp.log(-mp.log1p(-mu)),
    "cauchit": lambda mu: -mp.cospi(mu) / mp.sinpi(mu),
    "inverse": lambda mu: 1 / mu,
    "inverse_squared": lambda mu: 1 / mu**2,
    "sqrt": mp.sqrt,
}
POWERS = {"gaussian": 0, "poisson": 1, "quasipoisson": 1, "gamma": 2, "inverse_gaussian": 3}
KNOWN_DISPERSION = ("binomial", "poisson", "negative_binomial")


def _xlog(x, ratio_of):
    return x * mp.log(x / ratio_of) if x else 0


def _formulas(family, theta, power):
    """The variance and the deviance of a row."""
    if family in ("binomial", "quasibinomial"):
        return lambda mu: mu * (1 - mu) or mp.eps, lambda y, mu: 2 * (_xlog(y, mu) + _xlog(1 - y, 1 - mu))
    if family == "negative_binomial":
        return lambda mu: mu + mu**2 / theta, lambda y, mu: 2 * (_xlog(y, mu) - _xlog(y + theta, mu + theta))
    k = mp.mpf(POWERS.get(family, power))

    def deviance(y, mu):
        if k == 1:
            return 2 * (_xlog(y, mu) - y + mu)
        if k == 2:
            return 2 * (y / mu - 1 - mp.log(y / mu))
        return 2 * (y ** (2 - k) / ((1 - k) * (2 - k)) - y * mu ** (1 - k) / (1 - k) + mu ** (2 - k) / (2 - k))

    return lambda mu: mu**k, deviance


def _each(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _maximise(X, y, w, offset, score, coef):
    """Newton's method, until a step is under 1e-20 standard errors."""
    h = mp.mpf(10) ** -25
    for _ in range(40):
        eta = X @ coef + offset
        slope = w * _each(score, y, eta)
        curvature = (slope - w * _each(score, y, eta + h * abs(eta) + h * h)) / (h * abs(eta) + h * h)
        hessian, gradient = (X.T * curvature) @ X, X.T @ slope
        step = _inverse(hessian) @ gradient
        coef = coef + step
        if abs(step @ gradient) < 1e-40:
            mp.cholesky(mp.matrix(hessian.tolist()), tol=0)  # raises unless this is a maximum
            return coef
    raise AssertionError("the oracle did not converge")


def exact_glm(X, y, family, link, near, weights=None, offset=None, theta=None, power=None, constant=True):
    """The maximum of one model's likelihood that is `near` these coefficients, at 70 digits, then rounded.

    `constant` says whether the columns span one. Rows of weight 0 must have been left out.
    """
    n, p = np.shape(X)
    with mp.workdps(70):
        X, y = _precise(X), _precise(y)
        w, known = _precise(np.ones(n) if weights is None else weights), _precise(0 * y if offset is None else offset)
        (inverse, slope), (variance, deviance) = MEANS[link], _formulas(family, theta and mp.mpf(float(theta)), power)

        def score(y, eta):
            return (y - (mu := inverse(eta))) * slope(eta) / variance(mu)

        coef = _maximise(X, y, w, known, score, _precise(near))
        eta = X @ coef + known
        mu = _each(inverse, eta)
        precision = w / _each(variance, mu)
        working, deviances = precision * _each(slope, eta) ** 2, w * _each(deviance, y, mu)
        bread = _inverse((X.T * working) @ X)
        dispersion = 1 if family in KNOWN_DISPERSION else (precision * (y - mu) ** 2).sum() / (n - p)

        null = known
        if constant:
            null = known + LINKS[link](w @ y / w.sum())
            if offset is not None:
                start = np.array([(null - 2 * known) @ w / w.sum()])
                null = known + _maximise(_precise(np.ones((n, 1))), y, w, known, score, start)[0]
        found = {
            "coef": coef,
            "stderr": _each(mp.sqrt, bread.diagonal() * dispersion),
            "cov": bread * dispersion,
            "cov_unscaled": bread,
            "dispersion": dispersion,
            "deviance": deviances.sum(),
            "null_deviance": w @ _each(deviance, y, _each(inverse, null)) if constant is not None else np.nan,
            "eta": eta,
            "mu": mu,
            "working_weights": working,
            "leverage": working * ((X @ bread) * X).sum(axis=1),
            "scores": w * _each(score, y, eta),
            "response_residuals": y - mu,
            "pearson_residuals": (y - mu) * _each(mp.sqrt, precision),
            "deviance_residuals": _each(mp.sign, y - mu) * _each(mp.sqrt, abs(deviances)),
        }
        return SimpleNamespace(**{name: np.array(value, float) for name, value in found.items()})


def loglik(family, y, mu, weights, deviance, theta=None):
    """R's log-likelihood, from SciPy's densities."""
    spread = deviance / weights.sum()
    match family:
        case "gaussian":
            return stats.norm.logpdf(y, mu, np.sqrt(deviance / len(y) / weights)).sum()
        case "binomial":
            return stats.binom.logpmf(np.round(y * weights), weights, mu).sum()
        case "poisson":
            return weights @ stats.poisson.logpmf(y, mu)
        case "negative_binomial":
            return weights @ stats.nbinom.logpmf(y, theta, theta / (theta + mu))
        case "gamma":
            return weights @ stats.gamma.logpdf(y, 1 / spread, scale=mu * spread)
        case "inverse_gaussian":
            return weights @ stats.invgauss.logpdf(y, mu * spread, scale=1 / spread)
    return np.nan


def exact_theta(y, mu, near, weights=1.0):
    """The root of the negative binomial's score for theta, at these means."""
    with mp.workdps(40):
        y, mu = _precise(y), _precise(mu)

        def score(log_theta):
            t = mp.exp(log_theta)
            rows = _each(lambda y, mu: mp.digamma(y + t) - mp.log1p(mu / t) + (mu - y) / (mu + t), y, mu)
            return t * ((rows - mp.digamma(t)) * weights).sum()

        return float(mp.exp(mp.findroot(score, (mp.log(near), mp.log(near) + 1e-6), tol=1e-28)))


def vanishing_rows(X, y, family):
    """The rows that some direction fits ever better while it fits none worse, by a linear program.

    The model is separated if there are any. X must have full rank.
    """
    n, p = X.shape
    side = np.where(y == 0, -1.0, (y == 1) * float(family == "binomial"))
    free, fixed = side != 0, side == 0
    solved = optimize.linprog(
        np.r_[np.zeros(p), -1.0 * free],
        A_ub=np.c_[-side[:, None] * X, np.eye(n)][free],
        b_ub=np.zeros(free.sum()),
        A_eq=np.c_[X, np.zeros((n, n))][fixed],
        b_eq=np.zeros(fixed.sum()),
        bounds=[(None, None)] * p + [(0, 1)] * n,
    )
    assert solved.success, solved.message
    return free & (solved.x[p:] > 0.5)


def newton_decrement(X, y, coef, family, link):
    """The length of the scoring step from `coef`, in standard errors at dispersion 1."""
    with mp.workdps(400 if link in ("probit", "cloglog") else 60):
        X, y = _precise(X), _precise(y)
        eta, (inverse, slope) = X @ _precise(coef), MEANS[link]
        mu, slopes = _each(inverse, eta), _each(slope, eta)
        variances = _each(_formulas(family, None, None)[0], mu)
        assert min(variances) >= 0, "a mean is outside the family's range"
        gain = _each(lambda slope, variance: slope / variance if variance else 0, slopes, variances)
        gradient = X.T @ ((y - mu) * gain)
        return float(mp.sqrt(gradient @ _inverse((X.T * (slopes * gain)) @ X) @ gradient))


def is_separated_exactly(X, y, family):
    """In whole numbers, for three independent columns. Each edge of the cone of directions leaves two rows still."""
    side = np.where(y == 0, -1, (y == 1) * (family == "binomial"))
    rows = np.array([[Fraction(entry) for entry in row] for row in X.tolist()])
    rows = np.frompyfunc(int, 1, 1)(rows * max(entry.denominator for entry in rows.flat))
    for one, other in itertools.combinations(rows, 2):
        change = rows @ (one[[1, 2, 0]] * other[[2, 0, 1]] - one[[2, 0, 1]] * other[[1, 2, 0]])
        signs = (change > 0).astype(int) - (change < 0)
        if signs.any() and any(((signs == 0) | (way * signs == side)).all() for way in (1, -1)):
            return True
    return False
