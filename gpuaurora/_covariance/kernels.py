"""Launches the sandwich's kernels. Each finds a model's row of `Fitted` and of `Covariance` by the model's number."""

from collections.abc import Callable
from functools import cache
from math import isqrt

from gpuaurora._batch.rows import Rows
from gpuaurora._covariance import reml, twins
from gpuaurora._covariance.scores import (
    LEAST_EIGENVALUE,
    MOST_CANCELLED,
    Covariance,
    Estimator,
    Fitted,
    ar1_schema,
    discounted,
    least_squares_score,
    root_scale,
)
from gpuaurora._device.backend import primitive, unfused
from gpuaurora._device.kernel import Kernel, KernelBackend
from gpuaurora._device.structs import by_value, integers
from gpuaurora._device.teams import power_of_two, segments
from gpuaurora._least_squares.kernels.binding import Form, bind, team_kernel
from gpuaurora._least_squares.records import schemas
from gpuaurora._trace.brent import brent_start
from gpuaurora._trace.tracer import constants, device_function
from gpuaurora._types import Array

_ROW_COST = 2  # of a row's score and outer product, relative to reading it
_LONGEST_UNCUT = 8192  # rows. Cutting a shorter model costs more in joining open totals than it gains


@cache
def _traced(row_score: Callable | None) -> str:
    own = [device_function(row_score, "row_score"), device_function(discounted)] if row_score else []
    return "".join(
        [constants(LEAST_EIGENVALUE=LEAST_EIGENVALUE, MOST_CANCELLED=MOST_CANCELLED), device_function(root_scale), *own]
    )


def _root_doubles(p: int, triangular: bool) -> int:
    return p * (p + 1) // 2 if triangular else p * p


def _score_tile(form: Form, triangular: bool) -> tuple[dict[str, object], int, int]:
    """The configuration of a kernel that reads scores, the rows of its ScoreTile, and the doubles in that."""
    p, team = form.p, form.backend.teams.solve_team(form.p)
    depth = 8 if p <= max(form.backend.widest_pack, 16) else 16
    config = form.config | {"SandwichTeam": team.spelled, "TILE_ROWS": depth, "TRIANGULAR": triangular}
    return config, depth, _root_doubles(p, triangular) + 4 + p * (depth + 3) + depth * ((p | 1) + 3)


@cache
def _rows_kernel(name: str, form: Form, row_score: Callable, triangular: bool, ring: int | None) -> Kernel:
    """`ring` is the rows that moving totals keep; 0 for clusters, and None for independent errors."""
    p, (config, _, doubles) = form.p, _score_tile(form, triangular)
    if name == "sandwich":
        config |= {"DEPENDENT": ring is not None, "RING": ring or 0}
        doubles += 2 * schemas(p).triangle.size + (1 + (ring or 1)) * p
    team = form.backend.teams.solve_team(p)
    return team_kernel(f"covariance/{name}", config, form.backend, team, doubles, _traced(row_score))


@cache
def _finish_kernel(backend: KernelBackend, p: int, triangular: bool) -> Kernel:
    team, doubles = backend.teams.solve_team(p), _root_doubles(p, triangular) + 2 * schemas(p).triangle.size
    config = {"P": p, "SandwichTeam": team.spelled, "TRIANGULAR": triangular}
    return team_kernel("covariance/finish_sandwich", config, backend, team, doubles, _traced(None))


def _fitted_struct(backend: KernelBackend, fitted: Fitted, estimator: Estimator) -> Array:
    fields = [word for array in fitted for word in (backend.address(array), array.strides[0] * (len(array) > 1))]
    numbers = estimator.power, estimator.adjusts_df, estimator.lags, estimator.is_clustered, estimator.is_dependent
    return by_value(f"{len(fields)}q5d", *fields, *numbers)


