"""What the launchers need of a device: a compiler, addresses, and the shapes that suit it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuaurora._device.backend import Backend
from gpuaurora._device.teams import Teams
from gpuaurora._types import Array


@dataclass(frozen=True)
class Recipe:
    """A kernel before it is compiled. A scratch size that is not its own is a compile error: see scratch.cuh."""

    name: str  # its path in kernels/, without ".cu". The last part names its function
    config: Mapping[str, object]
    team: int  # the lanes that take one job
    threads: int  # in a block
    doubles: int = 0  # of scratch, for each team
    headers: Mapping[str, str] = field(default_factory=dict)  # the text of those that are generated, by name
    in_shared: bool = True  # whether the scratch is, on a GPU. If not, it is in the array from `Kernel.overflow`
    packs: bool = False  # whether it is written for packs of jobs: see real.cuh
    rereads: bool = False  # whether it passes over its rows more than once


class Kernel(ABC):
    def overflow(self, jobs: int) -> Array | None:
        """The scratch of a launch, if the kernel does not find it by itself."""
        return None

    @abstractmethod
    def __call__(self, jobs: int, *args: Any, size: float = 1) -> None:
        """Run one team for each job, whose work is about that of reading `size` rows."""


class KernelBackend(Backend):
    teams: Teams
    shared_doubles: int  # the scratch that a block can have close at hand

    @abstractmethod
    def compile(self, recipe: Recipe) -> Kernel: ...

    @abstractmethod
    def address(self, array: Array | None) -> int:
        """0 for None."""

    def run(self, launcher: Callable[..., Any], twin: Callable[..., Any], args: tuple, options: dict) -> Any:
        return launcher(self, *args, **options)
