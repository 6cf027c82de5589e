"""Check the answers of gpuaurora and its peers, time them in one run, and print a Markdown table."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from bench import machine, report
from bench.jobs import JOBS
from bench.run import run_job


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("pattern", nargs="*", help="run only the jobs whose name contains one of these (* is wild)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to FILE")
    parser.add_argument("--ours-only", action="store_true", help="skip the peers")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--cpu", action="store_true", help="only the CPU jobs")
    where.add_argument("--gpu", action="store_true", help="only the GPU jobs")
    arguments = parser.parse_args()

    use_gpu = not arguments.cpu and machine.has_gpu()
    if arguments.gpu and not use_gpu:
        parser.error("there is no usable GPU; `python -m gpuaurora` says why")
    available = [job for job in JOBS if (use_gpu if job.gpu else not arguments.gpu)]
    patterns = [f"*{pattern}*" for pattern in arguments.pattern] or ["*"]
    arguments.jobs = [job for job in available if any(fnmatch(job.name, pattern) for pattern in patterns)]
    if not arguments.jobs:
        parser.error("no job matches; choose from: " + ", ".join(job.name for job in available))
    return arguments


def main():
    arguments = parse_arguments()
    start = time.perf_counter()
    host = machine.describe(gpu=any(job.gpu for job in arguments.jobs))
    print(report.header(host), flush=True)

    outcomes = []
    for job in arguments.jobs:
        outcomes.append(run_job(job, with_peers=not arguments.ours_only))
        print(report.rows(outcomes[-1], host), flush=True)
        if arguments.json:  # after every job, so that an interrupted run keeps what it measured
            record = {"machine": asdict(host), "jobs": [asdict(outcome) for outcome in outcomes]}
            arguments.json.write_text(json.dumps(record, indent=1) + "\n")

    print(report.footer(outcomes, time.perf_counter() - start))
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
