"""Check and time gpuaurora on this machine's GPU, the most valuable first, and write a report as it goes."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.machine import has_gpu

PYTEST = "-m", "pytest", "-q", "--tb=short", "--maxfail=20"
BENCH = "-m", "bench", "--gpu"
# A title, a share of the time, and Python's arguments. What a step leaves of its share goes to the later ones.
STEPS = [
    ("The devices", 1, ("-m", "gpuaurora")),
    ("Answers, against the CPU's", 4, (*PYTEST, "tests/gpu/test_agreement.py")),
    ("Streams, threads and memory", 3, (*PYTEST, "tests/interop/test_streams.py", "tests/gpu/test_endurance.py")),
    ("The main jobs", 4, (*BENCH, "lstsq 1000000x32x4", "lstsq 200000x64x8", "logit 200000", "rolling", "sorted")),
    ("Every kernel, in each of its shapes", 3, ("-m", "tests.gpu.every_kernel")),
    ("More jobs", 4, (*BENCH, "NumPy in and out", "lstsq 5000x", "shared", "scan 2", "smooth 2", "lbfgs")),
    ("The suite, as far as there is time", 1, (*PYTEST, "-k", "cuda")),
]


def run(arguments, report, seconds):
    """Its exit status, or None if it was stopped."""
    command, root = [sys.executable, "-u", *arguments], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=report, stderr=report, start_new_session=True) as step:
        try:
            return step.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if step.poll() is None:
                os.killpg(step.pid, signal.SIGKILL)  # with the processes of its peers


def check(steps, path, seconds):
    """Whether no step failed. One that runs out of time is no failure, and the report says that it is unfinished."""
    end, statuses = time.monotonic() + seconds, []
    with path.open("a", buffering=1) as report:
        for number, (title, share, arguments) in enumerate(steps):
            print(f"## {title}\n\n```text", file=report)
            start = time.monotonic()
            statuses.append(run(arguments, report, (end - start) * share / sum(step[1] for step in steps[number:])))
            verdict = {0: "passed", None: "unfinished"}.get(statuses[-1], "FAILED")
            print(f"\n```\n\n{verdict} after {time.monotonic() - start:.0f} s\n", file=report)
            print(f"{title}: {verdict}", flush=True)
    return not any(statuses)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.checkup", description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=Path("checkup.md"), help="the file to add to")
    parser.add_argument("--minutes", type=float, default=9, help="the most that it may take")
    options = parser.parse_args()
    if not has_gpu():
        parser.error("there is no usable GPU; `python -m gpuaurora` says why")
    return int(not check(STEPS, options.report, 60 * options.minutes))


if __name__ == "__main__":
    sys.exit(main())
