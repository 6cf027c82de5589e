"""The cells of `glm`. Its peers are batched IRLS on the normal equations, and return standard errors too."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.special

import gpuaurora as ga
from bench.case import Case, Ours, Peer
from bench.peers import irls
from bench.peers.regression import LAYOUTS, viewed
from bench.sweep.interfaces import CHUNKS, as_library, finished
from bench.sweep.lstsq import designs
from bench.sweep.plan import INEXACT, STABLE, log_uniform

COST = 4
LOOP_ENTRIES = 2**14  # of X, in the part of a batch that statsmodels is timed on
TOLERANCE, PEER_TOLERANCE = 1e-6, 3e-3  # the peers take their standard errors from the last iterate but one

FAMILIES = {
    "logit": ("binomial", "logit"),
    "probit": ("binomial", "probit"),
    "poisson": ("poisson", "log"),
    "quasipoisson": ("quasipoisson", "log"),
    "gamma": ("gamma", "log"),
    "inverse gaussian": ("inverse_gaussian", "log"),
    "Tweedie": (ga.families.Tweedie(irls.TWEEDIE_POWER), "log"),
    "gaussian": ("gaussian", "identity"),
    "given theta": (ga.families.NegativeBinomial(irls.THETA), "log"),
    "negative binomial": ("negative_binomial", "log"),
}


@dataclass(frozen=True)
class Variant:
    task: irls.Task
    design: str = "uncentred"
    weights: bool = False
    offset: bool = False
    dtype: type = np.float64
    shared: bool = False
    library: str | None = None  # if not the device's own


LOGIT, POISSON = irls.Task(family="logit"), irls.Task(family="poisson")
VARIANTS = {
    **{family: Variant(irls.Task(family=family)) for family in list(FAMILIES)[1:]},
    "poisson, weights and offset": Variant(POISSON, weights=True, offset=True),
    "logit, 30% missing": Variant(replace(LOGIT, omit=True)),
    "poisson, aliased": Variant(replace(POISSON, aliased=True), "aliased"),
    "logit, HC0": Variant(replace(LOGIT, cov_type="HC0")),
    "poisson, HC3": Variant(replace(POISSON, cov_type="HC3")),
    "logit, float32": Variant(LOGIT, "random", dtype=np.float32),
    "poisson, Fortran": Variant(replace(POISSON, layout="Fortran")),
    "poisson, shared": Variant(POISSON, shared=True),
    "logit, PyTorch": Variant(LOGIT, library="PyTorch"),
    "poisson, JAX": Variant(POISSON, library="JAX"),
}


def responses(rng, X, shape, family):
    """Draws of this `shape`, from effects that are mild enough for a finite estimate."""
    spread = X.reshape(-1, X.shape[-1])[:1000].std(axis=0)
    eta = X @ (rng.standard_normal(len(spread)) * 0.4 / np.sqrt(len(spread)) / np.where(spread > 0, spread, 1))
    eta = np.broadcast_to(eta - eta.mean(), shape)
    mu = np.exp(eta + 1.5)
    draw = {
        "logit": lambda: rng.random(shape) < scipy.special.expit(eta),
        "probit": lambda: rng.standard_normal(shape) < eta,
        "gamma": lambda: rng.gamma(4, mu / 4),
        "inverse gaussian": lambda: rng.wald(mu, 20),
        "Tweedie": lambda: rng.gamma(rng.poisson(np.sqrt(mu)), np.sqrt(mu)),
        "gaussian": lambda: rng.normal(eta),
        "given theta": lambda: rng.poisson(rng.gamma(irls.THETA, mu / irls.THETA)),
        "negative binomial": lambda: rng.poisson(rng.gamma(2, 2 * mu)),
    }
    return draw.get(family, lambda: rng.poisson(mu))().astype(float)


def answer(task, X, y, weights=None, offset=None, least_norm=False):
    """One model's coefficients and standard errors, by Fisher scoring with the SVD until nothing moves."""
    row, start, known_dispersion = irls.FAMILIES[task.family]
    used = ~np.isnan(y)
    prior, offset = (
        np.broadcast_to(usual if a is None else a, y.shape)[used] for a, usual in [(weights, 1), (offset, 0)]
    )
    X, y, theta = X[used].astype(float), y[used].astype(float), np.full(1, irls.THETA)
    norms, eta = np.ones(X.shape[1]) if least_norm else np.linalg.norm(X, axis=0), start(np, y)
    for _ in range(500):
        w, score, _ = (prior * value for value in row(np, y, eta, theta))
        influence = np.linalg.pinv(X / norms * np.sqrt(w)[:, None], rcond=1e-12).T / norms / np.sqrt(w)[:, None]
        coef = (w * (eta - offset) + score) @ influence
        last, eta = np.append(eta, np.log(theta)), X @ coef + offset
        if task.family == "negative binomial":
            theta = irls.next_theta(np, y, np.exp(eta), theta)
        if abs(np.append(eta, np.log(theta)) - last).max() < 1e-9:
            break
    leverage = w * np.vecdot(influence, X)
    if task.cov_type == "nonrobust":
        dispersion = 1 if known_dispersion else (score**2 / w).sum() / (len(y) - round(leverage.sum()))
        return coef, np.sqrt(dispersion * w @ influence**2)
    return coef, np.sqrt((score / (1 - leverage) if task.cov_type == "HC3" else score) ** 2 @ influence**2)


