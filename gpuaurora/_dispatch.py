"""Chooses the device that a call runs on, and the one that its results go to."""

import ctypes
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterable
from functools import cache

from gpuaurora._arrays import check_width, is_cupy
from gpuaurora._backend.numpy import CPU
from gpuaurora._backend.protocol import Backend
from gpuaurora._crossover import Workload, gpu_gains, note_compiled
from gpuaurora._status import DeviceError, DeviceWarning, callers_level
from gpuaurora._types import Array


@cache
def driver_version() -> tuple[int, int] | None:
    """The CUDA version that the NVIDIA driver supports, or None if there is no driver. Does not start CUDA."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _mend() -> str:
    version = driver_version()
    if version is None:
        return 'No NVIDIA driver was found: install one, or pass device="cpu".'
    if version[0] < 12:
        return f"The NVIDIA driver supports CUDA {version[0]}.{version[1]}: update it for CUDA 12 or later."
    extra = f"cuda{min(version[0], 13)}"
    return f'The extra "{extra}" brings CuPy, NVRTC and the CUDA headers: pip install ".[{extra}]" in a checkout.'


class NoGpuError(DeviceError):
    """CUDA works, or is absent, and there is simply no such GPU."""


def gpu(number: int | None = None) -> Backend:
    """The backend of a GPU, by default the current one. Raises `DeviceError` with the cause and the mend."""
    try:
        return _open(_cuda().current_device() if number is None else number, os.getpid())
    except DeviceError:
        raise
    except Exception as error:  # CuPy's failures share no narrower base
        cause = f"the GPU cannot be used ({type(error).__name__}: {str(error).strip()})."
        if "cudaErrorNoDevice" in cause:
            raise NoGpuError(f'{cause} Check CUDA_VISIBLE_DEVICES, or pass device="cpu".') from error
        if "cudaErrorInitializationError" in cause:
            raise DeviceError(f'{cause} CUDA does not survive a fork: start processes with "spawn".') from error
        raise (DeviceError if driver_version() else NoGpuError)(f"{cause} {_mend()}") from error


@cache
def _cuda():  # type: ignore[no-untyped-def]
    return importlib.import_module("gpuaurora._backend.cuda")


@cache
def _open(number: int, process: int) -> Backend:
    if number >= (count := _cuda().device_count()):
        raise NoGpuError(f"there is no cuda:{number}: the {count} visible GPUs are numbered from 0")
    return _cuda().CudaBackend(number)


def devices() -> list[str]:
    """The devices that can be used, such as ``["cpu", "cuda:0"]``. Warns of a GPU that is present but unusable."""
    return ["cpu"] + ([f"cuda:{number}" for number in range(_cuda().device_count())] if _gpu_if_any() else [])


def _gpu_if_any() -> Backend | None:
    if driver_version() is None and "cupy" not in sys.modules:
        return None
    try:
        return gpu()
    except NoGpuError:
        return None
    except DeviceError as error:
        warnings.warn(f"Using the CPU, because {error}", DeviceWarning, stacklevel=callers_level())
        return None


def home_of(arrays: Iterable[Array | None]) -> Backend:
    """Where results go: the GPU of the device arrays, if there are any."""
    numbers = {array.device.id for array in arrays if is_cupy(array)}  # type: ignore[union-attr]
    if len(numbers) > 1:
        raise ValueError(f"the arrays are on different GPUs ({sorted(numbers)}): move them to one")
    return gpu(numbers.pop()) if numbers else CPU


def choose(device: str | None, home: Backend, workload: Workload | None = None) -> Backend:
    """The backend that computes, for a job whose results go to `home`. With no `workload` it never goes further."""
    source = "device"
    if workload:
        check_width(workload.columns)
    if device is None:
        source, device = "GPUAURORA_DEVICE", os.environ.get("GPUAURORA_DEVICE") or None
    if device is None:
        gains = home is CPU and workload and gpu_gains(workload)
        backend = (_gpu_if_any() or CPU) if gains else home
    elif device == "cpu":
        return CPU
    elif isinstance(device, str) and (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        backend = gpu(int(match[1])) if match[1] else gpu() if home is CPU else home
    else:
        raise ValueError(f'{source} must be "cpu", "cuda" or "cuda:N", not {device!r}')
    if backend is not CPU and workload:
        note_compiled(workload)
    return backend
