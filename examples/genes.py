"""Find the genes that respond to a treatment: a negative binomial model for each, and a likelihood-ratio test.

    python examples/genes.py [genes] [--plot volcano.png]

The counts are simulated, so the truth is known and the discoveries can be checked against it. Each gene's theta is
estimated, so the test is an F test, which keeps its level with as few as two samples in an arm.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import false_discovery_control

import gpuaurora as ga

SAMPLES = 100
FALSE_DISCOVERY_RATE = 0.05


def simulate(genes, rng):
    """Return the design [1, batch, age, treated], log library sizes, counts (genes, samples) and the true effects."""
    sample = np.arange(SAMPLES)
    X = np.column_stack([np.ones(SAMPLES), sample % 2, rng.standard_normal(SAMPLES), sample >= SAMPLES // 2])
    log_library_size = rng.normal(np.log(2e7), 0.3, SAMPLES)

    effect = np.where(rng.random(genes) < 0.1, rng.normal(0, 0.6, genes), 0)
    log_share = rng.normal(np.log(3e-6), 1.3, genes)
    coef = np.column_stack([log_share, rng.normal(0, 0.2, genes), rng.normal(0, 0.1, genes), effect])
    mu = np.exp(coef @ X.T + log_library_size)
    theta = rng.lognormal(np.log(5), 0.5, (genes, 1))
    return X, log_library_size, rng.negative_binomial(theta, theta / (theta + mu)), effect


def volcano(log2_fold_change, pvalue, found, path):
    figure, axes = plt.subplots(figsize=(7, 5.5), layout="constrained")
    height = -np.log10(np.maximum(pvalue, np.finfo(float).tiny))
    for name, chosen, colour in [
        ("Not significant", ~found, "0.7"),
        ("Down", found & (log2_fold_change < 0), "#2166ac"),
        ("Up", found & (log2_fold_change > 0), "#b2182b"),
    ]:
        label = f"{name} ({chosen.sum():,})"
        axes.scatter(log2_fold_change[chosen], height[chosen], s=7, color=colour, alpha=0.6, linewidths=0, label=label)
    axes.set(xlabel="log₂ fold change, treated over control", ylabel="-log₁₀ p, likelihood-ratio test")
    axes.set_title(f"{len(pvalue):,} genes in {SAMPLES} samples (simulated data)", loc="left")
    axes.legend(
        title=f"False discovery rate {FALSE_DISCOVERY_RATE:.0%}", frameon=False, markerscale=2.5, loc="upper center"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("genes", nargs="?", type=int, default=20_000, help="how many genes to simulate")
    parser.add_argument("--plot", default="volcano.png", help="where to save the plot")
    arguments = parser.parse_args()
    X, offset, counts, effect = simulate(arguments.genes, np.random.default_rng(0))

    # A gene with almost no reads may have no finite estimate, so we read `status` in place of the warning.
    start = time.perf_counter()
    full = ga.glm(X, counts, "negative_binomial", offset=offset, on_status="ignore")
    reduced = ga.glm(X[:, :-1], counts, "negative_binomial", offset=offset, on_status="ignore")
    pvalue = ga.lr_test(full, reduced).pvalue
    seconds = time.perf_counter() - start
    print(full.summary())
    print(f"\nTwo fits and a test for each of {len(counts):,} simulated genes took {seconds:.2f} s on {full.device}.")

    usable = ~np.isnan(pvalue)  # the test holds for a gene that is silent in one arm, too
    found = false_discovery_control(pvalue[usable]) < FALSE_DISCOVERY_RATE
    print(
        f"{found.sum():,} of {usable.sum():,} tested genes pass a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}."
    )
    print(f"{(effect[usable][found] == 0).sum():,} of them have no true effect.")

    finite = full.status[usable] == ga.Status.OK
    volcano(full.coef[usable, -1][finite] / np.log(2), pvalue[usable][finite], found[finite], arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
