"""Fit a four-parameter dose-response curve to each of 100,000 simulated compounds, in one call.

    python examples/dose_response.py [compounds] [plot.png]

Uses the GPU if there is a usable one, else the CPU. The loss and its gradient are the same code on both.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

import gpuaurora as ga
from gpuaurora.optimization import lbfgs

LOG_DOSES = np.linspace(-9, -4, 16)  # log10 of the molar concentration
NOISE = 0.04
# Without a weak prior, a curve that is steeper than the doses can resolve has no finite best slope.
PRIOR_MEAN, PRIOR_SD = np.array([0, 1, -6.5, 0]), np.array([1, 1, 3, 1.0])


def curve(params, log_doses):
    """Hill's curve, and the share of the way up it. A row of `params` is the bottom, top, log10 EC50 and log slope."""
    bottom, top, log_ec50, log_slope = params.T[..., None]
    share = 1 / (1 + np.exp(np.log(10) * np.exp(log_slope) * (log_ec50 - log_doses)))
    return bottom + (top - bottom) * share, share


def loss(params, log_doses, responses, mean, sd):
    """One value for each compound: the negative log posterior."""
    residuals = (curve(params, log_doses)[0] - responses) / NOISE
    return ((residuals**2).sum(1) + (((params - mean) / sd) ** 2).sum(1)) / 2


def gradient(params, log_doses, responses, mean, sd):
    bottom, top, log_ec50, log_slope = params.T[..., None]
    fitted, share = curve(params, log_doses)
    pull = (fitted - responses) / NOISE**2
    along = pull * (top - bottom) * share * (1 - share) * np.log(10) * np.exp(log_slope)
    parts = pull * (1 - share), pull * share, -along, along * (log_doses - log_ec50)
    return np.stack([part.sum(1) for part in parts], 1) + (params - mean) / sd**2


def simulate(compounds):
    rng = np.random.default_rng(0)
    truth = rng.normal([0, 1, -6.5, 0], [0.05, 0.15, 0.6, 0.3], (compounds, 4))
    return truth, rng.normal(curve(truth, LOG_DOSES)[0], NOISE)


def plot(truth, responses, estimates, path):
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"})
    figure, (curves, errors) = plt.subplots(1, 2, figsize=(11, 4.6), width_ratios=[5, 4], layout="constrained")
    fine = np.linspace(LOG_DOSES[0], LOG_DOSES[-1], 200)
    shown = np.argsort(estimates[:, 2])[(len(truth) * np.array([0.02, 0.25, 0.75, 0.98])).astype(int)]
    for i, colour in zip(shown, ("#b2182b", "#e08214", "#1b7837", "#2166ac"), strict=True):
        curves.plot(LOG_DOSES, responses[i], ".", color=colour)
        label = f"EC50 {10 ** (estimates[i, 2] + 9):,.0f} nM"
        curves.plot(fine, curve(estimates[i : i + 1], fine)[0][0], color=colour, label=label)
    curves.set(title="Four of the fitted curves", xlabel="log10 dose (M)", ylabel="Response")
    curves.legend(frameon=False)
    cells = errors.hexbin(truth[:, 2], estimates[:, 2], gridsize=70, bins="log", cmap="viridis", linewidths=0)
    errors.set(title=f"Potency of all {len(truth):,}", xlabel="True log10 EC50", ylabel="Fitted log10 EC50")
    figure.colorbar(cells, label="Compounds")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("compounds", nargs="?", type=int, default=100_000)
    parser.add_argument("plot", nargs="?", default="dose_response.png", help="where to save the plot")
    options = parser.parse_args()

    on_gpu = "cuda:0" in ga.devices()
    if on_gpu:
        from cupy import asarray, asnumpy
    else:
        asarray = asnumpy = np.asarray

    truth, responses = simulate(options.compounds)
    data = tuple(map(asarray, (LOG_DOSES, responses, PRIOR_MEAN, PRIOR_SD)))
    start = asarray(np.tile(PRIOR_MEAN, (len(truth), 1)))
    began = time.perf_counter()
    result = lbfgs(loss, start, args=data, grad_fn=gradient)
    estimates, seconds = asnumpy(result.x), time.perf_counter() - began

    print(f"{int(result.success.sum()):,} of {len(truth):,} curves converged, on {'cuda' if on_gpu else 'cpu'}.")
    print(f"That took {result.nfev} calls of the loss and {seconds:.1f} s, any compilation included.")
    print(f"The median error in log10 EC50 is {np.median(abs(estimates[:, 2] - truth[:, 2])):.3f}.")
    plot(truth, responses, estimates, options.plot)
    print(f"Saved the plot to {options.plot}")


if __name__ == "__main__":
    main()
