"""A fitting call without its arrays, which is sent to workers, and the task that applies it to one block."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuaurora._batch.lazy import held_name
from gpuaurora._batch.predictors import predictor_names
from gpuaurora._device.choice import choose, destination_of
from gpuaurora._device.crossover import Workload
from gpuaurora._device.threads import inside_worker
from gpuaurora._execution.plan import Plan
from gpuaurora._execution.run import run
from gpuaurora._types import Array

# The number of each array argument's axes after the batch. `over` holds a scan's columns, and `family` holds theta.
PER_TERM = ("start", "p0", "lower", "upper")
PER_MODEL = (*PER_TERM, "family", "lam")  # the arguments that have no axis of rows
INNER_AXES = {"X": 2, "family": 0, "lam": 0}
INNER_AXES |= dict.fromkeys((*predictor_names("x"), "y", "weights", "offset", "over", *PER_TERM), 1)
DESIGN_ARGUMENTS = ("X", "x", "weights")


def with_held_array(holder: Any, array: Array | None) -> Any:
    """A copy of a layout or a family that holds `array` in place of its own."""
    other = copy.copy(holder)
    object.__setattr__(other, str(held_name(holder)), array)
    return other


@dataclass(frozen=True)
class PartialCall:
    """It has what must be decided for the whole batch, so that a model's bits do not depend on its block."""

    function: Callable[..., Any]  # the public call, which pickles by name
    options: dict[str, Any]
    shares_design: bool = False
    workload: Workload | None = None  # by which every block's device is chosen

    def plan(self, arrays: Mapping[str, Array], **changes: Any) -> Plan:
        """The plan of the call on these arrays, with `changes` to its options."""
        held = {
            name: with_held_array(self.options[name], each) for name, each in arrays.items() if name in self.options
        }
        plan = inspect.unwrap(self.function)(**(self.options | dict(arrays) | held | changes))
        # The shapes and the strides of a block, or of a stand-in, do not tell whether the whole batch shares a design.
        return replace(plan, shares_design=self.shares_design and plan.rows.count > 0)


def _broadcast_first(array: Array, inner: int) -> Array:
    first = array[(slice(0, 1),) * (array.ndim - inner)]
    return array if first.shape == array.shape else np.broadcast_to(first, array.shape)


def fit_block(call: PartialCall, names: str, *blocks: Array) -> Any:
    """The ordinary fit of one block of the batch. `names` has the argument that each array is, between spaces."""
    with inside_worker():
        arrays = dict(zip(names.split(), blocks, strict=True))
        if call.shares_design:  # pickling expands a broadcast axis into copies
            arrays |= {
                name: _broadcast_first(arrays[name], INNER_AXES[name]) for name in DESIGN_ARGUMENTS if name in arrays
            }
        plan = call.plan(arrays, on_status="ignore")
        # A short last block must not go to another device than the rest.
        backend = choose(plan.options.device, destination_of(plan.arrays()), call.workload)
        return run(replace(plan, options=plan.options._replace(device=backend.name)))
