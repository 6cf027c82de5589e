"""One test body runs on NumPy and on a GPU: the real one where there is one, otherwise the emulator.

Set GPUAURORA_TEST_EMULATE=1 to use the emulator even beside a real GPU.
"""

import os
from dataclasses import dataclass
from types import ModuleType

import cupy
import numpy as np
import pytest

from gpuaurora import _crossover
from tests import emulator


@dataclass(frozen=True)
class Backend:
    name: str  # "numpy", "emulated" or "cuda"
    xp: ModuleType

    def put(self, host_array):
        """A copy of a host array on this backend, in the same dtype."""
        return self.xp.array(host_array)

    def get(self, array):
        """The NumPy value of an array, which must belong to this backend."""
        if self.xp is np:
            assert isinstance(array, np.ndarray | np.generic), f"expected a NumPy array, got {type(array)}"
            return np.asarray(array)
        assert isinstance(array, self.xp.ndarray), f"expected a device array, got {type(array)}"
        return array.get()


def real_gpu_usable():
    try:
        return cupy.cuda.runtime.getDeviceCount() > 0
    except cupy.cuda.runtime.CUDARuntimeError:
        return False


CPU = Backend("numpy", np)
if os.environ.get("GPUAURORA_TEST_EMULATE") != "1" and real_gpu_usable():
    GPU = Backend("cuda", cupy)
else:
    GPU = Backend("emulated", emulator.cupy)
    emulator.install()


def pytest_report_header():
    return f"backends: {CPU.name}, {GPU.name}"


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    """The device that host inputs go to depends on what has run before."""
    monkeypatch.setattr(_crossover, "_compiled", set())
    monkeypatch.setattr(_crossover, "_forgone", {})


@pytest.fixture(params=[CPU, GPU], ids=lambda backend: backend.name)
def backend(request, monkeypatch):
    """Each backend in turn, as the default device."""
    monkeypatch.setenv("GPUAURORA_DEVICE", "cpu" if request.param is CPU else "cuda")
    return request.param


@pytest.fixture(params=[GPU], ids=lambda backend: backend.name)
def gpu(request, monkeypatch):
    """The real or emulated GPU, as the default device."""
    monkeypatch.setenv("GPUAURORA_DEVICE", "cuda")
    return request.param
