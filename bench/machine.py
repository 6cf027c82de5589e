"""The hardware and software of a run, and its clock. CuPy is imported on use, since the CPU's rows run without it."""

import math
import os
import platform
import statistics
import sys
import time
from importlib import import_module
from importlib.metadata import distributions

import gpuaurora as ga

LIBRARIES = ("numpy", "scipy", "statsmodels", "cupy", "cupy-cuda12x", "cupy-cuda13x", "torch", "jax", "optimistix")
LIBRARIES += ("dask", "pandas", "polars", "polars-ols")

MIN_REPEATS = 5
MIN_SECONDS = 0.1  # tiny calls repeat until they have taken this long
MAX_SECONDS = 1.0  # slow calls stop repeating after this long


def has_gpu():
    return any(device.startswith("cuda") for device in ga.devices())


def release_memory(gpu):
    """Hand cached blocks back, since each library allocates from a pool of its own."""
    if gpu:
        import_module("cupy").get_default_memory_pool().free_all_blocks()
    if gpu and "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def _wait_until_idle():
    """BLAS's and OpenMP's threads spin on after their work, and would take cores from whoever is timed next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def _cpu_seconds():
    """Of this process, and of the programs that it has run."""
    used = os.times()
    return time.process_time() + used.children_user + used.children_system


def median_time(call, gpu, hopeless=math.inf):
    """Return the median seconds of a warm `call`, and the number of CPU threads it kept busy on average.

    It is repeated no further once it has taken over `hopeless` seconds twice, and never less.
    """
    times, total = [], 0.0
    synchronize = import_module("cupy").cuda.Device().synchronize if gpu else lambda: None
    synchronize()
    _wait_until_idle()
    cpu_start = _cpu_seconds()
    while total < MAX_SECONDS and (len(times) < MIN_REPEATS or total < MIN_SECONDS):
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
        total += times[-1]
        if len(times) == 2 and min(times) > hopeless:
            break
    return statistics.median(times), (_cpu_seconds() - cpu_start) / total


def _bandwidth(cp):
    """The better of a sum's and a copy's rate, on arrays far larger than any cache."""
    source, target = cp.zeros(2**28), cp.empty(2**28)
    rates = []
    for call, moved in [(source.sum, source.nbytes), (lambda: cp.copyto(target, source), 2 * source.nbytes)]:
        call()
        rates.append(moved / median_time(call, gpu=True)[0])
    return max(rates)


def describe(gpu, timed):
    """The bandwidth is that of the GPU's memory, in bytes a second."""
    versions = {"Python": platform.python_version()}
    versions |= {found.name: found.version for name in LIBRARIES for found in distributions(name=name)}
    found = {"cpu": f"{platform.machine()}, {os.cpu_count()} hardware threads", "gpu": None, "bandwidth": None}
    if gpu:
        cp = import_module("cupy")
        found["gpu"] = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
        found["bandwidth"] = _bandwidth(cp) if timed else None
    return found | {"versions": versions}
