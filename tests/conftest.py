"""One test body runs on NumPy, on the compiled CPU and on a GPU: the real one if there is one, else the emulator.

Set GPUAURORA_TEST_EMULATE=1 to use the emulator even beside a real GPU.
"""

import gc
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import cupy
import numpy as np
import pytest

from gpuaurora._device import choice
from tests import emulator, unoptimised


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

EVERY_CASE = os.environ.get("GPUAURORA_TEST_EVERY_CASE") == "1"
NUMPY, CPU = Backend("numpy", np), Backend("cpu", np)
if os.environ.get("GPUAURORA_TEST_EMULATE") != "1" and real_gpu_usable():
    GPU = Backend("cuda", cupy)
else:
    GPU = Backend("emulated", emulator.cupy)
    emulator.install()


def pytest_configure():
    if not EVERY_CASE:
        unoptimised.install()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through every module and test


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
    """Compiling takes most of the time, so a default run leaves some cases out.

    Of a test that the CPU also runs, the emulator takes the first case. A test that is marked `sampled` runs one case
    in four on each backend that compiles.
    """
    if EVERY_CASE:
        return
    seen, kept, left = Counter(), [], []
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        backend = next((given[name] for name in ("backend", "kernels", "host") if name in given), None)
        is_sampled = backend != NUMPY and item.get_closest_marker("sampled") is not None
        earlier = seen[item.function, backend]
        if backend is not None and backend.name == "emulated":
            is_left, seen[item.function, backend] = earlier > 0, 1
        else:
            is_left, seen[item.function, backend] = is_sampled and earlier % 4 > 0, earlier + is_sampled
        (left if is_left else kept).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=left)
