"""What a benchmark job consists of.

Every call, ours or a peer's, returns a tuple of arrays with the models along the first axis. A reference takes a
model's index and returns the same tuple for that model, on the host. A peer may return only the leading fields.
"""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Ours:
    """One call of gpuaurora.

    `against` maps each kind of peer to compare with to the speed-up we aim for, or to None.
    """

    call: Callable[[], tuple]
    against: dict[str, float | None] = field(default_factory=dict)
    label: str = ""
    tolerance: float = 1e-11
    limit: float | None = None  # the seconds we aim to stay under
    seconds: float | None = None  # given where the call cannot be repeated, and so was timed by the job


@dataclass
class Peer:
    """Another way to the same answer.

    `function` is "module.name" within `bench.peers`. It is imported on use, so a job needs only the libraries of the
    peers that run.
    """

    name: str
    kind: str
    function: str
    inputs: tuple
    models: int | None = None  # if `inputs` hold only the first models; for loops, whose time is linear in the count
    tolerance: float = 1e-8
    reference: Callable[[int], tuple] | None = None  # if not the case's


@dataclass
class Case:
    """A job's data, bound to the calls that compete on them."""

    models: int
    reference: Callable[[int], tuple]
    ours: list[Ours]
    peers: list[Peer] = field(default_factory=list)
    device_inputs: tuple = ()  # their size is what the share of bandwidth counts
    note: str = ""


@dataclass
class Job:
    """A named case, whose data are made only when it runs."""

    name: str
    build: Callable[[], Case]
    gpu: bool = True

    @classmethod
    def sized(cls, name, build, shape, *options, gpu=True):
        """The job `build(shape, *options)`, named after its shape."""
        return cls(f"{name} {'x'.join(map(str, shape))}", lambda: build(shape, *options), gpu)
