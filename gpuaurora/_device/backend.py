"""The `Backend` interface, and primitives: operations that have both a kernel and a NumPy twin."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from gpuaurora._batch.rows import Rows
from gpuaurora._types import Array

PrimitiveParams = ParamSpec("PrimitiveParams")
PrimitiveResult = TypeVar("PrimitiveResult")


class Backend(ABC):
    """One device. Code above this package reads these attributes, and never asks which device it has."""

    name: str  # as `fit.device` gives it
    model: str  # the hardware
    xp: Any  # the array module: NumPy or CuPy
    on_host = False  # whether its arrays are in the host's memory, so that nothing need be transferred or awaited
    copies_rows = (
        False  # whether its primitives copy the rows of groups, windows and scans, instead of reading in place
    )
    # ragged models are fitted in classes of similar length: (the rows of the smallest class, the number of classes per
    # doubling of the rows)
    size_classes: tuple[int, int]
    scratch_size: int  # the limit on the temporaries of one chunk of work, in doubles
    short_window = 256  # rolling windows of up to this many rows are read directly, not summed from a tree of blocks
    widest_gram: float = 0  # the most columns for which it can form X'X in plain float64
    widest_pack = 0  # the most columns for which a thread fits a pack of models, one per SIMD lane
    series_chunk = 2**22  # the points of a long series that are smoothed at a time; affects rounding

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """The context that all work on this device runs in."""

    @abstractmethod
    def holds(self, array: Array) -> bool:
        """Whether `array` is on this device."""

    @abstractmethod
    def put(self, array: Array) -> Array:
        """`array` on this device, in its own dtype. It is not copied if it is here already."""

    @abstractmethod
    def get(self, array: Array) -> Array:
        """One of this device's arrays, as NumPy's."""

    @abstractmethod
    def scipy(self, module: str) -> Any:
        """A module of SciPy, such as "sparse", or its counterpart for this device's arrays."""

    @abstractmethod
    def run(self, launcher: Callable[..., Any], twin: Callable[..., Any], args: tuple, options: dict) -> Any:
        """Run a primitive, by its kernel or by its NumPy twin."""

    def prefers_library_qr(self, p: int, calls: int) -> bool:
        """Whether this many `calls` of `update_r`, one after another, would factor `p` columns faster than a kernel."""
        return False

    def update_r(self, R: Array, blocks: tuple[Array, ...]) -> Array:
        """The R factor of `R` stacked on `blocks` of rows, by the device's LAPACK. The CPU overwrites both."""
        return self.xp.linalg.qr(self.xp.concatenate([R.T, *(block.T for block in blocks)], axis=1).T, mode="r")

    def chunk_rows(self, n: int, p: int) -> int | None:
        """The rows per row chunk of an ``(n, p)`` model, or None if the backend does not split it by shape alone."""
        return None

    def least_jobs(self, p: int) -> int:
        """The fewest models, or row segments, of `p` columns that a launch needs to occupy the host's cores."""
        return 1

    @property
    def device_kind(self) -> str:
        """`name` without a GPU's number. As a `device` option, it lets another process use its own current GPU."""
        return self.name.partition(":")[0]

    def in_launch_order(self, rows: Rows) -> Rows:
        """The same models, reordered to run fastest. Only for kernels that store results by model index."""
        return rows


def primitive(
    twin: Callable[..., Any],
) -> Callable[
    [Callable[Concatenate[Any, PrimitiveParams], PrimitiveResult]],
    Callable[Concatenate[Backend, PrimitiveParams], PrimitiveResult],
]:
    """Decorate a kernel's launcher to run on any backend. `twin` is its NumPy equivalent, and takes no backend."""

    def decorate(launcher: Callable[..., PrimitiveResult]) -> Callable[..., PrimitiveResult]:
        @wraps(launcher)
        def on(backend: Backend, /, *args: Any, **options: Any) -> PrimitiveResult:
            return backend.run(launcher, twin, args, options)

        return on

    return decorate


def unfused(*_: object) -> bool:
    """The twin of a kernel that fuses several primitives. Returns False, so that the caller runs them one by one."""
    return False
