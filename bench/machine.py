"""The hardware and software of a run. CuPy is imported on use, since the CPU jobs run without it."""

import os
import platform
from dataclasses import dataclass
from importlib.metadata import distributions

import gpuaurora as ga
from bench.timing import median_time

LIBRARIES = ("numpy", "scipy", "statsmodels", "cupy", "cupy-cuda12x", "cupy-cuda13x", "torch", "jax")
LIBRARIES += ("pandas", "polars", "polars-ols")


@dataclass
class Machine:
    cpu: str
    gpu: str | None
    bandwidth: float | None  # of the GPU's memory, in bytes a second
    versions: dict[str, str]


def has_gpu():
    return any(device.startswith("cuda") for device in ga.devices())


def gpu_name():
    import cupy as cp

    return cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()


def synchronize():
    import cupy as cp

    cp.cuda.Device().synchronize()


def release_memory():
    """Hand CuPy's cached blocks back, since PyTorch and JAX allocate from pools of their own."""
    import cupy as cp

    cp.get_default_memory_pool().free_all_blocks()


def measure_bandwidth():
    """The better of a sum's and a copy's rate, on arrays far larger than any cache."""
    import cupy as cp

    source, target = cp.zeros(2**28), cp.empty(2**28)
    rates = []
    for call, moved in [(source.sum, source.nbytes), (lambda: cp.copyto(target, source), 2 * source.nbytes)]:
        call()
        rates.append(moved / median_time(call, synchronize)[0])
    return max(rates)


def describe(gpu):
    versions = {"Python": platform.python_version()}
    versions |= {found.name: found.version for name in LIBRARIES for found in distributions(name=name)}
    cpu = f"{platform.machine()}, {os.cpu_count()} hardware threads"
    return Machine(cpu, gpu_name(), measure_bandwidth(), versions) if gpu else Machine(cpu, None, None, versions)
