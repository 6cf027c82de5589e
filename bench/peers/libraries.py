"""What differs between NumPy, CuPy, PyTorch, JAX and Dask. Each is imported on use."""

import os
from functools import cache, partial
from importlib import import_module

import numpy as np

from bench.case import Peer

CHUNKS = 4  # of a Dask array


class Library:
    """NumPy or CuPy, from which the others differ."""

    def __init__(self, module="numpy", special="scipy.special"):
        self.xp = xp = import_module(module)
        self.special = partial(import_module, special)
        self.invert = self.invert_triangle = xp.linalg.inv
        self.triangle = partial(xp.linalg.qr, mode="r")
        self.squares = lambda A: xp.einsum("...j,...j->...", A, A)
        self.less_product = lambda C, A, B: xp.subtract(C, product := A @ B, out=product)  # C - A @ B
        self.windows = lambda array, rows: xp.lib.stride_tricks.sliding_window_view(array, rows, axis=0)
        self.sum_by = lambda labels, terms, count: xp.stack([xp.bincount(labels, row, count) for row in terms])
        self.view = lambda array: array  # a NumPy or CuPy array as this library has it, without a copy
        self.finished = lambda *arrays: arrays  # once a lazy or asynchronous library has worked them out

    def views(self, arrays):
        return [None if array is None else self.view(array) for array in arrays]

    def solve(self, gram, moment):
        """For positive definite matrices, and a vector each."""
        return self.xp.linalg.solve(gram, moment[..., None])[..., 0]

    def bind(self, function, *arrays):
        """The call to time: ``function(library, *arrays)``."""
        return partial(function, self, *self.views(arrays))

    def repeat(self, step, state):
        """Apply `step` for as long as the state's first entry is true."""
        while state[0]:
            state = step(state)
        return state


class PyTorch(Library):
    """The ``_ex`` functions do not wait for the GPU to look for failures."""

    def __init__(self):
        super().__init__("torch", "torch.special")
        torch, linalg = self.xp, self.xp.linalg
        self.invert = lambda gram: linalg.inv_ex(gram).inverse
        self.invert_triangle = lambda R: linalg.solve_triangular(R, R.new_ones(R.shape[-1]).diag(), upper=True)
        self.triangle = lambda A: linalg.qr(A, "r").R
        self.squares = lambda A: linalg.vector_norm(A, dim=-1).square()
        self.less_product = partial(torch.addmm, alpha=-1)
        self.windows = lambda array, rows: array.unfold(0, rows, 1)
        self.view = torch.from_dlpack

    def solve(self, gram, moment):
        if gram.is_cpu:  # where a batch of small LU factorisations is the faster
            return super().solve(gram, moment)
        return self.xp.cholesky_solve(moment[..., None], self.xp.linalg.cholesky_ex(gram).L)[..., 0]


class Uploading(PyTorch):
    """PyTorch on the GPU, for inputs and results on the host."""

    def bind(self, function, *arrays):
        tensors = self.views(arrays)
        return lambda: [a.cpu().numpy() for a in function(self, *(t if t is None else t.cuda() for t in tensors))]


class Jax(Library):
    def __init__(self):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory
        super().__init__("jax.numpy", "jax.scipy.special")
        self.jax = jax = import_module("jax")
        jax.config.update("jax_enable_x64", True)
        xp, factor = self.xp, partial(self.xp.linalg.cholesky, symmetrize_input=False)
        self.less_product = lambda C, A, B: C - A @ B
        self.solve = lambda gram, moment: jax.scipy.linalg.cho_solve((factor(gram), True), moment[..., None])[..., 0]
        self.windows = lambda A, rows: xp.moveaxis(A[xp.arange(len(A) - rows + 1)[:, None] + xp.arange(rows)], 1, -1)
        self.sum_by = lambda labels, terms, count: jax.ops.segment_sum(terms.T, labels, count).T
        self.view = xp.from_dlpack
        self.finished = lambda *arrays: jax.block_until_ready(arrays)
        self.repeat = partial(jax.lax.while_loop, lambda state: state[0])

    def bind(self, function, *arrays):
        compiled, arrays = self.jax.jit(partial(function, self)), self.views(arrays)
        return lambda: self.finished(*compiled(*arrays))


class Dask(Library):
    """Arrays are cut along their first axis, and a peer runs NumPy's code on each block of models."""

    def __init__(self):
        super().__init__()
        self.da = import_module("dask.array")
        self.view, self.finished = self.chunked, self.da.compute

    def chunked(self, array, chunks=CHUNKS):
        return self.da.from_array(array, (-(-len(array) // chunks), *array.shape[1:]), name=False, asarray=False)

    def bind(self, function, X, y, *absent):
        def block(X, y):
            return np.stack(function(self, X, y, *absent), axis=1)

        indexed = self.view(X), "bnp", self.view(y), "bn"
        lazy = partial(self.da.blockwise, block, "bfp", *indexed, new_axes={"f": 2}, concatenate=True, meta=X[:0])
        return lambda: tuple(lazy().compute().swapaxes(0, 1))


@cache
def library_named(name):
    if name == "CuPy":
        return Library("cupy", "cupyx.scipy.special")
    return {"NumPy": Library, "PyTorch": PyTorch, "uploading PyTorch": Uploading, "JAX": Jax, "Dask": Dask}[name]()


def peer_in(name, method, function, arrays, **fields):
    """The peer ``function(library, *arrays)`` in the library so named. `arrays` are NumPy's, CuPy's or None."""
    return Peer(f"{name} {method}", lambda: library_named(name).bind(function, *arrays), **fields)


@cache
def thread_pools():
    """To limit BLAS where its threads slow a peer down: one of tiny matrices, or with threads of its own."""
    return import_module("threadpoolctl").ThreadpoolController().select(user_api="blas")
