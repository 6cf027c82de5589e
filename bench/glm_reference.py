"""GLM answers for one model at a time, by statsmodels run to convergence. It is imported on use, being slow to load."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma

from bench.data import to_host


def _fit(X, y, family, offset=None, **parameters):
    import statsmodels.api as sm

    model = sm.GLM(y, X, family=getattr(sm.families, family)(**parameters), offset=offset)
    return model.fit(tol=1e-12, tol_criterion="params")


def canonical(X, y, family):
    """Coefficients and standard errors of a "binomial" or "poisson" model."""
    fit = _fit(to_host(X), to_host(y), family.capitalize())
    return fit.params, fit.bse


def negative_binomial(X, y, offset):
    """Coefficients, standard errors and theta, from the root of the profile likelihood's slope."""
    X, y, offset = map(to_host, (X, y, offset))

    def fit_at(theta):
        return _fit(X, y, "NegativeBinomial", offset, alpha=1 / theta)

    def slope(theta):
        mu = fit_at(theta).mu
        return np.sum(digamma(y + theta) - digamma(theta) - np.log1p(mu / theta) + (mu - y) / (mu + theta))

    theta = brentq(slope, 0.5, 50)
    fit = fit_at(theta)
    return fit.params, fit.bse, np.array(theta)
