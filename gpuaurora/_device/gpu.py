"""What a device with memory of its own provides, beside the primitives."""

from abc import abstractmethod
from collections.abc import Callable

from gpuaurora._device.backend import Backend
from gpuaurora._types import Array

Copies = list[Callable[[], None]]  # for the threads of a pool to run, in any order


class Gpu(Backend):
    @abstractmethod
    def free_bytes(self) -> int:
        """What can still be allocated."""

    @abstractmethod
    def upload(self, array: Array) -> tuple[Array, Copies]:
        """Room for a host array, and the copies that fill it."""

    @abstractmethod
    def download(self, array: Array, out: Array) -> Copies:
        """The copies that bring `array` into the host's `out`, after the work that is on the current stream now."""
