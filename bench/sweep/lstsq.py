"""The cells of `lstsq`. Every peer returns standard errors, as we do."""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy.special

import gpuaurora as ga
from bench.case import Case, Ours, Peer
from bench.peers.regression import LAYOUTS, Task, viewed
from bench.sweep.interfaces import CHUNKS, as_library, finished
from bench.sweep.plan import INEXACT, MOST_MODELS, MOST_ROWS, STABLE, log_uniform

WIDTHS = (1, 2, 3, 5, 9, 17, 33, 65, 200)
SLOW_ENTRIES = 2**19  # of X, in the part of a batch that a peer which loops over its models is timed on


@dataclass(frozen=True)
class Variant:
    design: str = "random"
    weights: bool = False
    dtype: type = np.float64
    shared: bool = False
    task: Task = field(default_factory=Task)
    library: str | None = None  # if not the device's own


VARIANTS = {
    "uncentred": Variant("uncentred"),
    "correlated": Variant("correlated"),
    "year and square": Variant("year"),
    "timestamps": Variant("timestamps"),
    "weights": Variant(weights=True),
    "30% missing": Variant(task=Task(omit=True)),
    "aliased": Variant("aliased"),
    "HC0": Variant(task=Task(cov_type="HC0")),
    "HC3": Variant(task=Task(cov_type="HC3")),
    "float32": Variant(dtype=np.float32),
    "transposed": Variant(task=Task("transposed")),
    "Fortran": Variant(task=Task("Fortran")),
    "shared": Variant("uncentred", shared=True),
    "shared, 30% missing": Variant("uncentred", shared=True, task=Task(omit=True)),
    "pvalue": Variant(task=Task(pvalue=True)),
    "PyTorch": Variant(library="PyTorch"),
    "JAX": Variant(library="JAX"),
}


