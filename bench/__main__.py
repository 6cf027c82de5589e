"""Check the answers of gpuaurora and its peers at fixed shapes, time them in one run, and print a Markdown table."""

import sys

from bench.command import main

if __name__ == "__main__":
    sys.exit(main("python -m bench", __doc__, drawn=False))
