"""The primitives as CUDA kernels. Only this package imports CuPy."""

from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np

from gpuaurora._backend.cuda import (
    bands,
    cross,
    descent,
    elementwise,
    householder,
    irls,
    least_squares,
    products,
    sparse,
    teams,
    transfer,
)
from gpuaurora._backend.gpu_protocol import Gpu
from gpuaurora._backend.numpy import CPU
from gpuaurora._irls.state import Limits, Scheme
from gpuaurora._records import Settings, Solution
from gpuaurora._rows import Rows
from gpuaurora._threads import run_all
from gpuaurora._types import Array


class CudaBackend(Gpu):
    xp = cupy
    size_classes = (1024, 1)
    scratch_size = 2**25
    widest_gram = teams.NARROW
    bands = bands
    descent = descent
    sparse = sparse

    def __init__(self, device: int) -> None:
        self.device, self.name = device, f"cuda:{device}"
        self.model = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
        # A missing compiler or header shows here, once, instead of in the middle of a fit.
        with self.activate():
            cupy.RawKernel('extern "C" __global__ void probe() {}', "probe")((1,), (1,), ())

    def activate(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self.device)

    def holds(self, array: Array) -> bool:
        return isinstance(array, cupy.ndarray) and array.device.id == self.device

    def put(self, array: Array) -> Array:
        if self.holds(array):
            return array
        placed, copies = self.upload(CPU.put(array))
        run_all(copies)
        return placed

    def get(self, array: Array) -> Array:
        if array.nbytes < transfer.BUFFER:
            return array.get()
        out = np.empty(array.shape, array.dtype)
        run_all(self.download(array, out))
        return out

    def segment_rows(self, n: int) -> int:
        return teams.segments(n)[0]

    free_bytes = staticmethod(transfer.free_bytes)
    upload = staticmethod(transfer.upload)
    download = staticmethod(transfer.download)
    fold_parts = staticmethod(least_squares.fold)
    merge = staticmethod(least_squares.merge)
    gram_parts = staticmethod(least_squares.gram)
    solve = staticmethod(least_squares.solve)
    gradient_parts = staticmethod(least_squares.gradient)
    correct = staticmethod(least_squares.correct)
    span_cross = staticmethod(cross.span_cross)
    scan_cross = staticmethod(cross.scan_cross)
    factor_cross = staticmethod(cross.factor_cross)
    cross_gradient = staticmethod(cross.cross_gradient)
    sweep_parts = staticmethod(irls.sweep)
    advance = staticmethod(irls.advance)
    cholesky = staticmethod(irls.cholesky_factors)
    dot = staticmethod(products.dot)
    leverage = staticmethod(elementwise.leverage)
    map = staticmethod(elementwise.apply)
    qr = staticmethod(householder.qr)
    apply_q = staticmethod(householder.apply_q)

    def fit(self, rows: Rows, solution: Solution, settings: Settings, by_cholesky: bool = False) -> None:
        if by_cholesky or not least_squares.fit_at_once(rows, solution, settings, False):
            super().fit(rows, solution, settings, by_cholesky)

    def fit_shared(self, rows: Rows, solution: Solution) -> None:
        if not least_squares.fit_at_once(rows, solution, Settings(0.0), True):
            super().fit_shared(rows, solution)

    def iterate(self, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> None:
        if not irls.iterate_at_once(rows, solution, scheme, limits):
            super().iterate(rows, solution, scheme, limits)


def device_count() -> int:
    return cupy.cuda.runtime.getDeviceCount()


def current_device() -> int:
    return cupy.cuda.runtime.getDevice()
