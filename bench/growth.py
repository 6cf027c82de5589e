"""Check that time and memory grow no faster than the job: run the sweep on the CPU at ten times the models or rows."""

import argparse
import tracemalloc
from dataclasses import replace

from bench import catalogue, report
from bench.case import Plan
from bench.command import CPU_SIZE, matching
from bench.run import measure


def cost(row):
    """The seconds of our call, whose answer is checked, and the most bytes of arrays that it holds at once."""
    case = row.build()
    found = measure(case.ours[0], case, gpu=False, timed=True)
    if found["failure"]:
        raise SystemExit(f"{row.name} at {row.shape}: {found['failure']}")
    call = case.ours[0].prepare()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found["seconds"], peak


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("pattern", nargs="*", help="run only the rows whose name contains one of these (* is wild)")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and the data")
    parser.add_argument("--size", type=float, default=CPU_SIZE, help="about the most numbers in a row, before it grows")
    arguments = parser.parse_args()
    plan = Plan(arguments.seed, False, int(arguments.size))
    sweeps = [matching(catalogue.drawn(replace(plan, grown=axis)), arguments.pattern) for axis in (None, 0, 1)]
    growths = [f"{what}, 10x the {axis}" for axis in ("models", "rows") for what in ("Time", "Memory")]
    print(report.heading(["Job", "Time", "Memory", *growths]))
    for row, *grown in zip(*sweeps, strict=True):
        seconds, peak = cost(row)
        # Only a shape of three axes has rows. Others have the parameters or the basis in that place.
        costs = [cost(each) for each in grown[: 1 + (len(row.shape) == 3 and "surface" not in row.name)]]
        ratios = [f"{ratio:.1f}x" for time, most in costs for ratio in (time / seconds, most / peak)]
        print(report.line([row.name, report.duration(seconds), f"{peak / 1e6:.1f} MB", *ratios]), flush=True)


if __name__ == "__main__":
    main()
