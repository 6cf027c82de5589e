"""Time a process's first fit, and save a few models: ``python -m bench.first_call FILE.npz DEVICE MODELS N P``."""

import sys
import time

import numpy as np

import gpuaurora as ga
from bench import data, machine
from bench.sweep.plan import Plan

SAVED_MODELS = 100


def main(path, device, *shape):
    # Made on the host, so that nothing has loaded the compiler before the clock starts.
    plan = Plan(seed=0, gpu=device == "cuda", size=0)
    synchronize = machine.synchronize if plan.gpu else lambda: None
    X, y = map(plan.place, data.gaussian(tuple(map(int, shape)), data.generator(gpu=False)))
    synchronize()
    start = time.perf_counter()
    fit = ga.lstsq(X, y, device=device)
    arrays = {"X": X, "y": y, "coef": fit.coef, "stderr": fit.stderr}
    synchronize()
    seconds = time.perf_counter() - start
    np.savez(path, seconds=seconds, **{name: data.to_host(array[:SAVED_MODELS]) for name, array in arrays.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
