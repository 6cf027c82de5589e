"""Scans of genotypes that keep only the scanned term. Shapes are traits if several, variants, people and covariates."""

import shutil
from functools import partial

import numpy as np
import scipy.sparse
import scipy.special

import gpuaurora as ga
from bench import reference
from bench.case import Case, Peer, Task, log_uniform, our_call
from bench.catalogue.common import designs, each_model, our_fit, stack
from bench.peers import regression, scans
from bench.peers.libraries import Library, peer_in

COVARIATES = Task(design="centred", shared=True)
NEARBY = 20
CPU_BLOCK, GPU_BLOCK = 2**18, 2**27  # genotypes that a peer turns into floats at a time


def _study(rng, traits, variants, people, covariates):
    (X,), Y, *_ = stack(rng, (traits, people, covariates), COVARIATES)
    return X, Y, rng.integers(0, 3, (variants, people), np.int8)


def one_trait(plan, rng, shape, gaps):
    X, (y,), genotypes = _study(rng, 1, *shape)
    genotypes.ravel()[rng.integers(0, genotypes.size, int(gaps * genotypes.size))] = scans.MISSING
    task, missing = Task(omit=bool(gaps)), scans.MISSING if gaps else None
    arrays = design, response, columns = [plan.place(array) for array in (X, y, genotypes)]
    block = 12 if plan.small else (GPU_BLOCK if plan.gpu else CPU_BLOCK) // len(y)
    if gaps:
        masked = partial(scans.masked_products, rare=not plan.gpu, block=block)
        peers = [peer_in(name, "masked products in blocks", masked, arrays) for name in plan.libraries[: 1 + plan.gpu]]
    else:
        blocked, inputs = partial(scans.residualised, block=block), [design, response, None, columns]
        peers = [peer_in(name, "residualising in blocks", blocked, inputs) for name in plan.libraries[:2]]
        peers += [peer_in("JAX", "residualising", scans.residualised, inputs)] * plan.gpu
    note = "both sides find only the scanned term."
    if shutil.which("plink2"):  # which prints six digits
        part = genotypes[: 4_000 if gaps else 20_000]  # a variant with gaps takes it ten times as long
        peers.append(Peer("plink2 --glm", partial(scans.plink2, X, y, part), models=len(part), tolerance=1e-4))
        note += " PLINK starts from .bed files, and its time includes reading the table that it writes."

    def answer(variant):
        return reference.scanned_term(task, X, y, genotypes[variant], missing)

    ours = our_fit(plan, task, design, response, over=(partial(ga.Scan, missing=missing, terms="scanned"), columns))
    return Case(len(genotypes), answer, [ours], peers, arrays, note)


def many_traits(plan, rng, shape):
    X, Y, genotypes = _study(rng, *shape)
    arrays = [plan.place(array) for array in (X, Y, genotypes)]
    fit = partial(our_fit, plan, Task(), *arrays[:2], over=(partial(ga.Scan, terms="scanned"), arrays[2]))

    def answer(pair):
        trait, variant = divmod(pair, len(genotypes))
        return reference.scanned_term(Task(), X, Y[trait], genotypes[variant])

    def by_pair(answer):
        return [field.reshape(-1, 1) for field in answer]

    ours = [fit(), fit(refine=False, label="unrefined")]
    peers = [peer_in(name, "residualising both", scans.many_traits, arrays, stable=True) for name in plan.libraries]
    note = "traits x variants x people x covariates. Both sides find only the scanned term."
    return Case(len(Y) * len(genotypes), answer, ours, peers, arrays, note, fields=by_pair)


