"""One test body runs on NumPy, on the compiled CPU and on a GPU: the real one if there is one, else the emulator.

Set GPUAURORA_TEST_EMULATE=1 to use the emulator even beside a real GPU, and for every case.
"""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import cupy
import numpy as np
import pytest

from gpuaurora._device import choice
from tests import emulator


@dataclass(frozen=True)
class Backend:
    name: str  # "numpy", "cpu", "emulated" or "cuda"
    xp: ModuleType

    @property
    def device(self):
        """As `fit.device` gives it."""
        return self.name if self.xp is np else "cuda:0"

    @property
    def engine(self):
        """The package's own object."""
        return choice.choose(self.device, choice.CPU)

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


# Subprocesses inherit this, so the tests never touch the user's own cache.
os.environ.setdefault("GPUAURORA_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "kernels"))

NUMPY, CPU = Backend("numpy", np), Backend("cpu", np)
if os.environ.get("GPUAURORA_TEST_EMULATE") != "1" and real_gpu_usable():
    GPU = Backend("cuda", cupy)
else:
    GPU = Backend("emulated", emulator.cupy)
    emulator.install()


def pytest_report_header():
    return f"backends: {NUMPY.name}, {CPU.name}, {GPU.name}"


@pytest.fixture(params=[NUMPY, CPU, GPU], ids=lambda backend: backend.name)
def backend(request, monkeypatch):
    """Each backend in turn, as the default device."""
    monkeypatch.setenv("GPUAURORA_DEVICE", request.param.device)
    return request.param


@pytest.fixture(params=[NUMPY, CPU], ids=lambda backend: backend.name)
def host(request, monkeypatch):
    """Each backend whose arrays are NumPy's, as the default device."""
    monkeypatch.setenv("GPUAURORA_DEVICE", request.param.device)
    return request.param


@pytest.fixture(params=[CPU, GPU], ids=lambda backend: backend.name)
def kernels(request, monkeypatch):
    """Each backend that runs the kernels, as the default device."""
    monkeypatch.setenv("GPUAURORA_DEVICE", request.param.device)
    return request.param


@pytest.fixture(params=[GPU], ids=lambda backend: backend.name)
def gpu(request, monkeypatch):
    """The real or emulated GPU, as the default device."""
    monkeypatch.setenv("GPUAURORA_DEVICE", "cuda")
    return request.param


def pytest_collection_modifyitems(config, items):
    """The emulator is slow, and the CPU runs the same kernels. So of a test for both, it takes one case in four."""
    if os.environ.get("GPUAURORA_TEST_EMULATE") == "1" or GPU.name == "cuda":
        return
    seen, kept, left = set(), [], []
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        is_emulated = any(given.get(fixture) is GPU for fixture in ("backend", "kernels"))
        is_left = is_emulated and item.function in seen and zlib.crc32(item.nodeid.encode()) % 4
        (left if is_left else kept).append(item)
        if is_emulated:
            seen.add(item.function)
    items[:] = kept
    config.hook.pytest_deselected(items=left)
