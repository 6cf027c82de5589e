"""Map the trend of every pixel of a simulated satellite record on disk, which clouds have left full of gaps.

python examples/pixel_trends.py [plot.png] [--size PIXELS]
"""

import argparse
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from scipy import ndimage

import gpuaurora as ga

DATES = pd.date_range("2015", periods=120, freq="MS")  # a scene a month
RHO = 0.6  # the correlation of one month's anomaly with the next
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
    change = relief(rng, size, 0.05)
    trend = 0.012 * (change - change.clip(-0.7, 0.7))  # about half of the land has none
    anomaly = rng.normal(0, 0.04, (size, size))
    scenes = np.empty((len(DATES), size, size), np.float32)
    for scene, year in zip(scenes, np.arange(len(DATES)) / 12, strict=True):
        season = (0.15 + 0.03 * height) * np.sin(2 * np.pi * year)
        anomaly = RHO * anomaly + rng.normal(0, 0.04 * np.sqrt(1 - RHO**2), scene.shape)
        scene[...] = 0.45 + 0.06 * height + trend * year + season + anomaly
        cloud = relief(rng, size, 0.03) + 0.4 * height + 0.4 * np.cos(2 * np.pi * year) > 0.6  # most on high ground
        scene[cloud | (height < -0.9)] = np.nan  # and lakes have no vegetation
    km = np.linspace(0, 100, size)
    cube = xr.DataArray(scenes, {"time": DATES, "north": km, "east": km}, name="ndvi")
    cube.chunk(north=TILE, east=TILE).to_zarr(path, consolidated=False)
    return np.where(height < -0.9, np.nan, trend)


def map_trends(cube, errors):
    """A level, a trend and a yearly cycle for each pixel, from its own clear scenes. Nothing is read until the end."""
    years = (cube.time - cube.time[0]) / np.timedelta64(1, "D") / 365.25
    angle = 2 * np.pi * years
    design = xr.Dataset({"level": 1, "trend": years, "sine": np.sin(angle), "cosine": np.cos(angle)})
    fit = ga.lstsq(design, cube, dim="time", errors=errors, nan_policy="omit", min_rows=FEWEST_SCENES)
    maps = fit.to_dataset().sel(term="trend")
    maps["changed"] = ga.fdr(maps.pvalue, axis=None) < 0.05  # a false discovery rate of 5% over the whole map
    return maps.compute()  # together, so that each tile is read and fitted once


def plot(scene, maps, path):
    figure, panels = plt.subplots(1, 3, figsize=(12, 5.4), layout="constrained", sharex=True, sharey=True)
    land = maps.status == ga.Status.OK
    layers = [
        ("One scene: clouds and lakes are grey", scene, "Vegetation index", {"cmap": "YlGn"}),
        ("Clear scenes", maps.nobs.where(land), f"Out of {len(DATES)}", {"cmap": "cividis"}),
        (
            "Trend, hatched where not significant",
            maps.coef,
            "Change in the index a year",
            {"cmap": "BrBG", "vmin": -0.02, "vmax": 0.02},
        ),
    ]
    for panel, (title, values, label, colours) in zip(panels, layers, strict=True):
        image = panel.imshow(values, origin="lower", extent=(0, 100, 0, 100), **colours)
        figure.colorbar(image, ax=panel, location="bottom", shrink=0.8, label=label)
        panel.set(facecolor="0.75", xlabel="km east")
        panel.set_title(title, loc="left")
    unsure = ndimage.gaussian_filter((land & ~maps.changed).values.astype(float), 2)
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
        maps = map_trends(cube, "ar1")
        seconds, scene = time.perf_counter() - start, cube[5].compute()
        naive = map_trends(cube, "independent")

    fitted = (maps.status == ga.Status.OK).values
    print(f"Read and fitted {fitted.size:,} pixels in {seconds:.1f} s; {(~fitted).sum():,} have too few clear scenes.")
    error = np.sqrt(np.mean((maps.coef.values - truth)[fitted] ** 2))
    print(f"The true trends have a spread of {np.nanstd(truth):.4f} a year; the fitted ones err by {error:.4f}.")
    print(f"The median pixel's anomalies have a correlation of {float(maps.rho.median()):.2f}; the truth is {RHO}.")
    for errors, found in ("AR(1)", maps.changed.values), ("independent", naive.changed.values):
        false = np.mean(truth[found] == 0)
        print(f"With {errors} errors, {found.sum():,} pixels are found to change, of which {false:.1%} do not.")
    plt.rcParams["hatch.linewidth"] = 0.3
    plot(scene, maps, arguments.plot)
    print(f"Saved the plot to {arguments.plot}")


if __name__ == "__main__":
    main()
