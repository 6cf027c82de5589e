"""What the two backends whose arrays are NumPy's have in common."""

import platform
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._batch.rows import collapse
from gpuaurora._types import Array


def is_on_host(array: Array) -> bool:
    return isinstance(array, (np.ndarray, np.generic))


def to_host(array: Array) -> Array:
    """As NumPy's. An axis that is broadcast is not spelled out."""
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
