"""From a table of counts to a list of genes. Shapes are genes, samples and columns of the design."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special
import scipy.stats

import gpuaurora as ga
from bench.case import Case, Peer, log_uniform, our_call
from bench.catalogue.common import designs
from bench.peers import edger, regression
from bench.peers.libraries import Library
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


def _from_frames(samples, table, device):
    options = {"family": "negative_binomial", "theta": "pooled", "offset": "offset", "on_status": "ignore"}
    fit = ga.fit("~ batch + arm", samples, response=table, device=device, **options).moderate()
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


def differential_expression(plan, rng, shape, frames=False):
    study = simulate(rng, shape[0], shape[1] // 2)
    arrays = [plan.place(array) for array in study[:3]]
    ours = our_call(partial(recipe, *arrays, plan.device), TOLERANCE)
    if frames:
        samples = pd.DataFrame({"batch": study.X[:, 1], "arm": study.X[:, 2], "offset": study.offset})
        ours = our_call(partial(_from_frames, samples, pd.DataFrame(study.counts), plan.device), TOLERANCE)
    peers = [Peer("edgeR", partial(edger.quasi_likelihood, *study[:3]), tolerance=TOLERANCE)] * edger.is_installed()
    note = "pooled_theta, glm, moderate and fdr. R runs on one thread, and has loaded edgeR and the counts beforehand."
    answer, fields = partial(_fold_change, study), partial(_checked, study)
    return Case(len(study.counts), answer, [ours], peers, arrays, note, estimates=False, fields=fields)


def _empirical_bayes(method, X, Y):
    """Smyth's moderated t tests, with the prior from the moments of the log variances."""
    (coef, inverse, rss), df, special = method(Library(), X, Y), len(X) - X.shape[1], scipy.special
    logs = np.log(rss / 2) - special.digamma(df / 2)
    excess = logs.var(ddof=1) - special.polygamma(1, df / 2)
    half = scipy.optimize.brentq(lambda half: special.polygamma(1, half) - excess, 1e-3, 1e9)
    prior = 2 * np.exp(logs.mean() + special.digamma(half))
    stderr = np.sqrt(np.outer((prior + rss) / (2 * half + df), inverse.diagonal()))
    return coef, stderr, 2 * special.stdtr(min(2 * half + df, df * len(Y)), -abs(coef / stderr))


def moderated(plan, rng, shape):
    genes, n, p = shape
    X, Y = designs(rng, (n, p), "centred"), rng.standard_normal((genes, n)) / rng.gamma(3, 1, (genes, 1)) ** 0.5
    arrays, wanted = (plan.place(X), plan.place(Y)), _empirical_bayes(regression.qr, X, Y)

    def call():
        return (fit := ga.lstsq(*arrays, device=plan.device).moderate()).coef, fit.stderr, fit.pvalue

    peers = [Peer.calling("NumPy normal equations", _empirical_bayes, regression.normal, X, Y)]
    return Case(genes, lambda gene: [field[gene] for field in wanted], [our_call(call, 1e-7)], peers, arrays)


def adjusted(plan, rng, shape):
    pvalues = rng.random(shape[0]) ** 2
    placed, peer = plan.place(pvalues), lambda: (scipy.stats.false_discovery_control(pvalues),)
    (wanted,), peers = peer(), [Peer.calling("SciPy", peer, stable=True)]
    ours = our_call(lambda: (ga.fdr(placed),), 1e-12)
    return Case(len(wanted), lambda test: (wanted[test],), [ours], peers, [placed], estimates=False)


def _fewer_genes(shape):
    return 1000, *shape[1:]


def fixed(plan):
    for samples in (6, 24):
        yield plan.row("genes", differential_expression, (20_000, samples, 3), shrink=_fewer_genes)


def drawn(plan):
    rng, row = plan.rng("genes"), partial(plan.row, shrink=_fewer_genes)
    for name, frames in ("genes, counts", False), ("genes, counts in frames", True):
        yield row(
            name, differential_expression, (log_uniform(rng, 3000, 10_000), 2 * log_uniform(rng, 3, 12), 3), frames
        )
    p = log_uniform(rng, 2, 6)
    yield row("genes, moderate", moderated, (log_uniform(rng, 5000, 60_000), log_uniform(rng, p + 3, 100), p))
    yield row("genes, fdr", adjusted, (log_uniform(rng, 10_000, plan.size // 4),))
