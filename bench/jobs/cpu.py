"""The compiled kernels on the CPU, against the best of NumPy, PyTorch and compiled JAX."""

from dataclasses import replace

import gpuaurora as ga
from bench import data, reference
from bench.case import Case, Job, Ours, Peer
from bench.jobs.lstsq import fit
from bench.peers.regression import Task
from bench.sweep import glm, layouts, lstsq
from bench.sweep.plan import Plan

ANY, ONE_CORE = "any", "one core"
PLAN = Plan(seed=0, gpu=False, size=4_000_000)


def against_the_best(name, build, shape, variant, target):
    """A cell of the sweep at a fixed shape, with one target against peers of every kind."""
    cell = PLAN.job(f"CPU {name}", build, shape, variant)

    def case():
        found = cell.build()
        ours = [replace(own, against={ANY: target}) for own in found.ours]
        return replace(found, ours=ours, peers=[replace(peer, kind=ANY) for peer in found.peers])

    return replace(cell, build=case)


def on_every_core(shape):
    X, y = data.gaussian(shape, data.generator(gpu=False))
    peer = Peer("ours on one core", ONE_CORE, "ourselves.on_one_core", (X, y))
    return Case(len(y), reference.each_model(X, y), [Ours(fit(X, y, device="cpu"), {ONE_CORE: 1.8})], [peer])


def one_model(shape):
    X, y = data.gaussian(shape, data.generator(gpu=False))
    design, response = X[0], y[0]
    ours = Ours(lambda: (ga.lstsq(design, response, device="cpu").coef[None],), limit=60e-6)
    return Case(1, reference.each_model(X, y), [ours])


NARROW = [(400_000, 12, 3), (200_000, 32, 4), (50_000, 64, 8), (6_000, 256, 16), (1, 4_000_000, 8)]
WIDE = [(800, 1024, 32), (100, 4096, 64)]
GAPS = lstsq.Variant(task=Task(omit=True))
JOBS = [
    *(against_the_best("lstsq", lstsq.stacked, shape, lstsq.Variant(), 2) for shape in NARROW),
    *(against_the_best("lstsq", lstsq.stacked, shape, lstsq.Variant(), 1) for shape in WIDE),
    against_the_best("weights", lstsq.stacked, (50_000, 64, 8), lstsq.Variant(weights=True), 2),
    against_the_best("30% missing", lstsq.stacked, (50_000, 64, 8), GAPS, 2),
    against_the_best("groups", layouts.groups, (10_000, 100, 6), layouts.Variant(), 2),
    against_the_best("windows", layouts.rolling, (200_000, 60, 4), layouts.Variant(), 2),
    against_the_best("windows", layouts.rolling, (100_000, 250, 8), layouts.Variant(), 2),
    against_the_best("logit", glm.stacked, (5_000, 128, 8), glm.Variant(glm.LOGIT), 3),
    against_the_best("logit", glm.stacked, (500, 1000, 16), glm.Variant(glm.LOGIT), 3),
    against_the_best("Poisson", glm.stacked, (5_000, 200, 6), glm.Variant(glm.POISSON), 3),
    Job.sized("CPU cores", on_every_core, (50_000, 64, 8), gpu=False),
    Job.sized("CPU small call", one_model, (1, 40, 3), gpu=False),
]
