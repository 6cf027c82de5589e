"""From a table of counts to a list of genes. Shapes are genes, samples and columns of the design."""

from functools import partial
from typing import NamedTuple

import numpy as np

import gpuaurora as ga
from bench.case import Case, Peer, our_call
from bench.peers import edger
from bench.run import WrongAnswerError

TOLERANCE = 0.05  # of a fold change, which depends a little on each side's estimate of theta


class Study(NamedTuple):
    X: np.ndarray  # an intercept, a batch and the arm
    counts: np.ndarray
    offset: np.ndarray
    effect: np.ndarray  # the true log fold change, which is 0 for nine genes in ten
    alpha: np.ndarray  # the true 1 / theta


def simulate(rng, genes, per_arm, trend=(0.04, 1.0), scatter=0.35, level=4.5, least=10):
    """Genes with `least` reads in `per_arm` samples. Alpha is log-normal about ``trend[0] + trend[1] / mean``."""
    arm, batch = np.repeat([0, 1], per_arm), np.tile(np.arange(per_arm) % 2, 2)
    X, drawn = np.column_stack([np.ones(2 * per_arm), batch, arm]), 2 * genes
    offset, mean = rng.normal(16, 0.25, 2 * per_arm), rng.lognormal(level, 1.6, drawn)
    alpha = (trend[0] + trend[1] / mean) * rng.lognormal(0, scatter, drawn)
    effect = (rng.random(drawn) < 0.1) * rng.choice([-1, 1], drawn) * rng.uniform(0.5, 1.6, drawn)
    eta = offset - 16 + np.outer(effect, arm - 0.5) + np.outer(rng.normal(0, 0.4, drawn), batch - 0.5)
    counts = rng.poisson(rng.gamma(1 / alpha[:, None], (alpha * mean)[:, None] * np.exp(eta)))
    kept = np.flatnonzero((counts >= least).sum(axis=1) >= per_arm)[:genes]
    return Study(X, counts[kept], offset, effect[kept], alpha[kept])


def recipe(X, counts, offset, device=None):
    """Each gene's last coefficient and adjusted p-value."""
    family = ga.families.NegativeBinomial(ga.pooled_theta(X, counts, offset=offset, device=device))
    fit = ga.glm(X, counts, family, offset=offset, dispersion="estimate", on_status="ignore", device=device).moderate()
    return fit.coef[:, -1], ga.fdr(fit.pvalue[:, -1])


def _fold_change(study, gene):
    """By Fisher scoring, at the mean true alpha of the genes that are nearest in mean count."""
    X, y, means = study.X, study.counts[gene], np.log(study.counts.mean(axis=1))
    alpha = study.alpha[np.argsort(abs(means - means[gene]))[:100]].mean()
    coef = np.linalg.lstsq(X, np.log(y + 0.5) - study.offset)[0]
    for _ in range(30):
        mu = np.exp(X @ coef + study.offset)
        coef += np.linalg.solve((X.T * (mu / (1 + alpha * mu))) @ X, X.T @ ((y - mu) / (1 + alpha * mu)))
    return (np.exp(coef[-1:]),)


def _checked(study, answer):
    """The fold changes, once the list of genes is seen to have most of the true ones and few others."""
    coef, adjusted = (np.array(field.tolist()) for field in answer)
    hits, true = adjusted < 0.05, study.effect != 0
    if (hits & true).sum() < 0.6 * true.sum() or (hits & ~true).sum() > 0.075 * hits.sum() + 5:
        raise WrongAnswerError(
            f"it finds {(hits & true).sum()} of {true.sum()} genes, and {(hits & ~true).sum()} others"
        )
    return (np.exp(coef)[:, None],)


def differential_expression(plan, rng, shape):
    study = simulate(rng, shape[0], shape[1] // 2)
    arrays = [plan.place(array) for array in study[:3]]
    ours = our_call(partial(recipe, *arrays, plan.device), TOLERANCE)
    peers = [Peer("edgeR", partial(edger.quasi_likelihood, *study[:3]), tolerance=TOLERANCE)] * edger.is_installed()
    note = "pooled_theta, glm, moderate and fdr. R runs on one thread, and has loaded edgeR and the counts beforehand."
    answer, fields = partial(_fold_change, study), partial(_checked, study)
    return Case(len(study.counts), answer, [ours], peers, arrays, note, estimates=False, fields=fields)


def fixed(plan):
    for samples in (6, 24):
        shape = 20_000, samples, 3
        yield plan.row("genes", differential_expression, shape, shrink=lambda shape: (1000, *shape[1:]))
