"""A loop over statsmodels, on the CPU."""

from functools import partial

import numpy as np
import statsmodels.api as sm

bind = partial


def _loop(X, y, family):
    designs = np.broadcast_to(X, (*y.shape, X.shape[-1]))
    fits = [sm.GLM(response, design, family=family).fit() for design, response in zip(designs, y, strict=True)]
    return np.array([fit.params for fit in fits]), np.array([fit.bse for fit in fits])


def binomial(X, y):
    return _loop(X, y, sm.families.Binomial())


def poisson(X, y):
    return _loop(X, y, sm.families.Poisson())


def negative_binomial(X, y, offset):
    """Coefficients only: statsmodels' standard errors here use the observed information, unlike R's and ours."""
    fits = [sm.NegativeBinomial(counts, X, offset=offset).fit(disp=False, maxiter=100) for counts in y]
    return (np.array([fit.params[:-1] for fit in fits]),)
