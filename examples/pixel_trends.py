"""Map the trend of every pixel of a simulated satellite record on disk, which clouds have left full of gaps.

python examples/pixel_trends.py [plot.png] [--size PIXELS]
"""

import argparse
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy import ndimage

import gpuaurora as ga

YEARS = np.arange(120) / 12  # a scene a month
TILE = 100  # pixels along each side of a chunk
FEWEST_SCENES = 24


def relief(rng, size, width):
    """A smooth random field of unit variance, whose features are about `width` of the map across."""
    field = ndimage.gaussian_filter(rng.standard_normal((60, 60)), 60 * width, mode="wrap")
    return ndimage.zoom((field - field.mean()) / field.std(), size / 60)


def simulate(path, size):
    """Write a vegetation index to a Zarr store, and return each pixel's true trend."""
    rng = np.random.default_rng(3)
    height = relief(rng, size, 0.07) + 0.3 * relief(rng, size, 0.015)
    trend = 0.004 * relief(rng, size, 0.05)
    scenes = np.empty((len(YEARS), size, size), np.float32)
    for scene, year in zip(scenes, YEARS, strict=True):
        season = (0.15 + 0.03 * height) * np.sin(2 * np.pi * year)
        scene[...] = 0.45 + 0.06 * height + trend * year + season + rng.normal(0, 0.04, scene.shape)
        cloud = relief(rng, size, 0.03) + 0.4 * height + 0.4 * np.cos(2 * np.pi * year) > 0.6  # most on high ground
        scene[cloud | (height < -0.9)] = np.nan  # and lakes have no vegetation
    km = np.linspace(0, 100, size)
    cube = xr.DataArray(scenes, {"time": 2015 + YEARS, "north": km, "east": km}, name="ndvi")
    cube.chunk(north=TILE, east=TILE).to_zarr(path, consolidated=False)
    return np.where(height < -0.9, np.nan, trend)


def fit_trends(cube):
    """A level, a trend and a yearly cycle for each pixel, from its own clear scenes. Nothing is read until the end."""
    years = cube.time.values - cube.time.values.mean()
    X = np.column_stack([np.ones_like(years), years, np.sin(2 * np.pi * years), np.cos(2 * np.pi * years)])
    fit = ga.lstsq(X, cube.transpose("north", "east", "time"), nan_policy="omit", min_rows=FEWEST_SCENES)
    print(fit)
    fields = {"trend": fit.coef[..., 1], "pvalue": fit.pvalue[..., 1], "scenes": fit.nobs, "status": fit.status}
    maps = xr.Dataset({name: (("north", "east"), values) for name, values in fields.items()}, cube.isel(time=0).coords)
    return maps.compute()  # together, so that each tile is read and fitted once


def plot(scene, maps, path):
    figure, panels = plt.subplots(1, 3, figsize=(12, 5.4), layout="constrained", sharex=True, sharey=True)
    land = maps.status == ga.Status.OK
    layers = [
        ("One scene: clouds and lakes are grey", scene, "Vegetation index", {"cmap": "YlGn"}),
        ("Clear scenes", maps.scenes.where(land), f"Out of {len(YEARS)}", {"cmap": "cividis"}),
        (
            "Trend, hatched where p > 0.01",
            maps.trend,
            "Change in the index a year",
            {"cmap": "BrBG", "vmin": -0.012, "vmax": 0.012},
        ),
    ]
    for panel, (title, values, label, colours) in zip(panels, layers, strict=True):
        image = panel.imshow(values, origin="lower", extent=(0, 100, 0, 100), **colours)
        figure.colorbar(image, ax=panel, location="bottom", shrink=0.8, label=label)
        panel.set(facecolor="0.75", xlabel="km east")
        panel.set_title(title, loc="left")
    unsure = ndimage.gaussian_filter((maps.pvalue > 0.01).values.astype(float), 2)
    panels[2].contourf(maps.east, maps.north, unsure, [0.5, 2], colors="none", hatches=["///"])
    panels[0].set_ylabel("km north")
    figure.savefig(path, dpi=150)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", nargs="?", default="pixel_trends.png", help="where to save the plot")
    parser.add_argument("--size", type=int, default=400, help="pixels along each side")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "cube.zarr"
        truth = simulate(store, arguments.size)
        cube = xr.open_zarr(store, consolidated=False).ndvi
        start = time.perf_counter()
        maps = fit_trends(cube)
        seconds, scene = time.perf_counter() - start, cube[5].compute()

    fitted = (maps.status == ga.Status.OK).values
    print(f"Read and fitted {fitted.size:,} pixels in {seconds:.1f} s; {(~fitted).sum():,} have too few clear scenes.")
    error = np.sqrt(np.mean((maps.trend.values - truth)[fitted] ** 2))
    print(
        f"The true trends have a spread of {np.nanstd(truth):.4f} a year, and the fitted ones an error of {error:.4f}."
    )
    plt.rcParams["hatch.linewidth"] = 0.3
    plot(scene, maps, arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
