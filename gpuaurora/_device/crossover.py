"""Whether a job whose inputs are on the host would be done sooner on a GPU.

docs/benchmarks.md says which of these rates were measured, and on what.
"""

from typing import NamedTuple

from gpuaurora._device.threads import threads

# Seconds of one core, for least squares: a model, an entry of X, and an entry times the columns.
CPU_MODEL, CPU_ENTRY, CPU_PRODUCT = 5e-8, 8e-10, 2.5e-11
THREAD_SHARE = 0.9  # of a core, which each further thread adds

GPU_CALL = 4e-4  # seconds, with small transfers both ways
ONE_COPIER, BUS = 8.3e9, 27.8e9  # bytes a second
STARTING = 1.0  # seconds, for CUDA
LEAST_SAVING = 1e-2  # seconds, for one of many tasks, which share that start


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
        """The kernels take far less time than the transfers, which they overlap."""
        moved = (8 * self.entries if self.stored is None else self.stored) + 4 * self.models * (self.columns + 8) ** 2
        return GPU_CALL + moved / min(threads() * ONE_COPIER, BUS)


def gpu_gains(workload: Workload) -> bool:
    """Both devices compile their kernels on first use, so that does not count."""
    least = LEAST_SAVING if workload.one_of_many else STARTING
    return workload.core_seconds() > least and workload.cpu_seconds() - workload.gpu_seconds() > least
