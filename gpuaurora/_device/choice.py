"""Chooses the device that a call runs on, and the one that its results go to."""

import ctypes
import os
import re
import sys
import warnings
from collections.abc import Iterable
from functools import cache
from types import ModuleType

from gpuaurora._batch.arguments import check_width, is_cupy
from gpuaurora._device.backend import Backend
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._device.crossover import Workload, gpu_gains
from gpuaurora._device.host import NUMPY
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


def _installation_hint() -> str:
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
    """The backend of a GPU, by default the current one. Raises `DeviceError` with the cause and a remedy."""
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
        raise (DeviceError if driver_version() else NoGpuError)(f"{cause} {_installation_hint()}") from error


def _cuda() -> ModuleType:
    from gpuaurora._device.cuda import backend  # on use, since it needs CuPy

    return backend


@cache
def _open(number: int, process: int) -> Backend:
    """The backend of GPU `number`. `process` is only a cache key, so that a forked child checks the GPU again."""
    if number >= (count := _cuda().device_count()):
        raise NoGpuError(f"there is no cuda:{number}: the {count} visible GPUs are numbered from 0")
    return _cuda().backend_of(number)


def devices() -> list[str]:
    """The devices that can be used, such as ``["cpu", "cuda:0", "numpy"]``. Warns of any that is unusable."""
    gpus = [f"cuda:{number}" for number in range(_cuda().device_count())] if _gpu_if_any() else []
    return list(dict.fromkeys([CPU.or_numpy().name, *gpus, NUMPY.name]))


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


def _default() -> str | None:
    return os.environ.get("GPUAURORA_DEVICE") or None


def destination_of(arrays: Iterable[Array | None], device: str | None = None) -> Backend:
    """The backend that holds a call's results and computes on them later.

    That is the GPU of any CuPy arrays among `arrays`. Otherwise it is the CPU backend, or the NumPy backend if
    `device`, or by default ``GPUAURORA_DEVICE``, is "numpy".
    """
    numbers = {array.device.id for array in arrays if is_cupy(array)}  # type: ignore[union-attr]
    if len(numbers) > 1:
        raise ValueError(f"the arrays are on different GPUs ({sorted(numbers)}): move them to one")
    return gpu(numbers.pop()) if numbers else NUMPY if (device or _default()) == NUMPY.name else CPU


def choose(device: str | None, destination: Backend, workload: Workload | None = None) -> Backend:
    """The backend that runs a call whose results go to `destination`.

    `device` decides, then ``GPUAURORA_DEVICE``. Failing both, data on a GPU stay there, and host data go to a GPU only
    if there is a `workload` and it is predicted to finish sooner there.
    """
    source = "device"
    if workload:
        check_width(workload.columns)
    if device is None:
        source, device = "GPUAURORA_DEVICE", _default()
    if device is None and not destination.on_host:
        return destination
    if device is None:
        return (_gpu_if_any() if workload and gpu_gains(workload) else None) or CPU.or_numpy()
    if device == "cpu":
        return CPU.or_numpy()
    if device == NUMPY.name:
        return NUMPY
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        return gpu(int(match[1])) if match[1] else gpu() if destination.on_host else destination
    raise ValueError(f'{source} must be "cpu", "cuda", "cuda:N" or "numpy", not {device!r}')
