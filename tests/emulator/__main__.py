"""Run a Python program on the emulated GPU."""

import os
import runpy
import sys
from pathlib import Path

from . import install


def main():
    install()
    os.environ["GPUAURORA_DEVICE"] = "cuda"
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if not script.startswith("-"):
            sys.argv = [script, *arguments]
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit("usage: python -m tests.emulator (script.py | -m module) [arguments]")


main()
