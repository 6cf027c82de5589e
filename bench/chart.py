"""Draw the README's chart, docs/speed.svg, from the tables of docs/benchmarks.md."""

import math
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# For each section of the page: the panel's title, and what the chart calls each row that it shows.
PANELS = {
    "CPU": (
        "Two CPU cores",
        {
            "lstsq 200000x32x4": "least squares, 32 x 4",
            "lstsq 50000x64x8": "least squares, 64 x 8",
            "lstsq 800x1024x32": "least squares, 1024 x 32",
            "shared design, years 100000x200x10": "one shared design",
            "groups 10000x100x6": "groups",
            "windows 200000x60x4": "rolling windows, 60 x 4",
            "glm logit 5000x128x8": "logistic regression",
            "smooth 50000x365x40": "smoothing with gaps",
            "curve_fit, Gaussian spot 100000x81x5": "nonlinear curves",
        },
    ),
    "GPU": (
        "H100, at commit 04c2d92",
        {
            "lstsq 1000000x32x4": "least squares, 32 x 4",
            "lstsq 200000x64x8": "least squares, 64 x 8",
            "lstsq 5000x1024x32": "least squares, 1024 x 32",
            "groups, shuffled 200000x20000000x6": "groups",
            "rolling 60 1000000x4": "rolling windows, 60 x 4",
            "glm logit 200000x128x8": "logistic regression",
            "smooth 200000x365x40": "smoothing with gaps",
        },
    ),
}


def ratios(section):
    """Each job's ratio to its fastest peer. A line without a name gives another peer of the job above."""
    text = (DOCS / "benchmarks.md").read_text("utf-8").split(f"\n## {section}\n")[1].split("\n#")[0]
    found, job = {}, None
    for name, ratio in re.findall(r"^\| ([^|]*) \|.* ([\d.]+)x \|$", text, re.MULTILINE):
        job = name or job
        found[job] = min(found.get(job, math.inf), float(ratio))
    return found


def draw(path):
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (section, (title, jobs)) in zip(figure.subplots(1, 2, sharex=True), PANELS.items(), strict=True):
        values = [ratios(section)[job] for job in jobs]
        colours = ["#1f77b4" if value >= 1 else "#999999" for value in values]
        bars = axes.barh(list(jobs.values()), [value - 1 for value in values], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.1f}x" for value in values], padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(0.15, 80), xticks=[], title=title)
        axes.tick_params(which="both", length=0)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    figure.supxlabel("Speed over the fastest peer in NumPy, CuPy, PyTorch or JAX (log scale)")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(DOCS / "speed.svg")
