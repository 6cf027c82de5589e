"""What differs between NumPy, CuPy, PyTorch, JAX and Dask. Each is imported on use."""

import os
from functools import cache, partial
from importlib import import_module

import numpy as np

from bench.case import Peer

CHUNKS = 4  # of a Dask array


class Library:
    """NumPy, from which the others differ."""

    xp, special_module = np, "scipy.special"

    @property
    def special(self):
        return import_module(self.special_module)

    def view(self, array):
        """A NumPy or CuPy array as this library has it, without a copy."""
        return array

    def views(self, arrays):
        return [None if array is None else self.view(array) for array in arrays]

    def finished(self, *arrays):
        """These results, once a lazy or asynchronous library has worked them out."""
        return arrays

    def bind(self, function, *arrays):
        """The call to time: ``function(library, *arrays)``."""
        return partial(function, self, *self.views(arrays))

    def repeat(self, step, state):
        """Apply `step` for as long as the state's first entry is true."""
        while state[0]:
            state = step(state)
        return state

    def solve(self, gram, moment):
        """For positive definite matrices, and a vector each."""
        return self.xp.linalg.solve(gram, moment[..., None])[..., 0]

    def invert(self, gram):
        return self.xp.linalg.inv(gram)

    def invert_triangle(self, R):
        return self.xp.linalg.inv(R)

    def triangle(self, A):
        return self.xp.linalg.qr(A, mode="r")

    def squares(self, A):
        """Summed along the last axis."""
        return self.xp.einsum("...j,...j->...", A, A)

    def less_product(self, C, A, B):
        """``C - A @ B``, with one new array."""
        product = A @ B
        return self.xp.subtract(C, product, out=product)

    def as_type(self, array, dtype):
        return array.astype(dtype, copy=False)

    def windows(self, array, window):
        """Along the first axis. The rows of a window are on a new last one."""
        return self.xp.lib.stride_tricks.sliding_window_view(array, window, axis=0)

    def sum_by(self, labels, terms, count):
        """Sum each row of `terms` by label."""
        return self.xp.stack([self.xp.bincount(labels, values, minlength=count) for values in terms])


class CuPy(Library):
    special_module = "cupyx.scipy.special"

    def __init__(self):
        self.xp = import_module("cupy")


class PyTorch(Library):
    """The ``_ex`` functions do not wait for the GPU to look for failures."""

    special_module = "torch.special"

    def __init__(self):
        self.xp = import_module("torch")

    def view(self, array):
        self.xp.cuda.empty_cache()
        return self.xp.from_dlpack(array)

    def solve(self, gram, moment):
        return self.xp.cholesky_solve(moment[..., None], self.xp.linalg.cholesky_ex(gram).L)[..., 0]

    def invert(self, gram):
        return self.xp.linalg.inv_ex(gram).inverse

    def invert_triangle(self, R):
        identity = self.xp.eye(R.shape[-1], dtype=R.dtype, device=R.device)
        return self.xp.linalg.solve_triangular(R, identity, upper=True)

    def triangle(self, A):
        return self.xp.linalg.qr(A, "r").R

    def squares(self, A):
        return self.xp.linalg.vector_norm(A, dim=-1).square()

    def less_product(self, C, A, B):
        return self.xp.addmm(C, A, B, alpha=-1)

    def as_type(self, array, dtype):
        return array.to(dtype)

    def windows(self, array, window):
        return array.unfold(0, window, 1)


class Uploading(PyTorch):
    """PyTorch on the GPU, for inputs and results on the host."""

    def bind(self, function, *arrays):
        tensors = self.views(arrays)
        return lambda: [a.cpu().numpy() for a in function(self, *(t if t is None else t.cuda() for t in tensors))]


class Jax(Library):
    special_module = "jax.scipy.special"

    def __init__(self):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory
        self.jax, self.xp = import_module("jax"), import_module("jax.numpy")
        self.jax.config.update("jax_enable_x64", True)

    def view(self, array):
        return self.xp.from_dlpack(array)

    def finished(self, *arrays):
        return self.jax.block_until_ready(arrays)

    def bind(self, function, *arrays):
        compiled, arrays = self.jax.jit(partial(function, self)), self.views(arrays)
        return lambda: self.finished(*compiled(*arrays))

    def repeat(self, step, state):
        return self.jax.lax.while_loop(lambda state: state[0], step, state)

    def solve(self, gram, moment):
        factor = self.xp.linalg.cholesky(gram, symmetrize_input=False)
        return self.jax.scipy.linalg.cho_solve((factor, True), moment[..., None])[..., 0]

    def less_product(self, C, A, B):
        return C - A @ B

    def windows(self, array, window):
        rows = self.xp.arange(len(array) - window + 1)[:, None] + self.xp.arange(window)
        return self.xp.moveaxis(array[rows], 1, -1)

    def sum_by(self, labels, terms, count):
        return self.jax.ops.segment_sum(terms.T, labels, count).T


class Dask(Library):
    """Arrays are cut along their first axis, and a peer runs NumPy's code on each block of models."""

    def view(self, array, chunks=CHUNKS):
        import dask.array as da

        return da.from_array(array, (-(-len(array) // chunks), *array.shape[1:]), name=False, asarray=False)

    def finished(self, *arrays):
        return import_module("dask").compute(*arrays)

    def bind(self, function, X, y, *absent):
        import dask.array as da

        def block(X, y):
            return np.stack(function(self, X, y, *absent), axis=1)

        indexed = self.view(X), "bnp", self.view(y), "bn"
        lazy = partial(da.blockwise, block, "bfp", *indexed, new_axes={"f": 2}, concatenate=True, meta=X[:0])
        return lambda: tuple(lazy().compute().swapaxes(0, 1))


@cache
def library_named(name):
    kinds = {
        "NumPy": Library,
        "CuPy": CuPy,
        "PyTorch": PyTorch,
        "uploading PyTorch": Uploading,
        "JAX": Jax,
        "Dask": Dask,
    }
    return kinds[name]()


def peer_in(name, method, function, arrays, **fields):
    """The peer ``function(library, *arrays)`` in the library so named. `arrays` are NumPy's, CuPy's or None."""
    return Peer(f"{name} {method}", lambda: library_named(name).bind(function, *arrays), **fields)


@cache
def _thread_pools():
    import_module("scipy.linalg")  # which has a BLAS of its own
    return import_module("threadpoolctl").ThreadpoolController()


def one_blas_thread():
    """A context for peers that BLAS's threads slow down: those of tiny matrices, or with threads of their own."""
    return _thread_pools().limit(limits=1, user_api="blas")