def batched(libraries, task, arrays, reference=None, tolerance=PEER_TOLERANCE):
    return [
        Peer(f"{name} IRLS", INEXACT, "irls.fit", (name, task, *arrays), None, tolerance, reference)
        for name in libraries
    ]


def stacked(plan, rng, shape, variant):
    models, n, p = shape
    task, library = variant.task, variant.library or plan.native
    X = designs(rng, (1 if variant.shared else models, n, p), variant.design).astype(variant.dtype)
    y = responses(rng, X, (models, n), task.family).astype(variant.dtype)
    if task.omit:
        y[rng.random(y.shape) < 0.3] = np.nan
    weights = rng.uniform(0.5, 1.5, y.shape) if variant.weights else None
    offset = rng.normal(0, 0.2, y.shape) if variant.offset else None
    stored = X[0] if variant.shared else np.ascontiguousarray(X.transpose(LAYOUTS[task.layout]))
    arrays = [plan.place(array) for array in (stored, y, weights, offset)]
    ours = [as_library(library, array) for array in arrays]
    options = {"weights": ours[2], "offset": ours[3], "cov_type": task.cov_type, "on_status": "ignore"}
    options |= {"nan_policy": "omit" if task.omit else "propagate", "device": plan.device}
    options["dispersion"] = 1 if task.family == "negative binomial" else None  # as the peers have it

    def call():
        fit = ga.glm(viewed(ours[0], task.layout), ours[1], *FAMILIES[task.family], **options)
        return finished(library, fit.coef, fit.stderr)

    def of_model(model, columns=slice(None), **more):
        own = (None if array is None else array[model] for array in (weights, offset))
        return answer(task, X[model % len(X)][:, columns], y[model], *own, **more)

    def without_aliased(model):
        coef, stderr = of_model(model, np.arange(p) != p // 2 + 1)
        return np.insert(coef, p // 2 + 1, 0), np.insert(stderr, p // 2 + 1, np.nan)

    libraries = ["Dask"] if library == "Dask" else [plan.native, "PyTorch", "JAX"]
    if "PyTorch" in libraries and not plan.gpu and variant not in (Variant(LOGIT), VARIANTS["logit, PyTorch"]):
        libraries.remove("PyTorch")  # on the CPU it trails NumPy on the same code
    least_norm = (lambda model: of_model(model, least_norm=True)) if task.aliased else None
    peers = batched(libraries, task, arrays, least_norm, PEER_TOLERANCE if variant.dtype == np.float64 else 1e-2)
    if task in (LOGIT, POISSON) and weights is None and not plan.gpu:
        part = min(models, max(LOOP_ENTRIES // (n * p), 1))
        inputs, function = (X[0] if variant.shared else X[:part], y[:part]), FAMILIES[task.family][0]
        peers.append(Peer("statsmodels loop", STABLE, f"glm_statsmodels.{function}", inputs, part, PEER_TOLERANCE))
    return Case(models, without_aliased if task.aliased else of_model, [Ours(call, tolerance=TOLERANCE)], peers)


def shape_for(plan, rng, p, most_rows=10**7):
    """Enough rows that hardly any model is separated."""
    return plan.shape(rng, p, least_rows=12 * p + 40, most_rows=most_rows, cost=COST)


def cells(plan):
    rng = plan.rng("glm")
    tall = log_uniform(rng, 2, 12)
    shapes = [shape_for(plan, rng, p) for p in (1, 5, 9, 17, 33, 65)]
    for shape in [*shapes, (1, 100, 4), (1, min(plan.size // (2 * tall), 10**7), tall)]:
        yield plan.job("glm logit", stacked, shape, Variant(LOGIT))
    for name, variant in VARIANTS.items():
        rng = plan.rng("glm", name)
        yield plan.job(f"glm {name}", stacked, shape_for(plan, rng, log_uniform(rng, 3, 33)), variant)
    _, n, p = shape_for(plan, rng, log_uniform(rng, 3, 16), 1000)
    shape = max(plan.size // (COST * n * p), CHUNKS), n, p
    yield plan.job("glm poisson, Dask by models", stacked, shape, Variant(POISSON, library="Dask"))
