"""The kernels on a GPU."""

import importlib
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import cupy
import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.cuda import launch, teams, transfer
from gpuaurora._device.elementwise import elementwise
from gpuaurora._device.gpu import Gpu
from gpuaurora._device.host import to_host
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.threads import run_all
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array


class CudaBackend(KernelBackend, Gpu):
    xp = cupy
    size_classes = (1024, 1)
    scratch_size = 2**25
    widest_gram = teams.NARROW
    teams = teams

    def __init__(self, device: int) -> None:
        self.device, self.name = device, f"cuda:{device}"
        self.model = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
        self.shared_doubles = launch.shared_doubles(device)
        # A missing compiler or header shows here, once, instead of in the middle of a fit.
        with self.activate():
            cupy.RawKernel('extern "C" __global__ void probe() {}', "probe")((1,), (1,), ())

    def compile(self, spec: KernelSpec) -> Kernel:
        return launch.CudaKernel(spec)

    def prefers_library_qr(self, p: int, calls: int) -> bool:
        """The kernel factors many models at once, but on an H100 one of 5,000 x 500 takes as long as 18 in cuSOLVER.

        The rule for other widths is an estimate: the kernel's time grows as ``p^2`` or faster, and cuSOLVER's as p.
        """
        return p > 128 and calls <= p / 32

    def activate(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self.device)

    def holds(self, array: Array) -> bool:
        return isinstance(array, cupy.ndarray) and array.device.id == self.device

    def put(self, array: Array) -> Array:
        if self.holds(array):
            return array
        placed, copies = self.upload(to_host(array))
        run_all(copies)
        return placed

    def get(self, array: Array) -> Array:
        if array.nbytes < transfer.BUFFER:
            return array.get()
        out = np.empty(array.shape, array.dtype)
        run_all(self.download(array, out))
        return out

    def scipy(self, module: str) -> Any:
        return importlib.import_module(f"cupyx.scipy.{module}")  # on use, since it loads cuBLAS, cuSPARSE and cuSOLVER

    address = staticmethod(launch.address)
    free_bytes = staticmethod(transfer.free_bytes)
    upload = staticmethod(transfer.upload)
    download = staticmethod(transfer.download)


backend_of = cache(CudaBackend)


def _same(value: Value) -> Value:
    return value


@as_float64.register(cupy.ndarray)
def _widen(array: Array) -> Array:
    with array.device:
        if array.dtype == np.float32:
            return elementwise(backend_of(array.device.id), _same, array)
        return array.astype(float, copy=False)


def device_count() -> int:
    return cupy.cuda.runtime.getDeviceCount()


def current_device() -> int:
    return cupy.cuda.runtime.getDevice()
