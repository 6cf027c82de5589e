"""The array libraries that callers use, and which one a value belongs to."""

import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array, is_cupy
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import gpu, home_of
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._types import Array, Shape

FOREIGN = ("jax", "torch")
_PRECEDENCE = ("numpy", "cupy", *FOREIGN)
_KINDS = (
    ("torch", "torch", "Tensor"),
    ("jax", "jax", "Array"),
    ("jax", "jax.core", "Tracer"),
    ("jax", "jax.experimental.sparse", "JAXSparse"),
    ("cupy", "cupy", "ndarray"),
)


class Library:
    """NumPy or CuPy, on one device. Subclasses are libraries whose arrays share memory with these."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.backend = name, backend
        self.is_foreign = name in FOREIGN
        self.precedence = (not backend.on_host, _PRECEDENCE.index(name))  # the greatest in a call gets the results

    def context(self) -> AbstractContextManager[Any]:
        """What makes the library compute in float64, for as long as it lasts."""
        return nullcontext()

    def stream(self) -> Any:
        """The stream that work on this library's GPU arrays goes on. The GPU must be active."""
        return self.backend.xp.cuda.get_current_stream()

    def settle(self) -> None:
        """End a call that read this library's GPU arrays, so that the caller may free them."""

    def view(self, value: Any, name: str) -> Array:
        """A dense array of this library as one of `backend`, on the same memory unless its dtype must be widened."""
        return value

    def view_matrix(self, value: Any, name: str) -> Any:
        """Like `view`, but a sparse matrix becomes one of `backend`."""
        return value

    def give(self, array: Array) -> Any:
        """A writable, C-contiguous array of `backend`, or an empty one of NumPy's, as one of this library."""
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


NUMPY = Library("numpy", CPU)


@cache
def _name_of_kind(kind: type) -> str | None:
    if issubclass(kind, np.ndarray | np.generic):
        return "numpy"
    for name, module, base in _KINDS:
        if issubclass(kind, getattr(sys.modules.get(module), base, ())):
            return name
    return None


def name_of(value: object) -> str | None:
    """The library that `value` is an array of. None is imported to find out."""
    return _name_of_kind(type(value))  # type: ignore[arg-type]


def open_library(library: str, example: Any = None, name: str = "an array") -> Library:
    """A library, on the device of its array `example`, or else on its default one."""
    if library in FOREIGN:
        return importlib.import_module(f"gpuaurora._interop.{library}").on_device_of(example, name)
    if library == "cupy":
        return Library(library, home_of([example]) if is_cupy(example) else gpu())
    return NUMPY


def library_of(value: Any, name: str = "an array") -> Library:
    return open_library(name_of(value) or "numpy", value, name)


def plain(value: Any, name: str) -> Array:
    """Any library's array, or a list, as a NumPy or CuPy array on the same device."""
    return as_array(library_of(value, name).view(value, name), name)
