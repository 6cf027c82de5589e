"""Find the genes that respond to a drug, from three samples an arm, and draw the volcano plot.

    python examples/genes.py [genes] [--plot volcano.png]

The counts are simulated, so the discoveries can be checked against the truth. Six samples say little about one gene's
variance, so theta is pooled over the genes and the dispersions are moderated. docs/genes.md explains each step.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpuaurora as ga

FALSE_DISCOVERY_RATE = 0.05


def simulate(genes, rng):
    """Return the samples, the counts (genes, samples) and each gene's true effect. Most effects are rises."""
    samples = pd.DataFrame({"donor": list("abcabc"), "arm": ["control"] * 3 + ["drug"] * 3})
    samples.index = samples.arm + "_" + samples.donor
    names = pd.Index([f"gene{number}" for number in range(genes)], name="gene")
    effect = np.where(rng.random(genes) < 0.1, rng.normal(0.5, 1.2, genes), 0)
    level, depth = rng.normal(4.5, 1.8, (genes, 1)), rng.normal(0, 0.3, 6)
    mu = np.exp(level + depth + np.tile(rng.normal(0, 0.2, (genes, 3)), 2) + np.outer(effect, samples.arm == "drug"))
    theta = rng.lognormal(0, 0.4, (genes, 1)) / (0.03 + np.exp(-level))  # genes with few reads vary most
    counts = pd.DataFrame(rng.negative_binomial(theta, theta / (theta + mu)), names, samples.index)
    return samples, counts, pd.Series(effect, names)


def log_size_factors(counts):
    """The median of ratios, over the half of the genes that vary least. Column totals would follow the effects."""
    logs = np.log(counts[(counts > 0).all(axis=1)])
    ratios = logs.sub(logs.mean(axis=1), axis=0)
    spread = (ratios - ratios.median()).std(axis=1)
    return ratios[spread <= spread.median()].median()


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
    axes.set(xlabel="log₂ fold change, drug over control", ylabel="-log₁₀ p, likelihood-ratio test")
    axes.set_title(f"{len(pvalue):,} genes in 3 samples an arm (simulated data)", loc="left")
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
    samples, counts, effect = simulate(arguments.genes, np.random.default_rng(0))
    counts = counts[(counts >= 10).sum(axis=1) >= 3]
    samples["log_size"] = log_size_factors(counts)

    # A gene with no reads in one arm has no finite estimate. That is expected, and `lr_test` still tests it.
    start = time.perf_counter()
    model = {"response": counts, "family": "negative_binomial", "offset": "log_size", "on_status": "ignore"}
    fit = ga.fit("~ donor + arm", samples, theta="pooled", **model).moderate()
    pvalue = ga.lr_test(fit, ga.fit("~ donor", samples, theta=fit.theta, **model)).pvalue
    seconds = time.perf_counter() - start

    table = fit.to_frame().query("term == 'arm[T.drug]'").set_index("gene")
    table = table.assign(log2_fold_change=table.coef / np.log(2), pvalue=pvalue, fdr=ga.fdr(pvalue))
    hits = table[table.fdr < FALSE_DISCOVERY_RATE]
    print(hits.nsmallest(10, "pvalue")[["log2_fold_change", "pvalue", "fdr"]])
    print(f"\nTesting {len(counts):,} simulated genes took {seconds:.2f} s on {fit.device}.")
    print(f"{len(hits):,} pass a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}.")
    print(f"{(effect[hits.index] == 0).sum():,} of them have no true effect.")

    finite = table[table.status == "OK"]
    volcano(finite.log2_fold_change, finite.pvalue, finite.fdr < FALSE_DISCOVERY_RATE, arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
