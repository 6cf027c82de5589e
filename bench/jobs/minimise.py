"""Rosenbrock's function from many starts.

The function has two minima, and which one a start leads to depends on the method. So the answer that is checked is
the gradient, recomputed here: every call returns whether all its problems have one under the tolerance.
"""

import os
from importlib.util import find_spec

import numpy as np

from bench import data
from bench.case import Case, Job, Ours, Peer
from bench.rosenbrock import TOL, gradient, is_solved, loss
from gpuaurora.optimization import lbfgs, modified_newton

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory

LOOPED = 50


def starts(shape, gpu):
    return 2 * data.generator(gpu).random(shape) - 1


def solve(function, x0, method=lbfgs, back=lambda x: x, **options):
    return lambda: (is_solved(back(method(function, x0, tol=TOL, max_iter=1000, **options).x)),)


def all_solved(_):
    return (np.ones(()),)


def on_gpu(shape):
    import cupy as cp

    x0, ours = starts(shape, True), []
    compare = {"L-BFGS": None}
    if find_spec("jax"):
        import jax

        with jax.enable_x64(True):
            start, compiled = jax.dlpack.from_dlpack(x0), jax.jit(loss)
        for function, label in ((compiled, "JAX loss"), (loss, "JAX loss without jit")):
            ours.append(Ours(solve(function, start, back=cp.from_dlpack), {"L-BFGS": 2, "BFGS": 1}, label))
        ours.append(Ours(solve(compiled, start, modified_newton, cp.from_dlpack), {"BFGS": None}, "JAX loss, Newton"))
    ours.append(Ours(solve(loss, x0, grad_fn=gradient), compare, "CuPy loss and gradient"))
    if find_spec("torch"):
        import torch

        ours.append(Ours(solve(loss, torch.from_dlpack(x0), back=cp.from_dlpack), compare, "PyTorch loss"))
    peers = [
        Peer("Optimistix L-BFGS", "L-BFGS", "with_optimistix.lbfgs", (x0,)),
        Peer("Optimistix BFGS", "BFGS", "with_optimistix.bfgs", (x0,)),
    ]
    return Case(len(x0), all_solved, ours, peers, note=f"every problem ends with a gradient norm under {TOL:g}")


def on_cpu(shape):
    x0 = starts(shape, False)
    if len(x0) == 1:
        ours = Ours(solve(loss, x0[0], grad_fn=gradient), {"SciPy's default": 0.5, "L-BFGS-B": 0.5})
    else:
        ours = Ours(solve(loss, x0, grad_fn=gradient), {"SciPy's default": 10, "L-BFGS-B": 10})
    part = x0[:LOOPED]
    peers = [
        Peer("SciPy BFGS", "SciPy's default", "with_scipy_minimize.bfgs", (part,), len(part)),
        Peer("SciPy L-BFGS-B", "L-BFGS-B", "with_scipy_minimize.lbfgsb", (part,), len(part)),
    ]
    return Case(len(x0), all_solved, [ours], peers)


JOBS = [
    Job.sized("lbfgs", on_gpu, (100_000, 10)),
    *(Job.sized("CPU lbfgs", on_cpu, shape, gpu=False) for shape in [(1_000, 10), (1, 10)]),
]
