"""Fill the gaps in every country's fertility rate with a P-spline of its own, in one call.

    python examples/gap_filling.py [plot.png]

The data are the World Bank's World Development Indicators, as shipped with statsmodels.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from fertility import load

import gpuaurora as ga

PANELS = 4
FEWEST_YEARS = 8


def smooth(years, rates):
    # On the log scale, a filled rate cannot be negative. Countries with too few years are expected, so we read
    # `status` in place of the FitWarning that they would cause.
    return ga.smooth(years, np.log(rates), n_basis=16, min_rows=FEWEST_YEARS, on_status="ignore")


def check_on_hidden_years(years, rates):
    """Hide five years of each complete series, and compare the spline's guesses with straight lines."""
    complete = rates[~np.isnan(rates).any(axis=1)]
    starts = np.random.default_rng(0).integers(3, len(years) - 8, (len(complete), 1))
    hidden = (np.arange(len(years)) >= starts) & (np.arange(len(years)) < starts + 5)
    spline = np.exp(smooth(years, np.where(hidden, np.nan, complete)).fitted)
    lines = np.array([np.interp(years, years[~gap], row[~gap]) for row, gap in zip(complete, hidden, strict=True)])
    print(f"With five years hidden in each of {len(complete)} complete series, the mean error in births per woman is")
    for name, guess in ("the spline", spline), ("a straight line across the gap", lines):
        print(f"  {np.abs(guess - complete)[hidden].mean():.3f} for {name}")


def plot(names, years, rates, fit, path):
    seen = ~np.isnan(rates)
    within = np.maximum.accumulate(seen, axis=1) & np.maximum.accumulate(seen[:, ::-1], axis=1)[:, ::-1]
    inner_gaps = (within & ~seen).sum(axis=1) * (fit.status == ga.Status.OK)

    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"})
    figure, panels = plt.subplots(2, PANELS // 2, figsize=(10, 6), layout="constrained")
    for panel, i in zip(panels.flat, np.argsort(-inner_gaps, kind="stable"), strict=False):
        grid = np.linspace(*years[seen[i]][[0, -1]], 200)
        middle, margin = fit[i].predict(grid), 1.96 * fit[i].stderr(grid)
        panel.fill_between(grid, np.exp(middle - margin), np.exp(middle + margin), color="#c6dbef", linewidth=0)
        panel.plot(grid, np.exp(middle), color="#2166ac")
        panel.plot(years, rates[i], ".", color="0.15", markersize=5)
        panel.set(title=f"{names[i]} (edf {fit.edf[i]:.1f})")
        panel.locator_params(axis="x", nbins=5, integer=True)
    figure.suptitle("The series with the most gaps: data, spline and 95% band", x=0.01, ha="left")
    figure.supylabel("Births per woman", size=10)
    figure.supxlabel("Data: The World Bank, World Development Indicators", x=0.01, ha="left", size=8, color="0.4")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", nargs="?", default="gap_filling.png", help="where to save the plot")
    path = parser.parse_args().plot

    names, years, rates = load()
    reported = ~np.isnan(rates).all(axis=0)  # the table ends with years that nobody has reported
    years, rates = years[reported], rates[:, reported]

    fit = smooth(years, rates)
    fitted = fit.status == ga.Status.OK
    print(f"Smoothed {fitted.sum()} of {len(names)} series, and filled {np.isnan(rates[fitted]).sum()} gaps.")
    print(f"The other {(~fitted).sum()} have fewer than {FEWEST_YEARS} years.")
    check_on_hidden_years(years, rates)
    plot(names, years, rates, fit, path)
    print(f"Saved the plot to {path}")


if __name__ == "__main__":
    main()
