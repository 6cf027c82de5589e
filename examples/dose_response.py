"""Fit a four-parameter dose-response curve to each of 100,000 simulated compounds, in one call.

    python examples/dose_response.py [compounds] [plot.png]

Uses the GPU if that should be quicker, else the CPU.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

import gpuaurora as ga

LOG_DOSES = np.linspace(-9, -4, 16)  # log10 of the molar concentration
NOISE = 0.05
# A curve that is steeper than the doses can resolve has no finite best slope, so the slope is bounded.
BOUNDS = [-np.inf, -np.inf, -10, 0.2], [np.inf, np.inf, -3, 5]


def hill(log_dose, bottom, top, log_ec50, slope):
    return bottom + (top - bottom) / (1 + 10 ** (slope * (log_ec50 - log_dose)))


def simulate(compounds):
    rng = np.random.default_rng(0)
    truth = rng.normal([0, 1, -6.5, 1.2], [0.05, 0.15, 0.6, 0.2], (compounds, 4))
    return truth, rng.normal(hill(LOG_DOSES, *truth.T[..., None]), NOISE)


def plot(truth, responses, fit, path):
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"})
    figure, (curves, errors) = plt.subplots(1, 2, figsize=(11, 4.6), width_ratios=[5, 4], layout="constrained")
    fine = np.linspace(LOG_DOSES[0], LOG_DOSES[-1], 200)
    shown = np.argsort(fit.coef[:, 2])[(len(truth) * np.array([0.03, 0.5, 0.97])).astype(int)]
    for i, colour in zip(shown, ("#b2182b", "#1b7837", "#2166ac"), strict=True):
        ec50, (low, high) = 10 ** (fit.coef[i, 2] + 9), 10 ** (fit[i].conf_int()[2] + 9)
        curves.plot(LOG_DOSES, responses[i], ".", color=colour)
        curves.plot(fine, fit[i].predict(fine), color=colour, label=f"{ec50:,.0f} nM ({low:,.0f} to {high:,.0f})")
        curves.fill_between(fine, *fit[i].predict_interval(fine), color=colour, alpha=0.2, linewidth=0)
    curves.set(title="Three of the curves, with 95% intervals", xlabel="log10 dose (M)", ylabel="Response")
    figure.legend(title="EC50", alignment="left", frameon=False, loc="outside lower left", ncols=3)
    cells = errors.hexbin(truth[:, 2], fit.coef[:, 2], gridsize=70, bins="log", cmap="viridis", linewidths=0)
    errors.set(title=f"Potency of all {len(truth):,}", xlabel="True log10 EC50", ylabel="Fitted log10 EC50")
    figure.colorbar(cells, label="Compounds")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("compounds", nargs="?", type=int, default=100_000)
    parser.add_argument("plot", nargs="?", default="dose_response.png", help="where to save the plot")
    options = parser.parse_args()

    truth, responses = simulate(options.compounds)
    began = time.perf_counter()
    fit = ga.curve_fit(hill, LOG_DOSES, responses, [0, 1, -6.5, 1], bounds=BOUNDS)
    seconds = time.perf_counter() - began

    low, high = fit.conf_int()[:, 2].T
    print(fit.summary())
    print(f"\nThat took {seconds:.1f} s, any compilation included. {fit.at_bound.any(axis=1).sum():,} are at a bound.")
    print(f"{((low < truth[:, 2]) & (truth[:, 2] < high)).mean():.1%} of the 95% intervals hold the true EC50.")
    plot(truth, responses, fit, options.plot)
    print(f"Saved the plot to {options.plot}")


if __name__ == "__main__":
    main()
