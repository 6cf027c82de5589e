"""What clustered, Newey-West and AR(1) errors cost, beside our own plain fit; and trends in a labelled cube."""

from dataclasses import replace

import numpy as np
import xarray as xr

import gpuaurora as ga
from bench.case import Case, Peer, Task, log_uniform, our_call
from bench.catalogue.common import each_model, our_fit, stack
from bench.peers import regression
from bench.peers.libraries import peer_in

TILE = 150  # pixels along each side of a Dask chunk
PLAIN, CUBE = Task(design="centred"), Task(design="centred", shared=True, omit=True)
KINDS = {"clustered": {"cov_type": "cluster"}, "Newey-West": {"cov_type": "HAC"}, "AR(1)": {"ar1": True}}


def dependent(plan, rng, shape, plain, kind):
    task = replace(plain, **KINDS[kind])
    host = stack(rng, shape, replace(task, ar1=True))
    inputs = plan.place(host[0][0] if task.shared else host[0]), plan.place(host[1])
    peer = replace(our_fit(plan, plain, *inputs), name="our plain fit", reference=each_model(plain, host))
    note = "the ratio is to the same call with independent errors."
    return Case(shape[0], each_model(task, host), [our_fit(plan, task, *inputs)], [peer], inputs, note)


def labelled_cube(plan, rng, shape, lazy):
    """A trend for each pixel of a cube in the order (time, y, x), of which 30% is missing."""
    n, height, width = shape
    X = np.column_stack([np.ones(n), np.arange(n)])
    values = np.where(rng.random(shape) < 0.3, np.nan, rng.standard_normal(shape))
    pixels = values.reshape(n, -1).T
    cube = xr.DataArray(values, {"time": X[:, 1]}, ("time", "y", "x"))
    cube = cube.chunk(y=TILE, x=TILE).persist() if lazy else cube

    def ours():
        fit = ga.lstsq(X, cube, dim="time", keep=("coef", "stderr"), nan_policy="omit", device=plan.device)
        maps = fit.to_dataset().compute()
        return maps.coef.values.reshape(-1, 2), maps.stderr.values.reshape(-1, 2)

    def polyfit():
        return (cube.polyfit("time", 1, skipna=True).polyfit_coefficients.values[::-1].reshape(2, -1).T,)

    libraries = "NumPy", "PyTorch", "JAX"
    peers = [peer_in(name, "masked products", regression.masked_products, (X, pixels)) for name in libraries]
    peers += [Peer.calling("DataArray.polyfit", polyfit)] * (height * width <= 10_000)  # which loops over pixels
    return Case(height * width, each_model(CUBE, (X[None], pixels)), [our_call(ours, 1e-9)], peers, (pixels,))


def _cubes(plan, shape):
    for name, lazy in ("lstsq, xarray cube", False), ("lstsq, xarray cube in Dask", True):
        yield plan.row(name, labelled_cube, shape(), lazy, shrink=lambda shape: (min(shape[0], 40), 6, 5))


def fixed(plan):
    scale = 10 if plan.gpu else 1
    for kind in KINDS:
        yield plan.row(f"{kind}, cube with gaps", dependent, (50_000 * scale, 200, 2), CUBE, kind)
        yield plan.row(kind, dependent, (2_000 * scale, 2500, 4), PLAIN, kind)
        yield plan.row(kind, dependent, (50_000 * scale, 64, 8), PLAIN, kind)
    yield from _cubes(plan, lambda: (200, 300, 300))


def drawn(plan):
    rng = plan.rng("cubes")

    def shape():
        n = log_uniform(rng, 30, 500)
        side = int((min(plan.size, 10**8) / n) ** 0.5)
        return n, log_uniform(rng, side // 2, side), log_uniform(rng, side // 2, 2 * side)

    return _cubes(plan, shape)
