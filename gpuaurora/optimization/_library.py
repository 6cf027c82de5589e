"""The array libraries that a loss may be written in, and the way to and from the arrays that the minimisers hold."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from gpuaurora._arrays import as_array, is_cupy
from gpuaurora._backend.numpy import CPU
from gpuaurora._backend.protocol import Backend
from gpuaurora._dispatch import gpu, home_of
from gpuaurora._types import Array

_NAMES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax", "jax.numpy": "jax", "pytorch": "torch", "torch": "torch"}


class Library:
    """NumPy or CuPy, on one device. Subclasses are libraries whose arrays share memory with these."""

    differentiates = False

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self.backend = name, backend

    def context(self) -> AbstractContextManager[Any]:
        """What makes the library compute in float64, for as long as it lasts."""
        return nullcontext()

    def give(self, array: Array) -> Any:
        """An array of `backend` as one of this library."""
        return array

    def view(self, value: Any) -> Array:
        """An array of this library as one of `backend`."""
        return value

    def adopt(self, array: Array) -> Any:
        """A copy, in this library, of a NumPy or CuPy array from any device."""
        with self.backend.activate(), self.context():
            return self.give(self.backend.put(array).copy())

    def argument(self, value: Any) -> Any:
        """One of the loss's extra arguments. Only a plain array of numbers is moved to where the loss runs."""
        movable = self.name != "numpy" and type(value) is np.ndarray and value.dtype.kind in "fiub"
        return self.adopt(as_array(value, "an argument")) if movable else value

    def gradient_of(self, loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], tuple[Any, Any]]:
        """A function of the parameters that returns the loss and its gradient."""
        raise NotImplementedError

    def hessian_of(self, loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], Any]:
        """A function of the parameters that returns each problem's Hessian."""
        raise NotImplementedError


def name_of(value: object) -> str | None:
    """The library that `value` is an array of. None is imported to find out."""
    if isinstance(value, np.ndarray | np.generic):
        return "numpy"
    for name, kind in (("jax", "Array"), ("torch", "Tensor")):
        if isinstance(value, getattr(sys.modules.get(name), kind, ())):
            return name
    return "cupy" if is_cupy(value) else None


def requested(backend: object) -> str | None:
    """The library that the caller's `backend` names."""
    name = backend.__name__ if isinstance(backend, ModuleType) else backend
    if name is None:
        return None
    if not isinstance(name, str) or name.lower() not in _NAMES:
        raise ValueError(f'backend must be "numpy", "cupy", "jax", "pytorch", that module, or None; not {backend!r}')
    return _NAMES[name.lower()]


def open_library(name: str, *values: Any) -> Library:
    """The library `name`, on the device of the first of `values` that is its array, or else on its default one."""
    example = next((value for value in values if name_of(value) == name), None)
    if name == "numpy":
        return Library(name, CPU)
    if name == "cupy":
        return Library(name, gpu() if example is None else home_of([example]))
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f'backend "{name}" needs the package {name}: install it, or pass backend=None') from error
    return importlib.import_module(f"gpuaurora.optimization._{name}").on_device_of(example)


def library_of(value: Any) -> Library:
    return open_library(name_of(value) or "numpy", value)


def plain(value: Any, name: str) -> Array:
    """Any library's array, or a list, as a NumPy or CuPy array on the same device."""
    return as_array(library_of(value).view(value), name)
