"""Fit a trend in the calendar year to every country's fertility rate, in one call.

    python examples/fertility.py [plot.png]

The data are the World Bank's World Development Indicators, as shipped with statsmodels. The table has gaps, a few
empty rows, and a few regions among its countries.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import gpuaurora as ga

SHOWN = {
    "Niger": "#b2182b",
    "India": "#e08214",
    "Brazil": "#1b7837",
    "Ghana": "#2166ac",
    "Sweden": "#762a83",
}


def load():
    """Return the countries' names, the years, and births per woman as (countries, years) with NaN for gaps."""
    table = fertility.load_pandas().data.set_index("Country Name").filter(regex=r"^\d{4}$")
    return table.index.tolist(), table.columns.to_numpy(dtype=float), table.to_numpy(dtype=float)


def print_countries(names, fit):
    print(f"\n{'Births per woman':<18}{'per decade':>11}{'stderr':>9}{'R²':>7}{'years':>7}")
    for name in SHOWN:
        i = names.index(name)
        print(
            f"{name:<18}{10 * fit.coef[i, 1]:>+11.3f}{10 * fit.stderr[i, 1]:>9.3f}{fit.r2[i]:>7.2f}{fit.nobs[i]:>7.0f}"
        )
    print("The standard errors treat years as independent, so they understate the uncertainty of a trend.")

    empty = [names[i] for i in np.flatnonzero(fit.status == ga.Status.TOO_FEW_ROWS)]
    print(f"\nNo data, and so no trend, for {len(empty)}: {'; '.join(empty)}.")


def plot(names, years, rates, fit, path):
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"})
    figure, (lines, slopes) = plt.subplots(1, 2, figsize=(11, 4.8), width_ratios=[3, 2], layout="constrained")

    lines.plot(years, rates.T, color="0.88", linewidth=0.5)
    for name, colour in SHOWN.items():
        i = names.index(name)
        trend = fit.coef[i, 0] + fit.coef[i, 1] * years
        lines.plot(years, rates[i], ".", color=colour, markersize=4)
        lines.plot(years, trend, color=colour, linewidth=1.8)
        lines.text(years[-1] + 0.7, trend[-1], name, color=colour, va="center")
    lines.set(title="Fertility rates, with five of the fitted trends", ylabel="Births per woman")
    lines.set(xlim=(years[0], years[-1] + 10), ylim=(0, None), xticks=years[::10])

    per_decade = 10 * fit.coef[fit.status == ga.Status.OK, 1]
    slopes.hist(per_decade, bins=np.arange(-15, 12) / 10, color="#4a7fb0", edgecolor="white")
    slopes.axvline(0, color="0.2", linewidth=0.8)
    slopes.set(title=f"{(per_decade < 0).sum()} of {len(per_decade)} trends fall", ylabel="Countries and regions")
    slopes.set(xlabel="Change in births per woman, per decade")
    slopes.locator_params(axis="y", integer=True)

    figure.supxlabel("Data: The World Bank, World Development Indicators", x=0.01, ha="left", size=8, color="0.4")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", nargs="?", default="fertility.png", help="where to save the plot")
    path = parser.parse_args().plot

    names, years, rates = load()
    X = np.column_stack([np.ones_like(years), years])  # one design, shared by every country

    # Each country drops its own missing years. Empty rows are expected here, so we read `status` in place of
    # the FitWarning that they would cause.
    fit = ga.lstsq(X, rates, nan_policy="omit", on_status="ignore")

    print(fit.summary())
    print_countries(names, fit)
    plot(names, years, rates, fit, path)
    print(f"Saved the plot to {path}")


if __name__ == "__main__":
    main()