def designs(rng, shape, kind):
    """All kinds but the first have an intercept."""
    X = rng.standard_normal(shape)
    if kind == "uncentred":  # like ages and incomes: a few standard deviations from zero, in any unit
        X = (X + rng.uniform(0, 6, shape[-1])) * 10 ** rng.uniform(-1, 2, shape[-1])
    elif kind == "correlated":
        X = 0.45 * X + 0.9 * X[..., :1] + 1
    elif kind == "year":
        X[..., 1] = rng.uniform(1980, 2025, shape[:2])
        X[..., 2] = X[..., 1] ** 2
    elif kind == "timestamps":  # an hour of epoch seconds
        X[..., 1] = 1.7e9 + rng.uniform(0, 3600, shape[:2])
    if kind != "random":
        X[..., 0] = 1
    if kind == "aliased":
        X[..., shape[-1] // 2 + 1] = X[..., 0] + X[..., 1]
    return X


def answer(X, y, weights=None, cov_type="nonrobust", least_norm=False):
    """One model's coefficients and standard errors, by the SVD."""
    X, y = X.astype(float), y.astype(float)
    root = np.ones(len(y)) if weights is None else np.sqrt(weights.astype(float))
    X, y = (X * root[:, None])[~np.isnan(y)], (y * root)[~np.isnan(y)]
    norms = np.ones(X.shape[1]) if least_norm else np.linalg.norm(X, axis=0)
    influence = np.linalg.pinv(X / norms, rcond=1e-12).T / norms
    coef, leverage = y @ influence, np.vecdot(influence, X)
    long = X.astype(np.longdouble)
    # A step of refinement, or the reference would be the less accurate on ill-conditioned designs.
    coef = coef + influence.T @ influence @ ((y - long @ coef) @ long).astype(float)
    residual, df = (y - long @ coef).astype(float), len(y) - round(leverage.sum())
    if not df:
        return (coef,)
    if cov_type == "nonrobust":
        return coef, np.linalg.norm(influence, axis=0) * np.sqrt(residual @ residual / df)
    scaled = residual / (1 - leverage) if cov_type == "HC3" else residual
    return coef, np.linalg.norm(influence * scaled[:, None], axis=0)


def peers(plan, variant, shape, arrays, least_norm):
    models, n, p = shape
    aliased, task = variant.design == "aliased", variant.task
    libraries = (
        ["Dask"] if variant.library == "Dask" else ["PyTorch"] if task.upload else [plan.native, "PyTorch", "JAX"]
    )
    if task.pvalue:
        libraries.remove("PyTorch")
    tolerance = 1e-2 if variant.dtype == np.float32 else 1e-5
    # On the CPU a factorisation is a loop over the models. On the GPU it is one for tall models, and always in CuPy.
    part = models if plan.gpu and n <= 256 and not aliased else min(models, max(SLOW_ENTRIES // (n * p), 4))
    if variant.shared or task.layout == "Fortran" or variant.library == "Dask":
        part = models

    def peer(library, method, kind, count=models):
        inputs = arrays if count == models else [array if array is None else array[:count] for array in arrays]
        reference = least_norm if aliased else None
        name = f"{library} {method.replace('_', ' ')}"
        return Peer(name, kind, f"regression.{method}", (library, task, *inputs), count, tolerance, reference)

    found = [peer(name, "eigen", INEXACT, part) if aliased else peer(name, "normal", INEXACT) for name in libraries]
    if "JAX" in libraries and p <= 8 and not aliased and not variant.shared:
        found.append(peer("JAX", "fused_normal", INEXACT))
    # On the CPU, JAX calls the LAPACK that NumPy does.
    stable = [name for name in libraries if name not in ("CuPy", None if plan.gpu else "JAX")]
    return found + [peer(name, "svd" if aliased else "qr", STABLE, part) for name in stable]


def stacked(plan, rng, shape, variant):
    models, n, p = shape
    task, library = variant.task, variant.library or plan.native
    X = designs(rng, (1 if variant.shared else models, n, p), variant.design)
    y = X @ (rng.standard_normal(p) / np.sqrt(p * (X[0] ** 2).mean(axis=0))) + rng.standard_normal((models, n))
    if task.omit:
        y[rng.random(y.shape) < 0.3] = np.nan
    X, y = X.astype(variant.dtype), y.astype(variant.dtype)
    weights = rng.uniform(0.5, 1.5, y.shape) if variant.weights else None
    stored = X[0] if variant.shared else np.ascontiguousarray(X.transpose(LAYOUTS[task.layout]))
    arrays = [array if task.upload else plan.place(array) for array in (stored, y, weights)]
    ours = [as_library(library, array) for array in arrays]
    options = {"weights": ours[2], "cov_type": task.cov_type, "nan_policy": "omit" if task.omit else "propagate"}

    def call():
        fit = ga.lstsq(viewed(ours[0], task.layout), ours[1], on_status="ignore", device=plan.device, **options)
        fields = (fit.coef, fit.stderr, fit.pvalue) if task.pvalue else (fit.coef, fit.stderr)
        return finished(library, *fields[: 1 if n == p else None])

    def of_model(model, columns=slice(None), **more):
        own = None if weights is None else weights[model]
        return answer(X[model % len(X)][:, columns], y[model], own, task.cov_type, **more)

    def reference(model):
        if variant.design == "aliased":
            column = p // 2 + 1
            coef, stderr = of_model(model, np.arange(p) != column)
            return np.insert(coef, column, 0), np.insert(stderr, column, np.nan)
        found = of_model(model)
        return (*found, 2 * scipy.special.stdtr(n - p, -abs(found[0] / found[1]))) if task.pvalue else found

    others = peers(plan, variant, shape, arrays, lambda model: of_model(model, least_norm=True))
    return Case(models, reference, [Ours(call, tolerance=1e-8)], others)


def one_model(plan, rng, shape, interface):
    X = designs(rng, shape, "uncentred")[0]
    y = rng.standard_normal(len(X))
    if interface == "frame":
        import pandas as pd

        frame = pd.DataFrame({f"x{j}": X[:, j] for j in range(1, shape[2])} | {"y": y})
        arguments, function = (f"y ~ {' + '.join(frame.columns[:-1])}", frame), ga.fit
        others = [
            Peer("NumPy normal", INEXACT, "one_model.from_frame", ("normal", frame), tolerance=1e-5),
            Peer("NumPy qr", STABLE, "one_model.from_frame", ("qr", frame)),
        ]
    else:
        arguments, function = [as_library("Dask", plan.place(array)) for array in (X, y)], ga.lstsq
        others = [
            Peer("Dask normal", INEXACT, "one_model.dask_normal", arguments, tolerance=1e-5),
            Peer("Dask tsqr", STABLE, "one_model.dask_qr", arguments),
        ]

    def call():
        fit = function(*arguments, device=plan.device)
        return fit.coef[None], fit.stderr[None]

    return Case(1, lambda _: answer(X, y), [Ours(call, tolerance=1e-8)], others)


def cells(plan):
    rng = plan.rng("lstsq")
    for p in (*WIDTHS, log_uniform(rng, 4, 16), log_uniform(rng, 17, 200)):
        yield plan.job("lstsq", stacked, plan.shape(rng, p), Variant())
    most = min(MOST_MODELS, plan.size // 4)
    for shape in [(1, 20, 3), (plan.size // 256, 8, 8), (most, 3, 1), (1, min(MOST_ROWS, 5 * plan.size // 2), 2)]:
        yield plan.job("lstsq", stacked, shape, Variant())

    variants = VARIANTS | ({"NumPy in and out": Variant(library="NumPy", task=Task(upload=True))} if plan.gpu else {})
    for name, variant in variants.items():
        rng = plan.rng("lstsq", name)
        for p in (rng.choice([3, 5, 9, log_uniform(rng, 3, 16)]), rng.choice([17, 33, 65, log_uniform(rng, 10, 100)])):
            # Enough rows that no model loses rank to its gaps.
            shape = plan.shape(rng, int(p), least_rows=2 * p + 20 if variant.task.omit else 2 * p + 2)
            if variant.shared and not variant.task.omit:  # a model is then only its response, for the peers too
                shape = (shape[0] * shape[2], *shape[1:])
            yield plan.job(f"lstsq, {name}", stacked, shape, variant)

    rng = plan.rng("lstsq", "tables")
    _, n, p = plan.shape(rng, log_uniform(rng, 3, 16), least_rows=32, most_rows=1000)
    dask = replace(VARIANTS["uncentred"], library="Dask")
    yield plan.job("lstsq, Dask by models", stacked, (max(plan.size // (n * p), CHUNKS), n, p), dask)
    for name, interface in [("Dask by rows", "Dask"), ("formula", "frame")]:
        p = log_uniform(rng, 3, 33)
        yield plan.job(f"lstsq, {name}", one_model, (1, min(MOST_ROWS, plan.size // p), p), interface)