def pairs(plan, rng, shape):
    """Each trait goes with the `NEARBY` variants about its place."""
    X, Y, genotypes = _study(rng, *shape)
    traits = np.arange(len(Y)).repeat(NEARBY)
    chosen = (traits * len(genotypes) // len(Y) + np.arange(len(traits)) % NEARBY) % len(genotypes)
    arrays = [plan.place(array) for array in (X, Y, genotypes, traits, chosen)]

    def layout(columns, *pairs):
        return ga.Scan(columns, terms="scanned", pairs=pairs)

    def answer(pair):
        return reference.scanned_term(Task(), X, Y[traits[pair]], genotypes[chosen[pair]])

    peers = [peer_in(name, "residualising both", scans.many_traits, arrays, stable=True) for name in plan.libraries]
    return Case(len(traits), answer, [our_fit(plan, Task(), *arrays[:2], over=(layout, *arrays[2:]))], peers, arrays)


def sparse_responses(plan, rng, shape):
    """Cells' counts of genes, of which a twentieth are not 0. They are on the host."""
    genes, n, p = shape
    X, dense = designs(rng, (n, p), "centred"), np.where(rng.random((genes, n)) < 0.05, rng.integers(1, 9, n), 0.0)
    Y, library = scipy.sparse.csr_array(dense), Library()
    library.squares = lambda Y: Y.power(2).sum(axis=1)

    def call():
        return (fit := ga.lstsq(X, Y, device=plan.device)).coef, fit.stderr

    peer = Peer.calling("SciPy normal equations", regression.fit, regression.normal, Task(), library, X, Y)
    return Case(genes, each_model(COVARIATES, (X[None], dense)), [our_call(call, 1e-10)], [peer])


def _firth(X, y):
    """Firth's logistic regression, as maximum likelihood with h / 2 more cases and controls in a row of leverage h."""
    coef = np.zeros(X.shape[1])
    for _ in range(500):
        mu = scipy.special.expit(X @ coef)
        weight = mu * (1 - mu)
        leverage = (np.linalg.qr(X * np.sqrt(weight)[:, None])[0] ** 2).sum(axis=1)
        step = np.linalg.solve(X.T * weight * (1 + leverage) @ X, (y - mu + leverage * (0.5 - mu)) @ X)
        coef += step / max(abs(step).max(), 1)
        if abs(step).max() < 1e-10:
            break
    return coef, np.sqrt(np.linalg.inv(X.T * weight @ X).diagonal())


def cases_and_controls(plan, rng, shape):
    variants, people, covariates = shape
    X = designs(rng, (people, covariates), "centred")
    y = 1.0 * (rng.random(people) < scipy.special.expit(X @ np.r_[-2.3, rng.normal(0, 0.2, covariates - 1)]))
    frequencies = np.geomspace(1 / people, 0.5, variants)[rng.permutation(variants)]
    genotypes = np.stack([rng.binomial(2, frequency, people).astype(np.int8) for frequency in frequencies])
    genotypes[~genotypes.any(axis=1), 0] = 1
    separated = ~genotypes[:, y == 1].any(axis=1) | ~genotypes[:, y == 0].any(axis=1)

    def answer(variant):
        design = np.column_stack([X, genotypes[variant]])
        found = _firth(design, y) if separated[variant] else reference.regression(task, design, y)
        return tuple(field[-1:] for field in found)

    task, peers = Task("logit"), []
    arrays = design, response, columns = [plan.place(array) for array in (X, y, genotypes)]
    note = f"one in ten is a case, and {separated.mean():.0%} of the variants are separated and take Firth's penalty."
    if shutil.which("plink2"):
        peers.append(Peer("plink2 --glm", partial(scans.plink2, X, y, genotypes, logistic=True), tolerance=1e-2))
        note += " PLINK works in float32, and starts from .bed files."
    over = partial(ga.Scan, terms="scanned"), columns
    return Case(
        variants, answer, [our_fit(plan, task, design, response, over=over, firth="fallback")], peers, arrays, note
    )


def fixed(plan):
    for name, gaps in [("scan of int8", 0), ("scan of int8, 1% missing", 0.01)]:
        yield plan.row(name, one_trait, (200_000 if plan.gpu else 20_000, 5000, 10), gaps)
    yield plan.row("logistic scan, Firth fallback", cases_and_controls, (20_000 if plan.gpu else 2000, 10_000, 10))
    shape = (1000, 20_000, 2000, 10) if plan.gpu else (300, 5000, 2000, 10)
    yield plan.row("scan of traits", many_traits, shape, shrink=lambda _: (5, 32, 200, 10))


def drawn(plan):
    rng = plan.rng("genetics")

    def draw(cost=1):
        people, covariates = log_uniform(rng, 500, 10_000), log_uniform(rng, 2, 16)
        most = max(4 * plan.size // (people * cost), 8)
        return log_uniform(rng, most // 4, most), people, covariates

    for name, gaps in [("", 0), (", 1% missing", 0.01)]:
        yield plan.row(f"scan, scanned term{name}", one_trait, draw(), gaps)
    yield plan.row("scan, Firth fallback", cases_and_controls, draw(8))
    for name, build in ("traits", many_traits), ("pairs", pairs):
        shape = log_uniform(rng, 20, 200), *draw(4)
        yield plan.row(f"scan of {name}", build, shape, shrink=lambda shape: (5, 32, 200, shape[-1]))
    yield plan.row("lstsq, sparse responses", sparse_responses, draw(2))
