import numpy as np
import pytest
import scipy.sparse
from scipy import optimize, stats

import gpuaurora as ga
from bench import run
from bench.case import Plan
from bench.catalogue import genes
from tests.checks import assert_close
from tests.pooling.studies import few_counts, load, without_estimates


@pytest.mark.parametrize("per_arm", [3, 6, 12])
def test_the_recipe_finds_what_edger_finds(per_arm):
    study = load(f"edger_{per_arm}")
    ratio = np.log(ga.pooled_theta(study.X, study.counts, offset=study.offset, device="cpu") / study.theta)
    assert abs(np.median(ratio)) < 0.02
    assert np.quantile(abs(ratio), 0.9) < 0.15
    ours, theirs = genes.recipe(study.X, study.counts, study.offset, "cpu")[1] < 0.05, ga.fdr(study.pvalue) < 0.05
    assert (ours & theirs & study.true).sum() >= 0.97 * (theirs & study.true).sum() > 100


@pytest.mark.parametrize("per_arm", [3, 6, 12])
def test_the_recipe_holds_its_false_discovery_rate(per_arm):
    study = genes.simulate(np.random.default_rng([7, per_arm]), 15_000, per_arm)
    hits = genes.recipe(*study[:3], "cpu")[1] < 0.05
    assert hits.sum() > 1000
    assert (study.effect[hits] == 0).mean() <= 0.075


@pytest.mark.parametrize("least", [0, 10])
def test_the_recipe_holds_its_false_discovery_rate_on_noisy_low_counts(least):
    """A prior from all the genes, as limma takes it, makes 13% and 9% of such discoveries false."""
    study = genes.simulate(np.random.default_rng(least), 25_000, 3, (0.1, 2), 0.6, level=3, least=least)
    hits = genes.recipe(*study[:3], "cpu")[1] < 0.05
    assert hits.sum() > 400
    assert (study.effect[hits] == 0).mean() <= 0.075


@pytest.mark.parametrize(("mean", "theta"), [(8, 0.3), (8, 4), (300, 1), (300, 30), (1e5, 700)])
def test_genes_of_one_mean_get_the_peak_of_their_adjusted_likelihood(mean, theta):
    """Three groups of two samples, whose means are known in closed form. Equal totals make the genes one bin."""
    rng, X = np.random.default_rng(0), np.eye(3).repeat(2, axis=0)
    shares, weights = rng.dirichlet([theta] * 6, 60), np.repeat([1.0, 2.0, 1.0], 2)
    pairs = np.stack(
        [
            rng.multinomial(2 * mean, shares[:, at : at + 2] / shares[:, at : at + 2].sum(1)[:, None])
            for at in (0, 2, 4)
        ],
        1,
    )
    counts = pairs.reshape(-1, 6)

    def loss(log_theta):
        size = np.exp(log_theta)
        loglik = (weights * stats.nbinom.logpmf(counts, size, size / (size + mean))).sum()
        return len(counts) * 1.5 * np.log(mean / (1 + mean / size)) - loglik

    want = np.exp(optimize.minimize_scalar(loss, bounds=(-4, 8), method="bounded").x)
    got = ga.pooled_theta(X, counts, weights=weights)
    assert_close(got, want, 0.06)


def test_genes_without_an_estimate_move_no_theta(gpu):
    X, counts, offset = few_counts()
    alone = ga.pooled_theta(X, counts, offset=offset, device="numpy")
    every = np.vstack([without_estimates(), [1, 1, 0, 0, 1, 1], counts])
    theta = gpu.get(ga.pooled_theta(gpu.put(X), gpu.put(every), offset=gpu.put(offset)))
    assert_close(theta[6:], alone, 1e-9)
    assert_close(theta[[0, 1, 5]], alone[counts.mean(axis=1).argmin()], 1e-9)
    assert alone.min() <= theta[2] <= alone.max()
    assert np.isnan(theta[3:5]).all()


def test_order_shape_storage_aliased_columns_and_unused_rows_change_nothing():
    X, counts, offset = few_counts(90)
    want, order = ga.pooled_theta(X, counts, offset=offset), np.random.default_rng(0).permutation(90).reshape(3, 30)
    assert_close(ga.pooled_theta(X, counts[order], offset=offset - 16), want[order], 1e-9)
    assert_close(ga.pooled_theta(X, scipy.sparse.csc_array(counts), offset=offset), want, 1e-9)
    assert_close(ga.pooled_theta(X[:, [0, 1, 1, 2]], counts, offset=offset), want, 1e-9)
    more = [0, 1, 2, 3, 4, 5, 0]
    X, counts, options = X[more], counts[:, more], {"offset": offset[more]}
    counts[:, -1] = np.nan
    assert_close(ga.pooled_theta(X, counts, weights=np.arange(7) < 6, **options), want, 1e-9)
    assert_close(ga.pooled_theta(X, counts, nan_policy="omit", **options), want, 1e-9)


def test_poisson_counts_get_a_large_finite_theta():
    X, _, offset = few_counts()
    theta = ga.pooled_theta(X, np.random.default_rng(0).poisson(np.exp(offset - 8), (300, 6)) * 1.0, offset=offset)
    assert ((theta > 1000) & (theta < np.inf)).all()


def test_too_little_to_pool_and_bad_shapes_are_refused():
    X, counts, offset = few_counts()
    for given in (counts[0], counts[:2], counts[:0], 0 * counts, -counts):
        with pytest.raises(ValueError, match="needs at least 3 models"):
            ga.pooled_theta(X, given, offset=offset)
    with pytest.raises(ValueError, match="the design needs replicates"):
        ga.pooled_theta(X[[0, 1, 3]], counts[:, [0, 1, 3]], offset=offset[:3])
    with pytest.raises(ValueError, match=r"pass counts\.T"):
        ga.pooled_theta(X, counts.T)


def test_the_benchmark_checks_the_list_of_genes():
    case = next(genes.fixed(Plan(seed=1, gpu=False, size=0, small=True))).build()
    assert run.measure(case.ours[0], case, gpu=False, timed=False)["failure"] is None
    coef, adjusted = case.ours[0].prepare()()
    for wrong in (adjusted / 10, adjusted * np.nan):
        with pytest.raises(run.WrongAnswerError):
            case.fields((coef, wrong))
