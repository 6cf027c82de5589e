"""A cost model that predicts whether a call with inputs on the host finishes sooner on a GPU.

docs/benchmarks.md says which of these rates were measured, and on what.
"""

from typing import NamedTuple

from gpuaurora._device.threads import threads

# Single-core seconds of least squares: per model, per entry of X, and per entry and column.
CPU_MODEL, CPU_ENTRY, CPU_PRODUCT = 5e-8, 8e-10, 2.5e-11
THREAD_SHARE = 0.9  # the speed that each further thread adds, as a fraction of one core

GPU_CALL = 4e-4  # seconds, with small transfers both ways
ONE_COPIER, BUS = 8.3e9, 27.8e9  # bytes per second: one copying thread, and the limit of the bus
STARTING = 1.0  # seconds to initialise CUDA
LEAST_SAVING = 1e-2  # the seconds that a task must save if it is one of many, which share that initialisation


class Workload(NamedTuple):
    entries: int  # of X, over all models
    columns: int = 1
    models: int = 1
    effort: float = 1.0  # on the CPU, relative to least squares
    stored: int | None = None  # the bytes of the inputs, if not eight an entry
    one_of_many: bool = False

    def core_seconds(self) -> float:
        return self.effort * (self.models * CPU_MODEL + self.entries * (CPU_ENTRY + self.columns * CPU_PRODUCT))

    def cpu_seconds(self) -> float:
        return self.core_seconds() / (1 + THREAD_SHARE * (threads() - 1))

    def gpu_seconds(self) -> float:
        """The transfer time alone: the kernels take far less, and overlap with the transfers."""
        moved = (8 * self.entries if self.stored is None else self.stored) + 4 * self.models * (self.columns + 8) ** 2
        return GPU_CALL + moved / min(threads() * ONE_COPIER, BUS)


def gpu_gains(workload: Workload) -> bool:
    """Whether a GPU would save more time than it costs to start. Compilation is ignored, as both devices need it."""
    least = LEAST_SAVING if workload.one_of_many else STARTING
    return workload.core_seconds() > least and workload.cpu_seconds() - workload.gpu_seconds() > least
