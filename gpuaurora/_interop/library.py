"""Detects which array library a value belongs to, and opens that library's adapter."""

import sys
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array, is_cupy
from gpuaurora._device.choice import destination_of, gpu
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._interop.base import Library
from gpuaurora._types import Array

_KINDS = (
    ("torch", "torch", "Tensor"),
    ("jax", "jax", "Array"),
    ("jax", "jax.core", "Tracer"),
    ("jax", "jax.experimental.sparse", "JAXSparse"),
    ("cupy", "cupy", "ndarray"),
)
NUMPY_LIBRARY = Library("numpy", CPU)


@cache
def _name_of_kind(kind: type) -> str | None:
    if issubclass(kind, np.ndarray | np.generic):
        return "numpy"
    for name, module, base in _KINDS:
        if issubclass(kind, getattr(sys.modules.get(module), base, ())):
            return name
    return None


def name_of(value: object) -> str | None:
    """The name of the library that `value` is an array of, or None. No library is imported to find out."""
    return _name_of_kind(type(value))  # type: ignore[arg-type]


def open_library(library: str, example: Any = None, name: str = "an array") -> Library:
    """The adapter of a library, on the device of its array `example`, or else on its default device."""
    if library == "jax":
        from gpuaurora._interop.jax import jax_library  # on use, since JAX is optional

        return jax_library(example, name)
    if library == "torch":
        from gpuaurora._interop.torch import torch_library  # on use, since PyTorch is optional

        return torch_library(example, name)
    if library == "cupy":
        return Library(library, destination_of([example]) if is_cupy(example) else gpu())
    return NUMPY_LIBRARY


def library_of(value: Any, name: str = "an array") -> Library:
    return open_library(name_of(value) or "numpy", value, name)


def plain(value: Any, name: str) -> Array:
    """Any library's array, or a list, as a NumPy or CuPy array on the same device."""
    return as_array(library_of(value, name).view(value, name), name)
