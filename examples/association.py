"""Test every genetic variant against a disease, given the covariates, and draw the Manhattan plot.

    python examples/association.py [variants] [--plot manhattan.png]

The genotypes are simulated, so the causal variants are known. They stay in int8, with -1 for a failed call. Some
are so rare that only cases or only controls carry them, and Firth's penalty gives those an estimate and a test.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import chi2

import gpuaurora as ga

PEOPLE, CAUSAL, CHROMOSOMES = 2000, 6, 22
MISSING = -1
GENOME_WIDE = 5e-8


def simulate(variants, rng):
    """Return the people, their genotypes (variants, people), and the places of the causal variants."""
    ancestry = rng.integers(2, size=PEOPLE)
    people = pd.DataFrame({"age": rng.uniform(40, 70, PEOPLE), "ancestry": ancestry}).rename("person{}".format)
    is_rare = rng.random(variants) < 0.2
    frequencies = rng.uniform(0.2, 0.4, (variants, 2)) * np.where(is_rare, 0.004, 1)[:, None]
    genotypes = np.empty((variants, PEOPLE), np.int8)
    draws = rng.random((2, PEOPLE))  # one for each of a person's two copies
    for row, frequency in zip(genotypes, frequencies, strict=True):
        fresh = rng.random((2, PEOPLE)) < 0.06  # the others carry over, which links a variant to its neighbours
        draws[fresh] = rng.random(fresh.sum())
        row[:] = (draws < frequency[ancestry]).sum(axis=0)
    causal = rng.choice(np.flatnonzero(~is_rare), CAUSAL, replace=False)
    risk = 0.03 * people.age + 0.5 * ancestry + rng.uniform(0.5, 0.8, CAUSAL) @ genotypes[causal]
    people["case"] = rng.logistic(size=PEOPLE) < risk - risk.mean() - 1
    genotypes.flat[rng.integers(genotypes.size, size=genotypes.size // 200)] = MISSING
    names = pd.Index([f"rs{number}" for number in range(variants)], name="variant")
    return people, pd.DataFrame(genotypes, names, people.index), causal


def manhattan(height, causal, path):
    figure, axes = plt.subplots(figsize=(11, 4.5), layout="constrained")
    lengths = np.linspace(5, 1, CHROMOSOMES)
    ends = (len(height) * lengths.cumsum() / lengths.sum()).astype(int)
    chromosomes = np.split(np.arange(len(height)), ends[:-1])
    for number, places in enumerate(chromosomes):
        axes.scatter(places, height[places], s=6, linewidths=0, color=("#2166ac", "#92c5de")[number % 2])
    axes.scatter(causal, height[causal], s=60, facecolors="none", edgecolors="#b2182b", label="Truly causal")
    axes.axhline(-np.log10(GENOME_WIDE), color="0.3", linewidth=0.8, linestyle="--", label=f"p = {GENOME_WIDE:g}")
    axes.set_xticks(ends - np.diff(ends, prepend=0) / 2, range(1, CHROMOSOMES + 1), size=8)
    axes.set(xlabel="Chromosome", ylabel="-log₁₀ p", xlim=(0, len(height)), ylim=(0, None))
    axes.set_title(f"{len(height):,} variants in {PEOPLE:,} people (simulated data)", loc="left")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("variants", nargs="?", type=int, default=5_000, help="how many variants to simulate")
    parser.add_argument("--plot", default="manhattan.png", help="where to save the plot")
    arguments = parser.parse_args()
    people, genotypes, causal = simulate(arguments.variants, np.random.default_rng(0))

    # Each variant drops its own failed calls; none is imputed. One that nobody carries has a status and no test.
    start = time.perf_counter()
    over = ga.Scan(genotypes, missing=MISSING, terms="scanned")
    fit = ga.fit("case ~ age + ancestry", people, over=over, family="binomial", firth="fallback", on_status="ignore")
    height = -fit.log10_pvalue[:, -1]
    seconds = time.perf_counter() - start
    table = fit.to_frame().set_index("variant")
    print(table.nsmallest(10, "log10_pvalue")[["coef", "stderr", "pvalue", "nobs"]])
    print(f"\n{len(fit):,} variants took {seconds:.2f} s on {fit.device}; {fit.firth.sum():,} needed Firth's penalty.")

    found = height > -np.log10(GENOME_WIDE)
    print(f"{found.sum()} pass p = {GENOME_WIDE:g}, among them {found[causal].sum()} of the {CAUSAL} causal ones.")
    print(f"The genomic inflation factor is {(table.statistic**2).median() / chi2.median(1):.2f}.")

    manhattan(height, causal, arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
