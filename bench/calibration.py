"""How often the negative binomial's tests reject genes that have no effect: ``python -m bench.calibration``."""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
from scipy.stats import false_discovery_control

import gpuaurora as ga

LEVEL = 0.05


class Cell(NamedTuple):
    arms: tuple[int, int]
    mean: float
    theta: float
    batch: bool  # whether the design has a term for two batches, which alternate


def grid(arms, means, thetas):
    return [Cell(*cell) for cell in itertools.product(arms, means, thetas, (False, True))]


def rows():
    """The table's rows: a title, and the cells over which it gives the range."""
    means, thetas, small = (5, 20, 200, 5000), (2, 10, 100), [(3, 3), (10, 10)]
    for size in 2, 3, 4, 5, 10, 30:
        yield f"{size} v {size}", grid([(size, size)], means, thetas)
    yield "theta 0.5", grid([*small, (30, 30)], (5, 200), [0.5])
    yield "2 v 10 and 5 v 30", grid([(2, 10), (5, 30)], (5, 200), (2, 10))
    yield "mean 1", grid([*small, (30, 30)], [1], (2, 10))
    yield "mean 0.05", grid([*small, (30, 30)], [0.05], (2, 10))


def pvalues(cell, genes, seed=0, **options):
    """Of the Wald and the likelihood-ratio test of the arm. Library sizes vary by 20%, and so do batches."""
    rng, n = np.random.default_rng([seed, *cell.arms, round(100 * cell.mean), round(100 * cell.theta)]), sum(cell.arms)
    sample = np.arange(n)
    X = np.column_stack([np.ones(n), *[sample % 2] * cell.batch, sample >= cell.arms[0]])
    offset = rng.normal(0, 0.2, n)
    mu = cell.mean * np.exp(offset + cell.batch * rng.normal(0, 0.2, (genes, 1)) * (sample % 2 - 0.5))
    counts = rng.negative_binomial(cell.theta, cell.theta / (cell.theta + mu), (genes, n))
    options |= {"offset": offset, "on_status": "ignore", "keep": ("pvalue", "loglik", "rank", "nobs")}
    full, reduced = (ga.glm(design, counts, "negative_binomial", **options) for design in (X, X[:, :-1]))
    return full.pvalue[:, -1], ga.lr_test(full, reduced).pvalue


def errors(pvalue):
    """The share of the tested genes that are rejected, and the discoveries by Benjamini and Hochberg's rule."""
    tested = pvalue[~np.isnan(pvalue)]
    return np.mean(tested < LEVEL), np.sum(false_discovery_control(tested) < LEVEL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--genes", type=int, default=20_000, help="in each cell")
    parser.add_argument("--dispersion", type=float, help="1 gives the tests of MASS::glm.nb")
    arguments = parser.parse_args()
    print("| Samples | Cells | Wald rejects | `lr_test` rejects | Most discoveries: Wald | `lr_test` |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, cells in rows():
        found = np.array([[*map(errors, pvalues(c, arguments.genes, dispersion=arguments.dispersion))] for c in cells])
        ranges = [f"{rates.min():.1%} to {rates.max():.1%}" for rates in found[..., 0].T]
        most = [f"{count:,.0f}" for count in found[..., 1].max(axis=0)]
        print(f"| {' | '.join([title, str(len(cells)), *ranges, *most])} |", flush=True)


if __name__ == "__main__":
    main()
