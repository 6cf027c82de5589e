"""The kernels, compiled for this processor."""

import sys
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpuaurora._device.cpu import compiler
from gpuaurora._device.cpu import launch
from gpuaurora._least_squares.kernels import one_pass
from gpuaurora._device.cpu import teams
from gpuaurora._device.cpu.target import NATIVE
from gpuaurora._device.host import Host
from gpuaurora._device.host import is_on_host
from gpuaurora._device.host import to_host
from gpuaurora._device.launchers import KernelBackend
from gpuaurora._pspline import kernels as bands
from gpuaurora.optimization import _kernels as descent
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._device.teams import segments
from gpuaurora._device.fallback import NUMPY
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._batch.rows import Rows
from gpuaurora._batch.rows import collapse
from gpuaurora._batch.rows import readable
from gpuaurora._status import DeviceWarning, callers_level
from gpuaurora._device.threads import threads
from gpuaurora._types import Array


class CpuBackend(Host, KernelBackend):
    name = "cpu"
    model = f"{NATIVE.machine}, {NATIVE.level}"
    size_classes = (1024, 1)
    scratch_size = 2**20
    short_window = 32
    widest_gram = 0  # its Gram matrices are the exact ones of `one_pass`
    shared_doubles = sys.maxsize
    teams = teams
    sparse = NUMPY.sparse
    address = staticmethod(launch.address)
    nonzero_splines = staticmethod(NUMPY.bands.nonzero_splines)

    def __init__(self) -> None:
        super().__init__()
        self.works = True
        methods = [name for name, member in vars(KernelBackend).items() if callable(member) and name[0] != "_"]
        methods += ["fit_fastest", "fit_windows"]
        for owner, twin, names in (
            (self, NUMPY, methods),
            (self.bands, NUMPY.bands, bands.__all__),
            (self.descent, NUMPY.descent, descent.__all__),
        ):
            for name in names:
                setattr(owner, name, self._or_else(getattr(owner, name), getattr(twin, name)))

    @cached_property
    def _probe(self) -> object:
        return self._or_else(compiler.load, len)('extern "C" int probe() { return 0; }')

    def or_numpy(self) -> Host:
        """The backend for a call. A missing compiler shows here, before any work is cut up to suit the kernels."""
        return self if self._probe and self.works else NUMPY

    def _or_else(self, compiled: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler can also fail within a call, as when the disk fills. The twins share the kernels' records."""

        def primitive(*args: Any, **options: Any) -> Any:
            try:
                return (compiled if self.works else twin)(*args, **options)
            except compiler.CompileError as error:
                warned, self.works, self.name = not self.works, False, NUMPY.name
                if not warned:
                    message = f"Using NumPy, which is far slower, because kernels cannot be compiled: {error}"
                    warnings.warn(message, DeviceWarning, stacklevel=callers_level())
            return twin(*args, **options)

        return primitive

    def compile(self, recipe: Recipe) -> Kernel:
        return launch.CpuKernel(recipe)

    def holds(self, array: Array) -> bool:
        return is_on_host(array) and array.dtype == readable(array.dtype)

    def put(self, array: Array) -> Array:
        if self.holds(array):
            return array
        array = to_host(array)
        stored = collapse(array).astype(readable(array.dtype), copy=False)
        return stored if stored.shape == array.shape else np.broadcast_to(stored, array.shape)

    def fit(self, rows: Rows, solution: Solution, settings: Settings, by_cholesky: bool = False) -> None:
        (self.fit_fastest if by_cholesky else super().fit)(rows, solution, settings)

    def fit_fastest(self, rows: Rows, solution: Solution, settings: Settings) -> None:
        if one_pass.suits(rows):
            one_pass.fit(self, rows, solution, settings)
        else:
            self.fit(rows, solution, settings)

    def fit_windows(self, rows: Rows, solution: Solution, settings: Settings, fan: int, levels: int) -> None:
        if rows.p <= launch.WIDEST_PACK:
            one_pass.launch(self, self.in_launch_order(rows, True), (solution, settings), fan, levels)
        else:
            super().fit_windows(rows, solution, settings, fan, levels)

    def span_cross(self, rows: Rows, fan: int, levels: int, words: int = 2) -> Array:
        if rows.p <= launch.WIDEST_PACK and words == 2:
            return one_pass.launch(self, rows, None, fan, levels)[:, 0]
        return super().span_cross(rows, fan, levels, words)

    def piece_rows(self, n: int, p: int) -> int | None:
        """Whole segments, so that their number changes no bit, and enough of them for every core."""
        length, parts = segments(n)
        wanted = max(threads() * self.scratch_size // (length * (p + 2)), self.least_jobs(p)) if parts > 2 else 1
        return length * wanted if parts > 2 * wanted else None

    def least_jobs(self, p: int) -> int:
        """Those that keep the cores busy."""
        return 2 * threads() * (NATIVE.pack if p <= launch.WIDEST_PACK else 1)

    def in_launch_order(self, rows: Rows, are_windows: bool = False) -> Rows:
        """A pack takes as long as its longest model, so ragged ones go by length. Windows go beside those that share
        their rows."""
        if rows.height is None or rows.count <= NATIVE.pack or (are_windows and rows.order is None):
            return rows
        end = rows.per_model(np, rows.extras["end"])[:, 0]
        lengths = end - rows.per_model(np, rows.extras["begin"])[:, 0]
        if are_windows:
            order = np.argsort(end + rows.numbers(np) // rows.batch[-1] * (end.max() + 1))
        elif lengths.mean() < 0.9 * lengths.max():
            order = np.argsort(lengths.astype(np.uint16), kind="stable")  # NumPy sorts 16 bits by radix
        else:
            return rows
        return rows.only(order if rows.models is None else rows.models[order])


CPU = CpuBackend()
