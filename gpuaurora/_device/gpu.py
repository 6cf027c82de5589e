"""The extra interface of a backend whose device has its own memory."""

from abc import abstractmethod
from collections.abc import Callable

from gpuaurora._device.backend import Backend
from gpuaurora._types import Array

Copies = list[Callable[[], None]]  # independent copy tasks, which a thread pool may run in any order


class Gpu(Backend):
    @abstractmethod
    def free_bytes(self) -> int:
        """The device memory that can still be allocated."""

    @abstractmethod
    def upload(self, array: Array) -> tuple[Array, Copies]:
        """Allocate a device array for the host's `array`. Returns it, and the copy tasks that must run to fill it."""

    @abstractmethod
    def download(self, array: Array, out: Array) -> Copies:
        """The tasks that copy `array` into the host's `out`, after the work now queued on the current stream."""
