"""Runs programs in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def start(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    own = {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=os.environ | own, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    """What it printed."""
    try:
        printed, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return printed.strip()


def run(program, *arguments, **environment):
    return finish(start(program, *arguments, **environment))
