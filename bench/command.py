"""The command line of ``python -m bench`` and of ``python -m bench.sweep``."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from bench import report
from bench.case import Plan

CPU_SIZE, GPU_SIZE = 4_000_000, 200_000_000


def matching(rows, patterns):
    return [row for row in rows if any(fnmatch(row.name, f"*{pattern}*") for pattern in patterns or [""])]


def make_parser(program, description, drawn):
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("pattern", nargs="*", help="run only the rows whose name contains one of these (* is wild)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--cpu", action="store_true", help="only the CPU's rows")
    where.add_argument("--gpu", action="store_true", help="only the GPU's rows")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and the data" if drawn else "of the data")
    if drawn:
        parser.add_argument("--size", type=float, help="about the most numbers in a row's inputs")
    parser.add_argument("--ours-only", action="store_true", help="skip the peers")
    parser.add_argument("--check", action="store_true", help="only check the answers, at a reduced size")
    parser.add_argument("--full-size", action="store_true", help="with --check, do not reduce the size")
    parser.add_argument("--checkout", type=Path, metavar="DIR", help="time the gpuaurora of another checkout")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to FILE")
    parser.add_argument("--list", action="store_true", help="only name the rows")
    parser.add_argument("--compare", type=Path, nargs=2, metavar=("BEFORE", "AFTER"), help="only compare two files")
    return parser


def main(program, description, drawn):
    """Return 1 if a call of ours failed, and otherwise 0."""
    parser = make_parser(program, description, drawn)
    arguments = parser.parse_args()
    if arguments.compare:
        print(report.comparison(*(json.loads(path.read_text())["cells"] for path in arguments.compare)))
        return 0
    if arguments.checkout:
        if not (arguments.checkout / "gpuaurora").is_dir():
            parser.error(f"{arguments.checkout} holds no gpuaurora")
        sys.path.insert(0, str(arguments.checkout.resolve()))
    # These import gpuaurora, so they wait for the path.
    from bench import catalogue, machine
    from bench.run import run

    gpu = not arguments.cpu and machine.has_gpu()
    if arguments.gpu and not gpu:
        parser.error("there is no usable GPU; `python -m gpuaurora` says why")
    devices = [True, False] if gpu and not (drawn or arguments.gpu) else [gpu]  # a sweep takes only one
    size, small = getattr(arguments, "size", None), arguments.check and not arguments.full_size
    plans = [Plan(arguments.seed, on, int(size or (GPU_SIZE if on else CPU_SIZE)), small) for on in devices]
    rows = [row for plan in plans for row in (catalogue.drawn if drawn else catalogue.fixed)(plan)]
    if not (rows := matching(rows, arguments.pattern)):
        parser.error("no row matches; --list names them")
    if arguments.list:
        print("\n".join(row.name for row in rows))
        return 0

    start, timed, cells = time.perf_counter(), not arguments.check, []
    host = machine.describe(any(row.gpu for row in rows), timed)
    table = report.Table(host, timed, ranked=drawn and timed)
    # A ranking can be printed only at the end, so until then its lines serve as progress.
    progress = sys.stderr if table.ranked else sys.stdout
    print(table.header(), file=progress, flush=True)
    for row in rows:
        for cell in run(row, timed, wanted=lambda peer: not arguments.ours_only):
            cells.append(cell)
            print(table.line(cell), file=progress, flush=True)
        if arguments.json:  # after every row, so that an interrupted run keeps what it measured
            record = {"machine": host, "plans": [asdict(plan) for plan in plans], "cells": cells}
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    if table.ranked:
        print(table.header(), *map(table.line, report.worst_first(cells)), "", report.summary(cells), sep="\n")
    print(table.footer(cells, arguments.seed, time.perf_counter() - start))
    return int(any(cell["failure"] for cell in cells))
