"""Time the first fit of a process: ``python -m bench.first_call FILE.npz MODELS N P`` saves it with a few models."""

import sys
import time

import cupy as cp
import numpy as np

import gpuaurora as ga
from bench import data, machine

SAVED_MODELS = 100


def main(path, *shape):
    # Made on the host, so that nothing has loaded the compiler before the clock starts.
    X, y = map(cp.asarray, data.gaussian(tuple(map(int, shape)), data.generator(gpu=False)))
    machine.synchronize()
    start = time.perf_counter()
    fit = ga.lstsq(X, y)
    arrays = {"X": X, "y": y, "coef": fit.coef, "stderr": fit.stderr}
    machine.synchronize()
    seconds = time.perf_counter() - start
    np.savez(path, seconds=seconds, **{name: data.to_host(array[:SAVED_MODELS]) for name, array in arrays.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
