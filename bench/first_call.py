"""Time a process's first fit, and save a few models: ``python -P bench/first_call.py FILE.npz DEVICE MODELS N P``."""

import sys
import time
from importlib import import_module

import numpy as np

import gpuaurora as ga

SAVED_MODELS = 100


def main(path, device, *shape):
    # Made on the host, so that nothing has loaded the compiler before the clock starts.
    rng, shape = np.random.default_rng(0), tuple(map(int, shape))
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[:2])
    cp = import_module("cupy") if device == "cuda" else None
    X, y, synchronize = (cp.asarray(X), cp.asarray(y), cp.cuda.Device().synchronize) if cp else (X, y, lambda: None)
    synchronize()
    start = time.perf_counter()
    fit = ga.lstsq(X, y, device=device)
    arrays = {"X": X, "y": y, "coef": fit.coef, "stderr": fit.stderr}
    synchronize()
    seconds = time.perf_counter() - start
    np.savez(path, seconds=seconds, **{name: array[:SAVED_MODELS].tolist() for name, array in arrays.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
