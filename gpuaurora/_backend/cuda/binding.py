"""Hands rows, solutions and scratch to the kernels that work model by model."""

from typing import NamedTuple

import cupy
import numpy as np

from gpuaurora._backend.cuda import teams
from gpuaurora._backend.cuda.launch import Kernel, address, by_value, describe, integers, shared_doubles
from gpuaurora._backend.cuda.source import c_type
from gpuaurora._records import Solution
from gpuaurora._rows import Rows
from gpuaurora._types import Array

FLOAT64 = np.dtype(float)


class Form(NamedTuple):
    """All that a kernel which reads rows is compiled for."""

    device: int
    p: int
    height: int  # the rows of a segment, rounded up to a power of two and capped where it stops mattering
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
            "XPair": "float2" if np.float32 == self.X else "double2",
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
    def fold_team(self) -> teams.Team:
        return teams.fold_team(self.height, self.p, self.weights is not None)

    def gradient_team(self, fine: bool) -> teams.Team:
        return teams.gradient_team(self.height, self.p, min(self.fold_team.size, 32), fine)


def bind(rows: Rows) -> tuple[Form, Array, int]:
    """The form of these rows, their Rows struct, and the number of segments in a model."""
    X, n, p, ragged = rows.X, rows.n, rows.p, rows.height is not None
    vectors = rows.y, rows.weights, rows.offset, rows.column
    spans = (rows.extras["begin"], rows.extras["end"]) if ragged else (None, None)
    length, segments = teams.segments(rows.whole or n)
    segments = segments if rows.whole is None else max(-(-n // length), 1)
    axes, fields = describe(rows.batch, [(X, 2), *[(vector, 1) for vector in vectors + spans]])
    size = X.itemsize
    dense = X.strides[-2:] == (X.shape[-1] * size, size)
    aligned = dense and p % 2 == 0 and X.dtype.kind == "f" and rows.column is None
    aligned = aligned and not any(step % (2 * size) for step in fields[axes : 2 * axes + 1])
    weights, offset, column = [None if vector is None else vector.dtype for vector in vectors[1:]]
    height = 16 if length <= 16 else 32 if length <= 32 else 64
    layout = column, ragged, rows.order is not None
    form = Form(
        cupy.cuda.runtime.getDevice(),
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
    fields += n, length, segments, rows.count, address(rows.models), address(rows.order)
    return form, by_value(f"{len(fields)}qd", *fields, rows.missing), segments


def solution_struct(solution: Solution) -> Array:
    arrays = solution.coef, solution.stderr, solution.estimate, solution.status, solution.seen, solution.factor
    return integers(*[array.data.ptr for array in arrays], len(solution.factor) > 1)


def lanes_with_room(device: int, team: teams.Team, doubles: int) -> int:
    """How many lanes of a block can have their teams' scratch in shared memory."""
    return shared_doubles(device) // (doubles | 1) * team.size


def team_kernel(
    name: str, config: dict[str, object], device: int, team: teams.Team, doubles: int, traced: str = ""
) -> Kernel:
    """A kernel whose teams each have `doubles` of scratch, in shared memory where that fits."""
    room = lanes_with_room(device, team, doubles)
    threads = team.size if team.size > 32 else 64 if room >= 64 else 32
    in_shared = room >= threads and (team.size <= 32 or doubles <= 6000)
    return Kernel(name, config, team.size, threads, doubles, traced, in_shared)
