"""Follow each stock's beta through time: a regression on the market for every stock and trading day.

    python examples/rolling_betas.py [stocks] [--plot betas.png]

The returns are simulated, so the estimates can be drawn beside the truth. The table is shuffled and has gaps.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpuaurora as ga

DAYS, WINDOW, LEAST_DAYS = 1260, 120, 90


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
        axes.plot(rows.date, rows.beta, color="#2166ac", label=f"Estimate from the last {WINDOW} days")
        axes.plot(rows.date, rows.true_beta, color="0.2", linewidth=0.8, label="Truth")
        axes.set(title=stock, ylabel="Beta")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("Rolling betas (simulated data)")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stocks", nargs="?", type=int, default=200, help="how many stocks to simulate")
    parser.add_argument("--plot", default="betas.png", help="where to save the plot")
    arguments = parser.parse_args()
    table = simulate(arguments.stocks, np.random.default_rng(0))

    start = time.perf_counter()
    fit = ga.fit("excess ~ market", table, by="stock", order_by="date", over=ga.Rolling(WINDOW, min_rows=LEAST_DAYS))
    seconds = time.perf_counter() - start
    print(fit.summary())
    print(f"\n{len(fit):,} windows took {seconds:.2f} s on {fit.device}.")

    # There is a model for each row of the table, in the table's order.
    low, high = fit.conf_int()[:, 1].T
    table = table.assign(beta=fit.coef[:, 1], low=low, high=high)
    print(f"The median error of a beta is {(table.beta - table.true_beta).abs().median():.2f}.")
    hedged = fit.residuals(table, lag=1)  # each day by the window that ended the day before
    print(f"Hedging with yesterday's beta removes {1 - np.nanvar(hedged) / table.excess.var():.0%} of the variance.")

    plot(table, arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
