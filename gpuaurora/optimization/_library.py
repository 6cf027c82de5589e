"""What the minimisers need of the library that a loss is written in, beyond the exchange of its arrays."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.arguments import as_array
from gpuaurora._interop.base import FOREIGN, Library
from gpuaurora._interop.library import name_of, open_library

_NAMES = {"numpy": "numpy", "cupy": "cupy", "jax": "jax", "jax.numpy": "jax", "pytorch": "torch", "torch": "torch"}


class Autodiff(NamedTuple):
    """Each takes a loss, its `args` and its `kwargs`, and gives a function of the parameters."""

    gradient: Callable[..., Callable[[Any], tuple[Any, Any]]]  # which returns the loss and its gradient
    hessian: Callable[..., Callable[[Any], Any]]  # which returns each problem's Hessian


def requested(backend: object) -> str | None:
    """The library that the caller's `backend` names."""
    name = backend.__name__ if isinstance(backend, ModuleType) else backend
    if name is None:
        return None
    if not isinstance(name, str) or name.lower() not in _NAMES:
        raise ValueError(f'backend must be "numpy", "cupy", "jax", "pytorch", that module, or None; not {backend!r}')
    return _NAMES[name.lower()]


def open_for_loss(name: str, *values: Any) -> Library:
    """The library `name`, on the device of the first of `values` that is its array, or else on its default one."""
    if name in FOREIGN:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise ImportError(f'backend "{name}" needs the package {name}: install it, or pass backend=None') from error
    return open_library(name, next((value for value in values if name_of(value) == name), None))


def autodiff_of(library: Library) -> Autodiff | None:
    """The automatic differentiation of `library`, if any. It is imported on use, as the library is optional."""
    if library.name == "jax":
        from gpuaurora.optimization._jax import jax_gradient, jax_hessian

        return Autodiff(jax_gradient, jax_hessian)
    if library.name == "torch":
        from gpuaurora.optimization._torch import torch_gradient, torch_hessian

        return Autodiff(torch_gradient, torch_hessian)
    return None


def as_argument(library: Library, value: Any) -> Any:
    """One of the loss's extra arguments. Only a plain array of numbers is moved to where the loss runs."""
    if library.name != "numpy" and type(value) is np.ndarray and value.dtype.kind in "fiub":
        value = library.adopt(as_array(value, "an argument"))
    # PyTorch refuses a matrix product of float32 data with float64 parameters.
    return value.double() if library.name == name_of(value) == "torch" and value.is_floating_point() else value
