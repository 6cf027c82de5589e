"""Whether a job whose inputs are on the host would be done sooner on a GPU.

docs/benchmarks.md says which of these rates were measured, and on what.
"""

from collections.abc import Hashable
from typing import NamedTuple

from gpuaurora._threads import threads

# Seconds of one core, for least squares: a call, a model, an entry of X, and an entry times the columns.
CPU_CALL, CPU_MODEL, CPU_ENTRY, CPU_PRODUCT = 3e-4, 3e-7, 6e-9, 1e-10
THREAD_SHARE = 0.7  # of a core, which each further thread adds
LEAST_SHARED = 2e-3  # seconds of work that keep a thread busy

GPU_CALL = 4e-4  # seconds, with small transfers both ways
ONE_COPIER, BUS = 8.3e9, 27.8e9  # bytes a second
COMPILING, STARTING = 1.4, 1.0  # seconds, for a call's kernels and for CUDA
WORTH_COUNTING = 1e-2  # seconds. A loop of shorter calls never starts CUDA, which would break a later fork.


class Workload(NamedTuple):
    entries: int  # of X, over all models
    columns: int = 1
    models: int = 1
    effort: float = 1.0  # on the CPU, relative to least squares
    kernels: Hashable = None  # all that they are compiled for; None for one of many tasks, which share that cost
    stored: int | None = None  # the bytes of the inputs, if not eight an entry

    def cpu_seconds(self) -> float:
        work = self.effort * (self.models * CPU_MODEL + self.entries * (CPU_ENTRY + self.columns * CPU_PRODUCT))
        if work > 2 * LEAST_SHARED:
            work /= 1 + THREAD_SHARE * (min(threads(), work / LEAST_SHARED) - 1)
        return min(max(self.effort, 1), 10) * CPU_CALL + work

    def gpu_seconds(self) -> float:
        """With the kernels compiled. They take far less time than the transfers, which they overlap."""
        moved = (8 * self.entries if self.stored is None else self.stored) + 4 * self.models * (self.columns + 8) ** 2
        rate = ONE_COPIER if moved < 2**23 else min(threads() * ONE_COPIER, BUS)
        return min(max(self.effort, 1), 2.5) * GPU_CALL + moved / rate  # more effort also takes more launches


_compiled: set[Hashable] = set()
_forgone: dict[Hashable, float] = {}  # seconds that the GPU would have saved, had these kernels been compiled


def note_compiled(workload: Workload) -> None:
    _compiled.add(workload.kernels)


def gpu_gains(workload: Workload) -> bool:
    """A first use must repay its compilation: alone, or with the like calls that have gone to the CPU before it."""
    seconds, kernels = workload.cpu_seconds(), workload.kernels
    if kernels is not None and kernels in _compiled:
        return seconds > workload.gpu_seconds()
    if seconds < WORTH_COUNTING:
        return False
    if kernels is None:
        return True
    _forgone[kernels] = saving = _forgone.get(kernels, 0.0) + seconds - workload.gpu_seconds()
    return saving > COMPILING + (0 if _compiled else STARTING)
