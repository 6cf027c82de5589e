"""The cases of `glm` on a stack of models."""

from dataclasses import replace
from functools import partial

import numpy as np

import gpuaurora as ga
from bench.case import Peer, Task, log_uniform
from bench.catalogue.common import FAMILIES, GLM_TOLERANCE, IRLS_TOLERANCE, our_fit, placed, stack, stacked_case
from bench.peers import irls
from bench.peers.libraries import CHUNKS, peer_in

COST = 4
LOOP_ENTRIES = 2**14  # of X, in the part of a batch that statsmodels is timed on

LOGIT, POISSON = Task("logit"), Task("poisson")
TASKS = {
    **{family: Task(family) for family in list(FAMILIES)[1:]},
    "poisson, weights and offset": Task("poisson", weights=True, offset=True),
    "logit, 30% missing": Task("logit", omit=True),
    "poisson, aliased": Task("poisson", "aliased"),
    "logit, HC0": Task("logit", cov_type="HC0"),
    "poisson, HC3": Task("poisson", cov_type="HC3"),
    "logit, float32": Task("logit", "random", dtype=np.float32),
    "poisson, Fortran": Task("poisson", layout="Fortran"),
    "poisson, shared": Task("poisson", shared=True),
    "logit, PyTorch": Task("logit", library="PyTorch"),
    "poisson, JAX": Task("poisson", library="JAX"),
}


def peers(plan, task, host, arrays):
    libraries = ["Dask"] if task.library == "Dask" else plan.libraries
    plain = replace(task, design=LOGIT.design, library=None)
    if "PyTorch" in libraries and not (plan.gpu or plain == LOGIT or task.shared):
        libraries.remove("PyTorch")  # on the CPU it trails NumPy on the same code
    found = [peer_in(name, "IRLS", partial(irls.fit, task), arrays, tolerance=IRLS_TOLERANCE) for name in libraries]
    usual = task.cov_type == "nonrobust" and not (task.weights or task.omit or task.aliased)
    if task.family in ("logit", "poisson") and usual and not plan.gpu:
        X, y = host[:2]
        part = min(len(y), max(LOOP_ENTRIES // X[0].size, 1))
        loop = partial(irls.statsmodels_loop, task.family, X[:part], y[:part])
        found.append(Peer.calling("statsmodels loop", loop, stable=True, models=part, tolerance=IRLS_TOLERANCE))
    return found


def stacked(plan, rng, shape, task):
    return stacked_case(plan, task, stack(rng, shape, task), peers)


def one_separated(plan, rng, shape, task):
    X, clean, *absent = stack(rng, shape, task)
    y, slow = clean.copy(), 1  # not among the models that are compared with the reference
    y[slow] = X[slow, :, 1] > 0
    baseline = our_fit(plan, task, *placed(plan, task, X, clean)).call
    peer = Peer.calling("ours, without that model", baseline, tolerance=GLM_TOLERANCE)
    case = stacked_case(plan, task, (X, y, *absent), lambda *_: [peer])
    status = int(ga.glm(*case.inputs[:2], "binomial", on_status="ignore").status[slow])
    if status != ga.Status.SEPARATED:
        raise AssertionError(f"the separated model is reported as {ga.Status(status).name}")
    return replace(case, note="a ratio of 1 means that the other models pay nothing for the slow one.")


def fixed(plan):
    logit, shared = Task("logit", "centred"), Task("poisson", "centred", shared=True)
    yield plan.row("glm logit", stacked, (200_000 if plan.gpu else 5_000, 128, 8), logit)
    yield plan.row("glm shared Poisson", stacked, (200_000 if plan.gpu else 5_000, 200, 6), shared)
    if plan.gpu:
        counts = replace(shared, family="negative binomial", offset=True)
        yield plan.row("glm logit", stacked, (10_000, 1000, 16), logit)
        yield plan.row("glm negative binomial", stacked, (20_000, 100, 4), counts)
        yield plan.row("glm one separated", one_separated, (200_000, 128, 8), logit)
    else:
        yield plan.row("logit", stacked, (5_000, 128, 8), LOGIT)
        yield plan.row("logit", stacked, (500, 1000, 16), LOGIT)
        yield plan.row("Poisson", stacked, (5_000, 200, 6), POISSON)


def _shape(plan, rng, p, most_rows=10**7):
    """Enough rows that hardly any model is separated."""
    return plan.shape(rng, p, least_rows=12 * p + 40, most_rows=most_rows, cost=COST)


def drawn(plan):
    rng = plan.rng("glm")
    tall = log_uniform(rng, 2, 12)
    shapes = [_shape(plan, rng, p) for p in (1, 5, 9, 17, 33, 65)]
    for shape in [*shapes, (1, 100, 4), (1, min(plan.size // (2 * tall), 10**7), tall)]:
        yield plan.row("glm logit", stacked, shape, LOGIT)
    for name, task in TASKS.items():
        rng = plan.rng("glm", name)
        yield plan.row(f"glm {name}", stacked, _shape(plan, rng, log_uniform(rng, 3, 33)), task)
    _, n, p = _shape(plan, rng, log_uniform(rng, 3, 16), 1000)
    shape = max(plan.size // (COST * n * p), CHUNKS), n, p
    yield plan.row("glm poisson, Dask by models", stacked, shape, Task("poisson", library="Dask"))
