"""Dask's own least squares, and a fit of ours on a smaller cluster."""

from functools import partial

import dask
import dask.array as da

import gpuaurora as ga

bind = partial


def lstsq(X, y):
    return (da.linalg.lstsq(X, y)[0].compute()[None],)


def on_cluster(cluster, X, y):
    fit = ga.lstsq(X, y, device="cpu")
    return dask.compute(fit.coef, fit.stderr, scheduler=cluster.client)
