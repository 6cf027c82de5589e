"""Fit a smooth surface through noisy scattered points, some regions of which are empty.

python examples/surface.py [plot.png] [--points N] [--functions K]
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np

from gpuaurora.optimization import solve_sparse_penalized_ls
from gpuaurora.splines import BSplineBasis, tensor_basis, tensor_penalty

NOISE = 0.5
HOLES = [(0.3, 0.7, 0.07), (0.75, 0.25, 0.1)]  # centres and radii
SHOWN_POINTS = 20_000


def terrain(x, y):
    return np.sin(7 * x + 3 * y**2) * np.cos(6 * y) + 1.5 * np.exp(-60 * ((x - 0.65) ** 2 + (y - 0.65) ** 2))


def survey(count):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, count))
    kept = np.all([np.hypot(x - a, y - b) > radius for a, b, radius in HOLES], axis=0)
    return x[kept], y[kept], terrain(x[kept], y[kept]) + NOISE * rng.normal(size=kept.sum())


def plot(x, y, z, surface, truth, path):
    figure, panels = plt.subplots(1, 3, figsize=(12, 4.1), layout="constrained", sharex=True, sharey=True)
    heights, image = {"cmap": "viridis", "vmin": -1.5, "vmax": 1.5}, {"origin": "lower", "extent": (0, 1, 0, 1)}
    panels[0].scatter(x[:SHOWN_POINTS], y[:SHOWN_POINTS], c=z[:SHOWN_POINTS], s=3, linewidths=0, **heights)
    figure.colorbar(panels[1].imshow(surface.T, **heights, **image), ax=panels[1], shrink=0.8)
    errors = panels[2].imshow((surface - truth).T, cmap="RdBu_r", vmin=-0.2, vmax=0.2, **image)
    figure.colorbar(errors, ax=panels[2], shrink=0.8)
    titles = f"{min(len(z), SHOWN_POINTS):,} of the {len(z):,} points", "The fitted surface", "Its error"
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, loc="left")
        panel.set_aspect("equal")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", nargs="?", default="surface.png", help="where to save the plot")
    parser.add_argument("--points", type=int, default=400_000)
    parser.add_argument("--functions", type=int, default=64, help="B-splines in each direction")
    arguments = parser.parse_args()
    k = arguments.functions

    x, y, z = survey(arguments.points)
    basis = BSplineBasis(np.arange(-3, k + 1) / (k - 3))  # equally spaced knots, over [0, 1]
    B = tensor_basis(basis.basis_matrix(x, sparse=True), basis.basis_matrix(y, sparse=True))
    S = basis.penalty_matrix(order=2, sparse=True)

    start = time.perf_counter()
    beta, info = solve_sparse_penalized_ls(B, z, None, tensor_penalty(S, S), lambda_=100.0)
    if not info["success"]:
        raise SystemExit(info["message"])
    print(f"Solved for {k * k:,} coefficients from {len(z):,} points in {time.perf_counter() - start:.2f} s")
    print(f"Method {info['method']} on {info['device']}, with a residual of {info['residual']:.1e}")

    grid = np.linspace(0, 1, 300)
    on_grid = basis.basis_matrix(grid)
    surface, truth = on_grid @ beta.reshape(k, k) @ on_grid.T, terrain(grid[:, None], grid)
    print(
        f"The noise is {NOISE}, and the surface's root mean square error {np.sqrt(np.mean((surface - truth) ** 2)):.3f}"
    )
    plot(x, y, z, surface, truth, arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
