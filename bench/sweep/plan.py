"""What a sweep's cells are drawn from."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from bench.case import Job

# A peer of the kind INEXACT squares the condition number, or rounds where we do not. Any other kind counts as stable.
STABLE, INEXACT = "stable", "inexact"
MOST_ROWS = MOST_MODELS = 10**7


def log_uniform(rng, low, high):
    """A whole number from `low` to `high`, with every scale as likely."""
    return int(math.exp(rng.uniform(math.log(max(low, 1)), math.log(max(low, high) + 1))))


@dataclass(frozen=True)
class Plan:
    seed: int
    gpu: bool
    size: int  # about the most numbers in a cell's inputs

    def rng(self, *names):
        """A generator for the thing so named, which no other cell's draws disturb."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(names).encode())])

    def shape(self, rng, p, least_rows=None, most_rows=MOST_ROWS, cost=1):
        """``(models, n, p)``. Short models are likelier than tall ones, and large batches than small ones.

        `cost` shrinks the cells of a call that does more work for each number.
        """
        size = self.size // cost
        low = least_rows or p
        n = min(log_uniform(rng, low, min(most_rows, size // p)) for _ in range(2))
        most = min(MOST_MODELS, size // (p * (n + p) + 16))
        return max(log_uniform(rng, 1, most) for _ in range(4)), n, p

    def job(self, name, build, shape, *options):
        """The cell ``build(plan, rng, shape, *options)``, named after its shape."""
        name = f"{name} {'x'.join(map(str, shape))}"
        return Job(name, lambda: build(self, self.rng(name), shape, *options), self.gpu)

    def place(self, array):
        """A NumPy array, on the device that is being swept."""
        if not self.gpu or array is None:
            return array
        import cupy as cp

        return cp.asarray(array)

    @property
    def device(self):
        return "cuda" if self.gpu else "cpu"

    @property
    def native(self):
        """The library whose arrays `place` gives."""
        return "CuPy" if self.gpu else "NumPy"
