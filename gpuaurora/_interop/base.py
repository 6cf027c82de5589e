"""The interface to an array library on one device: views of its arrays, conversion of results, and its streams."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gpuaurora._device.backend import Backend
from gpuaurora._types import Array, Shape

FOREIGN = ("jax", "torch")  # the libraries whose arrays must be converted to and from NumPy's or CuPy's
_PRECEDENCE = ("numpy", "cupy", *FOREIGN)


class Library:
    """NumPy or CuPy on one device. The subclasses for PyTorch and JAX share memory with these."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.backend = name, backend
        self.is_foreign = name in FOREIGN
        self.precedence = (not backend.on_host, _PRECEDENCE.index(name))  # the greatest in a call gets the results

    def context(self) -> AbstractContextManager[Any]:
        """A context in which the library computes in float64, and makes ordinary arrays."""
        return nullcontext()

    def stream(self) -> Any:
        """The CuPy stream on which to use this library's GPU arrays. The GPU must be active."""
        return self.backend.xp.cuda.get_current_stream()

    def synchronize(self) -> None:
        """Called after a call has read this library's GPU arrays: waits, if needed, until they may be freed."""

    def view(self, value: Any, name: str) -> Array:
        """A dense array of this library as one of `backend`, on the same memory unless its dtype must be widened."""
        return value

    def view_matrix(self, value: Any, name: str) -> Any:
        """Like `view`, but a sparse matrix becomes one of `backend`."""
        return value

    def give(self, array: Array) -> Any:
        """This library's array from a writable, C-contiguous one of `backend`, or from an empty one of NumPy's."""
        return array

    def export(self, array: Array) -> Any:
        """Like `give`, for a result: it may have any strides, and the caller may keep it for any time."""
        return array

    def matrix(self, data: Any, indices: Any, indptr: Any, shape: Shape) -> Any:
        """This library's sparse matrix, from its own arrays of canonical compressed rows."""
        return self.backend.scipy("sparse").csr_array((data, indices, indptr), shape=shape)

    def adopt(self, array: Array) -> Any:
        """A copy, in this library, of a NumPy or CuPy array from any device."""
        with self.backend.activate(), self.context():
            return self.give(self.backend.put(array).copy())
