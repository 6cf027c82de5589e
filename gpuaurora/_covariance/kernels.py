"""Launches the sandwich's kernels. Each finds a model's row of `Fitted` and of `Covariance` by the model's number."""

from collections.abc import Callable
from functools import cache

from gpuaurora._batch.rows import Rows
from gpuaurora._covariance import twins
from gpuaurora._covariance.scores import LEAST_EIGENVALUE, Covariance, Estimator, Fitted, discounted, root_scale
from gpuaurora._device.backend import primitive, unfused
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.structs import by_value, integers
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.kernels.binding import Form, bind, team_kernel
from gpuaurora._least_squares.records import schemas
from gpuaurora._trace.tracer import constants, device_function
from gpuaurora._types import Array

_ROW_COST = 2  # of a row's score and outer product, relative to reading it


@cache
def _traced(row_score: Callable | None) -> str:
    own = [device_function(row_score, "row_score"), device_function(discounted)] if row_score else []
    return "".join([constants(LEAST_EIGENVALUE=LEAST_EIGENVALUE), device_function(root_scale), *own])


def _root_doubles(p: int, triangular: bool) -> int:
    return p * (p + 1) // 2 if triangular else p * p


@cache
def _rows_kernel(name: str, form: Form, row_score: Callable, triangular: bool) -> Kernel:
    p, team = form.p, form.backend.teams.solve_team(form.p)
    depth = 8 if p <= max(form.backend.widest_pack, 16) else 16
    doubles = _root_doubles(p, triangular) + 3 + p * (depth + 3) + depth * ((p | 1) + 2)  # a ScoreTile
    doubles += 2 * schemas(p).triangle.size if name == "sandwich" else 0
    config = form.config | {"SandwichTeam": team.spelled, "TILE_ROWS": depth, "TRIANGULAR": triangular}
    return team_kernel(f"covariance/{name}", config, form.backend, team, doubles, _traced(row_score))


@cache
def _finish_kernel(backend: KernelBackend, p: int, triangular: bool) -> Kernel:
    team, doubles = backend.teams.solve_team(p), _root_doubles(p, triangular) + 2 * schemas(p).triangle.size
    config = {"P": p, "SandwichTeam": team.spelled, "TRIANGULAR": triangular}
    return team_kernel("covariance/finish_sandwich", config, backend, team, doubles, _traced(None))


def _fitted_struct(backend: KernelBackend, fitted: Fitted, estimator: Estimator) -> Array:
    fields = [word for array in fitted for word in (backend.address(array), array.strides[0] * (len(array) > 1))]
    return by_value(f"{len(fields)}q2d", *fields, estimator.power, estimator.adjusts_df)


def _launch(
    backend: KernelBackend, name: str, rows: Rows, fitted: Fitted, estimator: Estimator, *outputs: object
) -> None:
    """Run a team for each segment of the rows."""
    form, argument, parts = bind(backend, rows)
    kernel = _rows_kernel(
        name, form._replace(height=0, pairs_aligned=False), estimator.row_score, fitted.root.ndim == 2
    )
    jobs, size = rows.count * parts, _ROW_COST * (rows.mean_rows / parts + rows.p)
    kernel(jobs, argument, _fitted_struct(backend, fitted, estimator), *outputs, kernel.overflow(jobs), size=size)


def _segments_of(rows: Rows) -> tuple[int, int]:
    """Their length and number. A row chunk has the segments of the model that it was cut from."""
    length = segments(rows.whole or rows.n)[0]
    return length, max(-(-rows.n // max(length, 1)), 1)


@primitive(unfused)
def sandwich_at_once(
    backend: KernelBackend, rows: Rows, fitted: Fitted, estimator: Estimator, result: Covariance
) -> bool:
    """`meat_parts` and `finish_sandwich` in one launch, if each model is one segment. Returns whether it was."""
    if rows.reader is not None or _segments_of(rows)[1] > 1:
        return False
    outputs = integers(*map(backend.address, result)), None, 1
    _launch(backend, "sandwich", backend.in_launch_order(rows), fitted, estimator, *outputs)
    return True


@primitive(twins.meat_parts)
def meat_parts(backend: KernelBackend, rows: Rows, fitted: Fitted, estimator: Estimator) -> Array:
    """``sum(score^2 z z')`` over each segment, with ``z = B'x``, as the leading block of a triangle record."""
    meats = backend.xp.empty((rows.count, _segments_of(rows)[1], schemas(rows.p).triangle.size))
    _launch(backend, "sandwich", rows, fitted, estimator, integers(0, 0, 0), meats, 0)
    return meats


@primitive(twins.finish_sandwich)
def finish_sandwich(
    backend: KernelBackend, meats: Array, models: Array | None, fitted: Fitted, estimator: Estimator, result: Covariance
) -> None:
    """Fill in the results of these models, from the Cholesky factors of their meats."""
    count, p = len(meats), fitted.coef.shape[1]
    kernel = _finish_kernel(backend, p, fitted.root.ndim == 2)
    structs = _fitted_struct(backend, fitted, estimator), integers(*map(backend.address, result))
    kernel(count, meats, models, count, *structs, kernel.overflow(count), size=_ROW_COST * p)


@primitive(twins.row_scores)
def row_scores(backend: KernelBackend, rows: Rows, fitted: Fitted, estimator: Estimator) -> tuple[Array, Array, Array]:
    """``z (models, n, p)``, and the score and the working weight of each row. An unused row has zeros."""
    (length, parts), n, p = _segments_of(rows), rows.n, rows.p
    records = backend.xp.zeros((rows.count, parts * length, p + 2))
    _launch(backend, "row_scores", rows, fitted, estimator, records)
    return records[:, :n, :p], records[:, :n, p], records[:, :n, p + 1]