def _segments_of(rows: Rows, estimator: Estimator) -> tuple[int, int]:
    """Their length and number. A row chunk has the segments of the model that it was cut from."""
    is_uncut = estimator.reach and rows.whole is None and rows.n <= _LONGEST_UNCUT
    length = rows.n if is_uncut else segments(rows.whole or rows.n)[0]
    return length, max(-(-rows.n // max(length, 1)), 1)


def _launch(
    backend: KernelBackend, name: str, rows: Rows, fitted: Fitted, estimator: Estimator, *outputs: object
) -> None:
    """Run a team for each segment of the rows."""
    form, argument, parts = bind(backend, rows, _segments_of(rows, estimator)[0])
    ring = max(power_of_two(estimator.lags + 1), 16) if estimator.lags else 0 if estimator.is_clustered else None
    form = form._replace(height=0, pairs_aligned=False)
    kernel = _rows_kernel(name, form, estimator.row_score, fitted.root.ndim == 2, ring)
    jobs, size = rows.count * parts, _ROW_COST * (rows.mean_rows / parts + rows.p + estimator.lags)
    kernel(jobs, argument, _fitted_struct(backend, fitted, estimator), *outputs, kernel.overflow(jobs), size=size)


def _launch_sandwich(
    backend: KernelBackend, rows: Rows, fitted: Fitted, estimator: Estimator, *outputs: object, ends: Array = None
) -> None:
    clusters = None if rows.cluster is None else backend.xp.ascontiguousarray(rows.cluster)
    dependence = integers(backend.address(clusters), estimator.reach, backend.address(ends))
    _launch(backend, "sandwich", rows, fitted, estimator, *outputs, dependence)


@primitive(unfused)
def sandwich_at_once(
    backend: KernelBackend, rows: Rows, fitted: Fitted, estimator: Estimator, result: Covariance
) -> bool:
    """`meat_parts` and `finish_sandwich` in one launch, if each model is one segment. Returns whether it was."""
    if rows.reader is not None or _segments_of(rows, estimator)[1] > 1:
        return False
    outputs = integers(*map(backend.address, result)), None, 1
    _launch_sandwich(backend, backend.in_launch_order(rows), fitted, estimator, *outputs)
    return True


@primitive(twins.meat_parts)
def meat_parts(backend: KernelBackend, rows: Rows, fitted: Fitted, estimator: Estimator) -> Array:
    """``sum(score^2 z z')`` over each segment, with ``z = B'x``, as the leading block of a triangle record.

    For dependent errors the records are those of totals.py.
    """
    xp, shape, width = backend.xp, (rows.count, _segments_of(rows, estimator)[1]), rows.p + 1
    meats = xp.empty((*shape, schemas(rows.p).triangle.size))
    ends = xp.zeros((*shape, 2 + (2 * estimator.reach + 1) * width)) if estimator.reach else None
    _launch_sandwich(backend, rows, fitted, estimator, integers(0, 0, 0, 0), meats, 0, ends=ends)
    return meats if ends is None else xp.concatenate([meats, ends[..., :-width]], axis=2)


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
    (length, parts), n, p = _segments_of(rows, estimator), rows.n, rows.p
    records = backend.xp.zeros((rows.count, parts * length, p + 2))
    _launch(backend, "row_scores", rows, fitted, estimator, records)
    return records[:, :n, :p], records[:, :n, p], records[:, :n, p + 1]


@cache
def _ar1_kernel(form: Form, gaps: int) -> Kernel:
    p, (config, depth, doubles) = form.p, _score_tile(form, True)
    config |= {"GAPS": gaps, "MOST_TRIALS": reml.MOST_TRIALS}
    doubles += 2 * (p + 1 + depth * (p + 1 | 1)) + schemas(p).triangle.size + ar1_schema(p).size
    doubles += gaps * (2 + (p + 1) * (p + 2))
    rules: tuple[Callable, ...]
    rules = reml.log_magnitude, reml.correlation, reml.pair_weights, reml.reml_criterion, brent_start, reml.next_trial
    traced = _traced(least_squares_score) + "".join(device_function(rule) for rule in rules)
    traced += f"#define GRID {', '.join(map(str, reml.GRID))}\n"
    return team_kernel("covariance/ar1", config, form.backend, form.backend.teams.solve_team(p), doubles, traced)


@primitive(twins.ar1_updates)
def ar1_updates(backend: KernelBackend, rows: Rows, fitted: Fitted) -> Array:
    """The `ar1_schema` record of each selected model, from its ordinary fit."""
    form, argument, _ = bind(backend, rows, rows.n)
    # Distinct gaps add up to less than n, so there are under sqrt(2 n) of them. Eight places are kept for short ones.
    gaps = max(power_of_two(8 + isqrt(2 * rows.n)), 64) if rows.omit or rows.weights is not None else 1
    kernel = _ar1_kernel(form._replace(height=0, pairs_aligned=False), gaps)
    updates = backend.xp.empty((rows.count, ar1_schema(rows.p).size))
    fitted_struct = _fitted_struct(backend, fitted, Estimator(least_squares_score, "ar1"))
    size = _ROW_COST * (2 * rows.mean_rows + 40 * rows.p)
    kernel(rows.count, argument, fitted_struct, updates, kernel.overflow(rows.count), size=size)
    return updates
