"""Other ways to call gpuaurora, and the bus itself, for jobs that ask what streaming costs."""

from functools import partial
from itertools import pairwise

import numpy as np

import gpuaurora as ga
from gpuaurora._device.threads import inside_worker

bind = partial


def on_device(call, device):
    return call(device)


def on_one_core(X, y):
    with inside_worker():
        fit = ga.lstsq(X, y, device="cpu")
        return fit.coef, fit.stderr


def in_tenths(X, y):
    cuts = np.linspace(0, len(y), 11).astype(int)
    fits = [ga.lstsq(X[start:stop], y[start:stop], device="cpu") for start, stop in pairwise(cuts)]
    return (np.concatenate([fit.coef for fit in fits]),)


def pinned_copy(pinned, target):
    """No fit: as many bytes as the inputs have, from pinned memory."""
    target.set(pinned)
    return ()
