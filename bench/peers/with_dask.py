"""Dask's own least squares, and a fit of ours on a smaller cluster."""

from functools import partial

import dask
import dask.array as da
from threadpoolctl import ThreadpoolController

import gpuaurora as ga
from bench.peers import one_model

bind = partial
_POOLS = ThreadpoolController()


def _one_blas_thread(function):
    """Dask's threads already fill the cores, and BLAS's own would fight them."""
    return _POOLS.wrap(limits=1, user_api="blas")(function)


@_one_blas_thread
def lstsq(X, y):
    return (da.linalg.lstsq(X, y)[0].compute()[None],)


tsqr, normal = _one_blas_thread(one_model.dask_qr), _one_blas_thread(one_model.dask_normal)


def on_cluster(cluster, X, y):
    fit = ga.lstsq(X, y, device="cpu")
    return dask.compute(fit.coef, fit.stderr, scheduler=cluster.client)
