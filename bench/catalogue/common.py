"""What the regressions' cases share: their data, and our call."""

from functools import partial

import numpy as np
import scipy.signal
import scipy.special

import gpuaurora as ga
from bench import reference
from bench.case import CLUSTER_ROWS, LAGS, our_call
from bench.peers import irls
from bench.peers.libraries import library_named
from bench.peers.regression import viewed

GLM_TOLERANCE = 1e-6

# Our family and link, for those of the peers' families that we do not call by the same name with a log link.
FAMILIES = {
    "logit": ("binomial", "logit"),
    "probit": ("binomial", "probit"),
    "gaussian": ("gaussian", "identity"),
    "Tweedie": (ga.families.Tweedie(irls.TWEEDIE_POWER), "log"),
    "given theta": (ga.families.NegativeBinomial(irls.THETA), "log"),
}


def designs(rng, shape, kind):
    """All kinds but "random" have an intercept, and "centred" has nothing else."""
    X = rng.standard_normal(shape)
    if kind == "uncentred":  # like ages and incomes: a few standard deviations from zero, in any unit
        X = (X + rng.uniform(0, 6, shape[-1])) * 10 ** rng.uniform(-1, 2, shape[-1])
    elif kind == "correlated":
        X = 0.45 * X + 0.9 * X[..., :1] + 1
    elif kind in ("year", "year and square"):
        X[..., 1] = rng.uniform(1980, 2025, shape[:-1])
    elif kind == "timestamps":  # an hour of epoch seconds
        X[..., 1] = 1.7e9 + rng.uniform(0, 3600, shape[:-1])
    if kind != "random":
        X[..., 0] = 1
    if kind == "year and square":
        X[..., 2] = X[..., 1] ** 2
    elif kind == "aliased":
        X[..., shape[-1] // 2 + 1] = X[..., 0] + X[..., 1]
    return X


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


def spoiled(rng, y, task):
    """`y` in the task's dtype and with its gaps, and the task's weights."""
    if task.omit:
        y[rng.random(y.shape) < 0.3] = np.nan
    return y.astype(task.dtype, copy=False), rng.uniform(0.5, 1.5, y.shape) if task.weights else None


def stack(rng, shape, task):
    """X, y, the weights or None, and the offset or None, each with the models first. A shared X has one model."""
    models, n, p = shape
    X = designs(rng, (1 if task.shared else models, n, p), task.design).astype(task.dtype, copy=False)
    if task.family:
        y = responses(rng, X, (models, n), task.family)
    else:
        errors = scipy.signal.lfilter([1], [1, -0.6 * task.ar1], rng.standard_normal((models, n)))
        y = X @ (rng.standard_normal(p) / np.sqrt(p * (X[0] ** 2).mean(axis=0))) + errors
    return X, *spoiled(rng, y, task), rng.normal(0, 0.2, (len(X), n)) if task.offset else None


def each_model(task, host, least_norm=False):
    """The reference of a stack."""
    answer = partial(reference.regression, task, least_norm=least_norm)
    return lambda model: answer(*(None if array is None else array[model % len(array)] for array in host))


def our_fit(plan, task, X, y, weights=None, offset=None, *, over=None, pick=None, label="", tolerance=1e-8, **options):
    """The call to time: a fit, and the fields that nearly every user reads, of which `pick` takes a part.

    `over` is a layout's class and its arrays. The layout is made in the call, so that sorting its labels is timed too.
    """
    library, (layout, *arrays) = library_named(task.library or plan.native), over or [None]
    X, y, weights, offset, *arrays = library.views([X, y, weights, offset, *arrays])
    usual = {"weights": weights, "cov_type": task.cov_type, "nan_policy": "omit" if task.omit else "propagate"}
    options = usual | {"on_status": "ignore", "device": plan.device} | options
    function, family = ga.lstsq, ()
    if task.family:
        function, tolerance = partial(ga.glm, offset=offset), GLM_TOLERANCE
        family = FAMILIES.get(task.family, (task.family.replace(" ", "_"), "log"))
    if task.family == "negative binomial":
        options["dispersion"] = 1  # as the peers have it
    design = viewed(X, task.layout)
    if task.cov_type == "cluster":
        options["cluster"] = library.view(plan.place(np.arange(design.shape[-2]) // CLUSTER_ROWS))
    options |= {"lags": LAGS} if task.cov_type == "HAC" else {"firth": True} if task.firth else {}
    if task.ar1:
        options["errors"], tolerance = "ar1", 1e-5  # the restricted likelihood is flat at its maximum
    names = ["coef"] if design.shape[-2] == design.shape[-1] else ["coef", "stderr", *["pvalue"] * task.pvalue]

    def call():
        fit = function(design, y, *family, over=layout and layout(*arrays), **options)
        fields = [getattr(fit, name) for name in names]
        return library.finished(*(fields if pick is None else [field[pick] for field in fields]))

    return our_call(call, tolerance, label)
