"""Optimistix's minimisers under ``jit(vmap)``."""

import cupy as cp
import jax
import optimistix

from bench.peers import with_jax
from bench.rosenbrock import is_solved, loss

STEP_TOLERANCE = 1e-9  # Optimistix stops on the size of a step; at this one the gradient meets the job's tolerance


def bind(function, *inputs):
    call = with_jax.bind(function, *inputs)
    return lambda: (is_solved(cp.from_dlpack(call())),)


def _minimise(solver, starts):
    def one(start):
        return optimistix.minimise(lambda x, _: loss(x), solver, start, max_steps=1000, throw=False).value

    return jax.vmap(one)(starts)


def lbfgs(starts):
    return _minimise(optimistix.LBFGS(STEP_TOLERANCE, STEP_TOLERANCE), starts)


def bfgs(starts):
    return _minimise(optimistix.BFGS(STEP_TOLERANCE, STEP_TOLERANCE), starts)
