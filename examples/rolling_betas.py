"""Follow each stock's beta through time: a regression on the market for every stock and trading day.

    python examples/rolling_betas.py [stocks] [--plot betas.png]

The returns are simulated, so the estimates can be drawn beside the truth. The table is shuffled and has gaps.
A window of one year is compared with exponential weights, which follow a jump sooner.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpuaurora as ga

DAYS, LEAST_DAYS = 1260, 60
WINDOW, HALFLIFE = "365D", "60D"


def simulate(stocks, rng):
    """A row for each stock and day. Betas drift, and jump once."""
    shape, day = (stocks, DAYS), np.arange(DAYS)
    beta = rng.normal(1, 0.3, (stocks, 1)) + rng.normal(0, 0.008, shape).cumsum(axis=1)
    beta += rng.normal(0, 0.5, (stocks, 1)) * (day > rng.integers(300, DAYS - 300, (stocks, 1)))
    market = 0.008 * rng.standard_t(5, DAYS)
    returns = np.where(rng.random(shape) < 0.02, np.nan, beta * market + rng.normal(0, 0.01, shape))
    table = {
        "stock": np.repeat([f"S{number:04}" for number in range(stocks)], DAYS),
        "date": np.tile(pd.bdate_range("2020-01-01", periods=DAYS), stocks),
        "market": np.tile(market, stocks),
        "excess": returns.ravel(),
        "true_beta": beta.ravel(),
    }
    return pd.DataFrame(table).sample(frac=1, random_state=rng)


def plot(table, path):
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"})
    shown = sorted(table.stock.unique())[:3]
    figure, panels = plt.subplots(len(shown), figsize=(9, 7), sharex=True, squeeze=False, layout="constrained")
    for axes, stock in zip(panels.flat, shown, strict=True):
        rows = table[table.stock == stock].sort_values("date")
        axes.fill_between(rows.date, rows.low, rows.high, color="#c6dbef", label="95% interval")
        axes.plot(rows.date, rows.weighted, color="#2166ac", label=f"Half-life of {HALFLIFE}")
        axes.plot(rows.date, rows.yearly, color="#d95f02", label=f"Window of {WINDOW}")
        axes.plot(rows.date, rows.true_beta, color="0.2", linewidth=0.8, label="Truth")
        axes.set(title=stock, ylabel="Beta")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("Rolling betas (simulated data)")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stocks", nargs="?", type=int, default=200, help="how many stocks to simulate")
    parser.add_argument("--plot", default="betas.png", help="where to save the plot")
    arguments = parser.parse_args()
    table = simulate(arguments.stocks, np.random.default_rng(0))

    # Each fit has a model for each row of the table, in the table's order. A stock's first days have too few rows.
    panel = {"by": "stock", "order_by": "date", "min_rows": LEAST_DAYS, "on_status": "ignore"}
    yearly = ga.fit("excess ~ market", table, over=ga.Rolling(WINDOW), **panel)
    weighted = ga.fit("excess ~ market", table, over=ga.Rolling(halflife=HALFLIFE), **panel)
    print(weighted.summary(), end="\n\n")

    for name, fit in ((f"Window of {WINDOW}", yearly), (f"Half-life of {HALFLIFE}", weighted)):
        hedged = fit.residuals(table, lag=1)  # each day by the window that ended the day before
        error = (table.true_beta - fit.coef[:, 1]).abs().median()
        removed = 1 - np.nanvar(hedged) / table.excess.var()
        print(f"{name}: a beta's median error is {error:.2f}, and hedging removes {removed:.0%} of the variance.")

    low, high = weighted.conf_int()[:, 1].T
    table = table.assign(yearly=yearly.coef[:, 1], weighted=weighted.coef[:, 1], low=low, high=high)
    plot(table, arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
