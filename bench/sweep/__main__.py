"""Time every call on random shapes, against peers whose answers are checked, and rank the cells."""

import argparse
import json
import sys
import time
from dataclasses import asdict, replace
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from bench.sweep import CALLS, table
from bench.sweep.plan import Plan

CPU_SIZE, GPU_SIZE = 4_000_000, 200_000_000


def make_parser():
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="*", help="run only the cells whose name contains one of these (* is wild)")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and the data")
    parser.add_argument("--size", type=float, help="about the most numbers in a cell's inputs")
    parser.add_argument("--cpu", action="store_true", help="sweep the CPU even if there is a GPU")
    parser.add_argument("--ours-only", action="store_true", help="skip the peers")
    parser.add_argument("--checkout", type=Path, metavar="DIR", help="time the gpuaurora of another checkout")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to FILE")
    parser.add_argument("--list", action="store_true", help="only name the cells")
    parser.add_argument("--compare", type=Path, nargs=2, metavar=("BEFORE", "AFTER"), help="only compare two files")
    return parser


def main():
    parser = make_parser()
    arguments = parser.parse_args()
    if arguments.compare:
        print(table.comparison(*(json.loads(path.read_text())["cells"] for path in arguments.compare)))
        return 0
    if arguments.checkout:
        if not (arguments.checkout / "gpuaurora").is_dir():
            parser.error(f"{arguments.checkout} holds no gpuaurora")
        sys.path.insert(0, str(arguments.checkout))
    # These import gpuaurora, so they wait for the path.
    from bench import machine
    from bench.run import run_job

    gpu = not arguments.cpu and machine.has_gpu()
    plan = Plan(arguments.seed, gpu, int(arguments.size or (GPU_SIZE if gpu else CPU_SIZE)))
    patterns = [f"*{pattern}*" for pattern in arguments.pattern] or ["*"]
    jobs = [job for call in CALLS for job in import_module(f"bench.sweep.{call}").cells(plan)]
    jobs = [job for job in jobs if any(fnmatch(job.name, pattern) for pattern in patterns)]
    if not jobs:
        parser.error("no cell matches; --list names them")
    if arguments.list:
        print("\n".join(job.name for job in jobs))
        return 0

    start, cells = time.perf_counter(), []
    host = replace(machine.describe(gpu=False), gpu=machine.gpu_name() if gpu else None)
    for job in jobs:
        outcome = run_job(job, with_peers=not arguments.ours_only)
        cells.append(table.summarise(outcome) | {"measurements": asdict(outcome)})
        print(f"{len(cells)}/{len(jobs)}", *table.line(cells[-1]), sep="  ", file=sys.stderr)
        for peer in outcome.peers:
            if peer.failure:
                print(f"    {peer.name} excluded ({peer.failure})", file=sys.stderr)
        if arguments.json:  # after every cell, so that an interrupted run keeps what it measured
            record = {"machine": asdict(host), "plan": asdict(plan), "cells": cells}
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")

    print(table.ranking(cells))
    print(f"\nSeed {plan.seed}, on {host.gpu or host.cpu}, in {time.perf_counter() - start:.0f} s.")
    print(", ".join(f"{name} {version}" for name, version in host.versions.items()))
    return int(any(cell["failure"] for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
