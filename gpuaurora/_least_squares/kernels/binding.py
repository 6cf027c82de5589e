"""Compiles the kernels that work model by model, and packs rows and solutions into their argument structs."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.source import c_type
from gpuaurora._device.structs import by_value, integers, operand_fields
from gpuaurora._device.teams import Team, segments
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.records import Solution, schemas
from gpuaurora._status import Pending, Status
from gpuaurora._trace.tracer import constants, device_function
from gpuaurora._types import Array

FLOAT64 = np.dtype(float)


@cache
def _rules_header() -> str:
    codes = {code.name: code for code in (*Status, *Pending, *rules.Level)}
    return constants(**codes, **rules.KERNEL_CONSTANTS) + "".join(map(device_function, rules.KERNEL_RULES))


def headers(config: Mapping[str, Any], traced: str = "") -> dict[str, str]:
    """The generated headers of a kernel that works on models of ``config["P"]`` columns."""
    structs = "".join(layout.struct for layout in vars(schemas(config["P"])).values())
    return {"records.h": f"constexpr int Q = P + 2;\n{structs}", "rules.h": _rules_header(), "traced.h": traced}


def model_kernel(
    backend: KernelBackend,
    name: str,
    config: Mapping[str, Any],
    team: int,
    threads: int,
    doubles: int = 0,
    packs: bool = False,
) -> Kernel:
    """Compile a kernel with the generated `headers`, and `doubles` of scratch a team in shared memory."""
    return backend.compile(KernelSpec(name, config, team, threads, doubles, headers(config), packs=packs))


class Form(NamedTuple):
    """The compile-time parameters of a kernel that reads rows."""

    backend: KernelBackend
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
    discounted: bool = False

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
            "DISCOUNTED": self.discounted,
            "OMIT": self.omit,
            "DENSE": self.dense,
            "PAIRS_ALIGNED": self.pairs_aligned,
        }

    @property
    def tsqr_team(self) -> Team:
        return self.backend.teams.tsqr_team(self.height, self.p, self.weights is not None)

    def gradient_team(self, fine: bool) -> Team:
        return self.backend.teams.gradient_team(self.height, self.p, min(self.tsqr_team.size, 32), fine)


def bind(backend: KernelBackend, rows: Rows, length: int | None = None) -> tuple[Form, Array, int]:
    """The `Form` of these rows, the kernels' Rows struct for them, and the number of segments in a model.

    `length` is the rows of a segment, if that is not the usual number.
    """
    X, n, p, ragged = rows.X, rows.n, rows.p, rows.height is not None
    vectors = rows.y, rows.weights, rows.offset, rows.column
    spans = (rows.begin, rows.end) if ragged else (None, None)
    length = length or segments(rows.whole or n)[0]
    parts = -(-n // length) if n else 1
    axes, fields = operand_fields(backend, rows.batch, [(X, 2), *[(vector, 1) for vector in vectors + spans]])
    size = X.itemsize
    dense = backend.teams.COMPILES_STRIDES and X.strides[-2:] == (X.shape[-1] * size, size)
    aligned = dense and p % 2 == 0 and X.dtype.kind == "f" and rows.column is None
    aligned = aligned and not any(step % (2 * size) for step in fields[axes : 2 * axes + 1])
    weights, offset, column = [None if vector is None else vector.dtype for vector in vectors[1:]]
    height = backend.teams.height(length)
    layout = column, ragged, rows.order is not None, rows.is_discounted
    form = Form(
        backend,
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
    fields += n, length, parts, rows.count, *map(backend.address, (rows.models, rows.order, rows.times))
    return form, by_value(f"{len(fields)}q2d", *fields, rows.missing, rows.halflife), parts


def solution_struct(backend: KernelBackend, solution: Solution) -> Array:
    arrays = solution.coef, solution.stderr, solution.estimate, solution.status, solution.seen, solution.factor
    return integers(*map(backend.address, arrays), len(solution.factor) > 1)


def lanes_with_room(backend: KernelBackend, team: Team, doubles: int) -> int:
    """How many lanes of a block can have their teams' scratch in shared memory."""
    return backend.shared_doubles // (doubles | 1) * team.size


def team_kernel(
    name: str,
    config: dict[str, object],
    backend: KernelBackend,
    team: Team,
    doubles: int,
    traced: str = "",
    rereads: bool = False,
) -> Kernel:
    """Compile a kernel whose teams each have `doubles` of scratch, in shared memory where that fits.

    On the CPU it runs a SIMD vector of jobs at a time. `rereads` says that it reads its rows more than once.
    """
    room = lanes_with_room(backend, team, doubles)
    threads = team.size if team.size > 32 else 64 if room >= 64 else 32
    in_shared = room >= threads and (team.size <= 32 or doubles <= 6000)  # 48 KB, a block's default share
    return backend.compile(
        KernelSpec(name, config, team.size, threads, doubles, headers(config, traced), in_shared, True, rereads)
    )
