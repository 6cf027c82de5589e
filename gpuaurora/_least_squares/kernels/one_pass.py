"""Launches the kernel that sums cross products in two doubles, which is the CPU's fastest way to an exact fit."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._device.cpu.compiler import CompileError
from gpuaurora._device.cpu.launch import WIDEST_PACK
from gpuaurora._least_squares.kernels.binding import Form
from gpuaurora._least_squares.kernels.binding import bind
from gpuaurora._least_squares.kernels.binding import solution_struct
from gpuaurora._least_squares.kernels.cross import cross_fit_doubles
from gpuaurora._least_squares.kernels.cross import fit_cross
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._least_squares.kernels.qr import settings_struct
from gpuaurora._device.teams import segments
from gpuaurora._device.fallback import NUMPY
from gpuaurora._batch.row_chunks import across
from gpuaurora._batch.row_chunks import added
from gpuaurora._least_squares.records import LEAF_ROWS
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._least_squares.records import layouts
from gpuaurora._batch.rows import Rows
from gpuaurora._types import Array

_NOWHERE = Solution.allocate(np, 0, 1), Settings(0.0)


def suits(rows: Rows) -> bool:
    """A factor in two doubles costs several of QR's, which a short model does not repay."""
    return rows.p <= WIDEST_PACK and rows.n >= max(3 * rows.p + 8, rows.p**2 / 16)


@cache
def _kernel(form: Form, fan: int, fits: bool) -> Kernel:
    config = form.config | {"TREE": fan > 0, "FAN": fan or 2, "LEAF_ROWS": LEAF_ROWS, "FITS": fits, "TILE_ROWS": 8}
    doubles = cross_fit_doubles(form.p) + layouts(form.p).cross.size + 3
    return form.device.compile(Recipe("sum_cross", config, 1, 1, doubles, packs=True))


def launch(
    device: Device, rows: Rows, state: tuple[Solution, Settings] | None = None, fan: int = 0, levels: int = 0
) -> Array:
    """Fit the models into `state`, or return their ``(models, parts, size)`` records. With a `fan` they have a tree."""
    if fan:  # it rides in the place of a scanned column, as for `span_cross`, and a span is one segment
        form, argument, parts = bind(device, replace(rows, column=rows.extras["tree"], height=1))
        form, size = form._replace(p=rows.p, column=None), 2 * LEAF_ROWS + fan * levels
    else:
        form, argument, parts = bind(device, rows)
        size = int(rows.mean_rows) // parts
    cross = None if state else np.empty((rows.count, parts, layouts(rows.p).cross.size))
    solution, settings = state or _NOWHERE
    fitting = solution_struct(device, solution), settings_struct(device, settings, True)
    kernel, size = _kernel(form, fan, cross is None), size // 2 + (5 * rows.p + 10 if state else 0)
    turns = LEAF_ROWS if fan else 1
    kernel(-(-rows.count * parts // turns), argument, rows.X.shape[-2], levels, cross, *fitting, size=turns * size)
    return cross


def _of_piece(backend: Any, piece: Rows) -> Array:
    if backend is NUMPY:
        raise CompileError("a worker has no compiler")
    return launch(backend, piece)


def fit(device: Device, rows: Rows, solution: Solution, settings: Settings) -> None:
    if rows.pieces is None and segments(rows.n)[1] == 1:
        launch(device, device.in_launch_order(rows), (solution, settings))
    else:
        fit_cross(device, across(device, rows, _of_piece, added), solution, settings, False, rows.models)
