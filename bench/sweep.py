"""Check and time every call on seeded random shapes, and rank the rows by the ratio to the best peer."""

import sys

from bench.command import main

if __name__ == "__main__":
    sys.exit(main("python -m bench.sweep", __doc__, drawn=True))
