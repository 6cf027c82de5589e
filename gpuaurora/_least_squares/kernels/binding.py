"""Hands rows, solutions and scratch to the kernels that work model by model."""

from typing import NamedTuple

import numpy as np

from gpuaurora._device.structs import by_value
from gpuaurora._device.structs import describe
from gpuaurora._device.structs import integers
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._device.source import c_type
from gpuaurora._device.teams import Team
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.records import Solution
from gpuaurora._batch.rows import Rows
from gpuaurora._types import Array

FLOAT64 = np.dtype(float)


class Form(NamedTuple):
    """All that a kernel which reads rows is compiled for."""

    device: Device
    p: int
    height: int  # the rows of a segment, as `Teams.height` rounds them
    axes: int
    X: np.dtype
    y: np.dtype
    weights: np.dtype | None
    offset: np.dtype | None
    omit: bool
    dense: bool
    pairs_aligned: bool
    column: np.dtype | None = None
    ragged: bool = False
    ordered: bool = False

    @property
    def config(self) -> dict[str, object]:
        return {
            "P": self.p,
            "AXES": self.axes,
            "XType": c_type(self.X),
            "XPair": "float2" if self.pairs_aligned and np.float32 == self.X else "double2",
            "YType": c_type(self.y),
            "WeightType": c_type(FLOAT64 if self.weights is None else self.weights),
            "WEIGHTED": self.weights is not None,
            "OffsetType": c_type(FLOAT64 if self.offset is None else self.offset),
            "HAS_OFFSET": self.offset is not None,
            "ColumnType": c_type(FLOAT64 if self.column is None else self.column),
            "HAS_COLUMN": self.column is not None,
            "STORED_COLUMNS": self.p - (self.column is not None),
            "RAGGED": self.ragged,
            "ORDERED": self.ordered,
            "OMIT": self.omit,
            "DENSE": self.dense,
            "PAIRS_ALIGNED": self.pairs_aligned,
        }

    @property
    def fold_team(self) -> Team:
        return self.device.teams.fold_team(self.height, self.p, self.weights is not None)

    def gradient_team(self, fine: bool) -> Team:
        return self.device.teams.gradient_team(self.height, self.p, min(self.fold_team.size, 32), fine)


def bind(device: Device, rows: Rows) -> tuple[Form, Array, int]:
    """The form of these rows, their Rows struct, and the number of segments in a model."""
    X, n, p, ragged = rows.X, rows.n, rows.p, rows.height is not None
    vectors = rows.y, rows.weights, rows.offset, rows.column
    spans = (rows.extras["begin"], rows.extras["end"]) if ragged else (None, None)
    length, parts = segments(rows.whole or n)
    parts = parts if rows.whole is None else max(-(-n // length), 1)
    axes, fields = describe(device, rows.batch, [(X, 2), *[(vector, 1) for vector in vectors + spans]])
    size = X.itemsize
    # The CPU looks at strides as it goes, which saves it compiling for each.
    dense = not device.on_host and X.strides[-2:] == (X.shape[-1] * size, size)
    aligned = dense and p % 2 == 0 and X.dtype.kind == "f" and rows.column is None
    aligned = aligned and not any(step % (2 * size) for step in fields[axes : 2 * axes + 1])
    weights, offset, column = [None if vector is None else vector.dtype for vector in vectors[1:]]
    height = device.teams.height(length)
    layout = column, ragged, rows.order is not None
    form = Form(
        device,
        p,
        height,
        axes,
        X.dtype,
        rows.y.dtype,
        weights,
        offset,
        rows.omit,
        dense,
        aligned,
        *layout,
    )
    fields += n, length, parts, rows.count, device.address(rows.models), device.address(rows.order)
    return form, by_value(f"{len(fields)}qd", *fields, rows.missing), parts


def solution_struct(device: Device, solution: Solution) -> Array:
    arrays = solution.coef, solution.stderr, solution.estimate, solution.status, solution.seen, solution.factor
    return integers(*map(device.address, arrays), len(solution.factor) > 1)


def lanes_with_room(device: Device, team: Team, doubles: int) -> int:
    """How many lanes of a block can have their teams' scratch in shared memory."""
    return device.shared_doubles // (doubles | 1) * team.size


def team_kernel(
    name: str,
    config: dict[str, object],
    device: Device,
    team: Team,
    doubles: int,
    traced: str = "",
    rereads: bool = False,
) -> Kernel:
    """A kernel for packs, whose teams each have `doubles` of scratch, in shared memory where that fits."""
    room = lanes_with_room(device, team, doubles)
    threads = team.size if team.size > 32 else 64 if room >= 64 else 32
    in_shared = room >= threads and (team.size <= 32 or doubles <= 6000)
    return device.compile(Recipe(name, config, team.size, threads, doubles, traced, in_shared, True, rereads))
