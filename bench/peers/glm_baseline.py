"""gpuaurora itself, for jobs that measure what a change to the data costs."""

from functools import partial

import gpuaurora as ga

bind = partial


def binomial(X, y):
    fit = ga.glm(X, y, "binomial", on_status="ignore")
    return fit.coef, fit.stderr
