"""What clustered, Newey-West and AR(1) errors cost, beside our own plain fit; and what a labelled cube costs."""

import numpy as np
import statsmodels.api as sm
import xarray as xr
from scipy.signal import lfilter

import gpuaurora as ga
from bench.case import Case, Peer, our_call
from bench.catalogue.common import designs

LAGS, CLUSTER_ROWS = 6, 10
TILE = 150  # pixels along each side of a Dask chunk


def _whitened(X, y, rho):
    """Prais and Winsten's transformation of the rows that are present."""
    places = np.flatnonzero(~np.isnan(y))
    rows, phi = np.column_stack([X, y])[places], np.append(0, rho ** np.diff(places))[:, None]
    rows = (rows - phi * np.roll(rows, 1, axis=0)) / np.sqrt(1 - phi**2)
    return rows[:, -1], rows[:, :-1]


def dependent(plan, rng, shape, kind, cube=False):
    """A `cube` has one design for all, and lacks 30% of its values."""
    models, n, p = shape
    X = designs(rng, (1 if cube else models, n, p), "centred")
    y = X @ rng.standard_normal(p) + lfilter([1], [1, -0.6], rng.standard_normal((models, n)))
    y[rng.random(y.shape) < 0.3 * cube] = np.nan
    clusters, inputs = np.arange(n) // CLUSTER_ROWS, (plan.place(X), plan.place(y))
    options = {
        "clustered": {"cov_type": "cluster", "cluster": plan.place(clusters)},
        "Newey-West": {"cov_type": "HAC", "lags": LAGS},
        "AR(1)": {"errors": "ar1"},
        "plain": {},
    }

    def fit(kind):
        return ga.lstsq(*inputs, nan_policy="omit" if cube else "propagate", device=plan.device, **options[kind])

    def call(kind):
        return (found := fit(kind)).coef, found.stderr

    rho = fit(kind).rho

    def reference(model, kind=kind):
        design, used = X[model % len(X)], ~np.isnan(y[model])
        found = sm.OLS(*_whitened(design, y[model], float(rho[model]) * (kind == "AR(1)")))
        if kind == "clustered":
            found = found.fit(cov_type="cluster", cov_kwds={"groups": clusters[used]})
        elif kind == "Newey-West":  # a row of zeros has a score of zero, and keeps its place
            found = sm.OLS(np.where(used, y[model], 0), design * used[:, None]).fit("qr", "HAC", {"maxlags": LAGS})
            return found.params, found.bse * np.sqrt(used.sum() / (used.sum() - p))
        else:
            found = found.fit()
        return found.params, found.bse

    plain = Peer.calling("our plain fit", call, "plain", reference=lambda model: reference(model, "plain"))
    note = "the ratio is to the same call with independent errors. AR(1) answers are checked at our own rho."
    return Case(models, reference, [our_call(lambda: call(kind), 1e-9)], [plain], inputs, note)


def labelled_cube(plan, rng, shape, lazy):
    """A trend for each pixel of a cube in the order (time, y, x), of which 30% is missing."""
    n, height, width = shape
    X = np.column_stack([np.ones(n), np.arange(n)])
    values = np.where(rng.random(shape) < 0.3, np.nan, rng.standard_normal(shape))
    pixels = np.ascontiguousarray(values.reshape(n, -1).T)
    cube = xr.DataArray(values, {"time": X[:, 1]}, ("time", "y", "x"))
    cube = cube.chunk(y=TILE, x=TILE).persist() if lazy else cube
    options = {"nan_policy": "omit", "device": plan.device}

    def ours():
        maps = ga.lstsq(X, cube, dim="time", keep=("coef", "stderr"), **options).to_dataset().compute()
        return maps.coef.values.reshape(-1, 2), maps.stderr.values.reshape(-1, 2)

    def on_arrays():
        return (fit := ga.lstsq(X, pixels, keep=("coef", "stderr"), **options)).coef, fit.stderr

    def polyfit():
        return (cube.polyfit("time", 1, skipna=True).polyfit_coefficients.values[::-1].reshape(2, -1).T,)

    def reference(model):
        found = sm.OLS(pixels[model], X, missing="drop").fit()
        return found.params, found.bse

    peers = [Peer.calling("our call on (pixels, time)", on_arrays), Peer.calling("DataArray.polyfit", polyfit)]
    note = "the ratio is to our own call on an array whose rows are last. polyfit gives no standard errors."
    return Case(height * width, reference, [our_call(ours, 1e-9)], peers, (pixels,), note)


def _small_cube(shape):
    return min(shape[0], 40), 6, 5


def fixed(plan):
    scale = 10 if plan.gpu else 1
    for kind in ("clustered", "Newey-West", "AR(1)"):
        yield plan.row(f"{kind}, cube with gaps", dependent, (50_000 * scale, 200, 2), kind, True)
        yield plan.row(kind, dependent, (2_000 * scale, 2500, 4), kind)
        yield plan.row(kind, dependent, (50_000 * scale, 64, 8), kind)
    for name, lazy in ("xarray cube", False), ("xarray cube in Dask", True):
        yield plan.row(name, labelled_cube, (200, 300, 300), lazy, shrink=_small_cube)
