"""``python -m gpuaurora``: reports what was found, and checks a small fit on each device."""

import importlib.metadata
import platform
import sys

import numpy as np

import gpuaurora as ga
from gpuaurora._device import choice
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._device.cpu.compiler import cache_folder
from gpuaurora._device.host import NUMPY


def _fit_is_right(device: str) -> bool:
    """Whether ill-conditioned cubics in the calendar year come out exact, which takes iterative refinement."""
    X = np.vander(np.arange(1990.0, 2022.0), 4, increasing=True)
    coef = np.random.default_rng(0).integers(-9, 10, (10, 4)).astype(float)
    return np.array_equal(ga.lstsq(X, coef @ X.T, device=device).coef, coef)


def main() -> int:
    """Returns 1 if a fit is wrong, or a device is present but unusable."""
    print(f"gpuaurora {ga.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    driver = choice.driver_version()
    print("NVIDIA driver:", f"supports CUDA {driver[0]}.{driver[1]}" if driver else "not found")
    wheels = importlib.metadata.packages_distributions().get("cupy", [])
    print("CuPy:", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in wheels) or "not installed")
    healthy, backends = CPU.or_numpy() is CPU, {backend.name: backend.model for backend in (CPU, NUMPY)}
    print("CPU kernels:", f"cached in {cache_folder()}" if healthy else "cannot be compiled")
    try:
        choice.gpu()
        gpus = [name for name in ga.devices() if name.startswith("cuda")]
        backends |= {name: choice.gpu(number).model for number, name in enumerate(gpus)}
    except ga.DeviceError as error:
        print("GPU:", error)
        healthy = isinstance(error, choice.NoGpuError)
    for name, model in backends.items():
        right = _fit_is_right(name)
        print(f"{name} ({model}): a small fit is {'exact' if right else 'WRONG'}")
        healthy &= right
    return not healthy


if __name__ == "__main__":
    sys.exit(int(main()))
