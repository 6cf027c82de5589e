"""What a kernel's launcher needs of a backend: compilation, array addresses and team shapes (see teams.py)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuaurora._device.backend import Backend
from gpuaurora._device.teams import Teams
from gpuaurora._types import Array


@dataclass(frozen=True)
class KernelSpec:
    """The specification of a kernel to compile. kernels/common/scratch.cuh checks `doubles` at compile time."""

    name: str  # its path in kernels/, without ".cu". The last part names its function
    config: Mapping[str, object]
    team: int  # the threads that cooperate on one job
    threads: int  # in a block
    doubles: int = 0  # of scratch, for each team
    headers: Mapping[str, str] = field(default_factory=dict)  # the text of generated headers, by name
    in_shared: bool = True  # whether a GPU keeps the scratch in shared memory, or else in `Kernel.overflow`
    packs: bool = False  # whether a CPU thread can run several jobs in SIMD lanes: see kernels/common/real.cuh
    rereads: bool = False  # whether it passes over its rows more than once


class Kernel(ABC):
    def overflow(self, jobs: int) -> Array | None:
        """Global memory for the scratch of a launch, or None if the kernel has it in shared memory or on the CPU."""
        return None

    @abstractmethod
    def __call__(self, jobs: int, *args: Any, size: float = 1) -> None:
        """Launch one team per job. `size` is a job's cost in rows read, from which the CPU chooses its threads."""


class KernelBackend(Backend):
    teams: Teams
    shared_doubles: int  # the shared memory available to a block, in doubles

    @abstractmethod
    def compile(self, spec: KernelSpec) -> Kernel: ...

    @abstractmethod
    def address(self, array: Array | None) -> int:
        """The address of the array's data, or 0 for None."""

    def run(self, launcher: Callable[..., Any], twin: Callable[..., Any], args: tuple, options: dict) -> Any:
        return launcher(self, *args, **options)
