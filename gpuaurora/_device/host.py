"""The base of the backends that use NumPy arrays, and the NumPy backend, which runs each primitive's twin."""

import importlib
import math
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuaurora._batch.broadcasting import collapse
from gpuaurora._device.backend import Backend
from gpuaurora._types import Array


def is_on_host(array: Array) -> bool:
    return isinstance(array, (np.ndarray, np.generic))


def to_host(array: Array) -> Array:
    """`array` as a NumPy array. Broadcast axes stay broadcast, and are not transferred in full."""
    if is_on_host(array):
        return array
    with array.device:
        return np.broadcast_to(collapse(array).get(), array.shape)


class Host(Backend):
    on_host = True
    model = platform.machine()
    xp = np

    def activate(self) -> AbstractContextManager[Any]:
        # A bad model's NaN and overflow are reported through its status.
        return np.errstate(all="ignore")

    def holds(self, array: Array) -> bool:
        return is_on_host(array)

    def put(self, array: Array) -> Array:
        return to_host(array)

    def get(self, array: Array) -> Array:
        return array

    def scipy(self, module: str) -> Any:
        return importlib.import_module(f"scipy.{module}")


class NumpyBackend(Host):
    name = "numpy"
    copies_rows = True
    size_classes = (8, 2)
    scratch_size = 2**19
    widest_gram = math.inf
    series_chunk = 2**16

    def run(self, launcher: Callable[..., Any], twin: Callable[..., Any], args: tuple, options: dict) -> Any:
        return twin(*args, **options)

    def chunk_rows(self, n: int, p: int) -> int | None:
        """Enough rows of ``[X | y | 1]`` to fill the scratch. This choice affects the rounding of a tall model."""
        row_chunk = max(self.scratch_size // (p + 2), 16 * (p + 2))
        return row_chunk if n >= 2 * row_chunk else None


NUMPY = NumpyBackend()
