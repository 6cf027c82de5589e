"""Runs the searches of a batch of curves to their ends."""

from functools import partial
from typing import Any

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.row_chunks import map_row_chunks
from gpuaurora._batch.rows import Rows
from gpuaurora._curves.kernels import descend_at_once, linearise_segments, step
from gpuaurora._curves.rules import HELD, IDLE
from gpuaurora._curves.state import Control, Curve, Progress, curve_schemas
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.kernels.qr import merge
from gpuaurora._least_squares.records import schemas, unpack_triangle
from gpuaurora._least_squares.size_classes import by_size
from gpuaurora._linalg.products import add_up
from gpuaurora._linalg.rules import EPS
from gpuaurora._status import Status
from gpuaurora._types import Array

# Models run in lockstep with their neighbours. After this many passes the few that are left are gathered, to go on
# together for twice as many.
_FIRST_PASSES = 8


def of_progress(searches: Array, p: int, name: str) -> Array:
    return searches[:, curve_schemas(p).search.progress.start + Progress._fields.index(name)]


def _joined(backend: Backend, parts: Array, p: int) -> Array:
    """The `linear` records of several segments as one: R factors merge, and the rest adds up."""
    if parts.shape[1] == 1:
        return parts
    xp, size = backend.xp, schemas(p).triangle.size
    triangles = merge(backend, xp.ascontiguousarray(parts[..., :size]), p)
    return xp.concatenate([triangles, add_up(backend, parts[..., size:])], axis=1)[:, None]


def _descend(backend: Backend, rows: Rows, searches: Array, curve: Curve, control: Control) -> None:
    xp, p, passes = backend.xp, curve.formula.p, _FIRST_PASSES
    linearise, join = partial(linearise_segments, curve=curve), partial(_joined, p=p)
    while rows.count:
        models = rows.numbers(xp)
        if descend_at_once(backend, rows, searches, curve, control, passes):
            passes = min(2 * passes, 1024)
        else:
            own = searches[models]
            sums = join(backend, map_row_chunks(backend, rows, linearise, join, own))
            step(backend, own, xp.ascontiguousarray(sums[:, 0]), p, control)
            searches[models] = own
        going = models[of_progress(searches, p, "is_done")[models] == 0]
        rows = rows if len(going) == rows.count else rows.only(going)


def _started(xp: Any, start: Array, lower: Array, upper: Array) -> Array:
    S = curve_schemas(start.shape[-1]).search
    searches = xp.zeros((len(start), S.size))
    for at, values in ((S.point, start), (S.base, start), (S.lower, lower), (S.upper, upper)):
        searches[:, at] = values
    return searches


def _reach_bounds(backend: Backend, rows: Rows, searches: Array, start: Array, curve: Curve, control: Control) -> None:
    """Finish the searches that crept up to a bound where the slope is infinite or 0, as for ``sqrt(k)`` or ``k ** 3``.

    No step lands on such a bound. It is a minimum if a bound just inside it, where the slope is of use, holds the
    parameter, and the deviance is no higher with the parameter fixed at the real one. The margins are empirical.
    """
    xp, p = backend.xp, curve.formula.p
    S, L, models = curve_schemas(p).search, curve_schemas(p).linear, rows.numbers(xp)
    is_unsettled = of_progress(searches, p, "status") == Status.NOT_CONVERGED.value
    is_unsettled[xp.flatnonzero(searches[:, S.dropped] == IDLE) // p] = True
    if not len(at := models[is_unsettled[models]]):
        return
    base, lower, upper, linear = (searches[at, part] for part in (S.base, S.lower, S.upper, S.linear))
    is_low = base - lower < upper - base
    bound, R = xp.where(is_low, lower, upper), unpack_triangle(xp, linear[:, schemas(p).triangle.entries], p + 2)
    gap, first_gap = abs(base - bound), abs(start[at] - bound)
    is_slight = gap**2 * (R * R).sum(axis=1)[:, :p] <= 1e-8 * linear[:, L.deviance, None]
    is_near = (gap < 1e-3 * first_gap) & (is_slight | (gap <= 1e3 * EPS * abs(bound)))
    inside = bound + xp.where(is_low, 1, -1) * xp.maximum(gap, 1e-10 * first_gap)
    if not len(chosen := xp.flatnonzero(is_near.any(axis=1))):
        return
    at, is_near, is_low, bound, inside = (each[chosen] for each in (at, is_near, is_low, bound, inside))
    stopped = searches[at]

    def again(value: Array, as_lower: Array, as_upper: Array) -> Array:
        """Go on with the near parameters at `value`, which replaces these of their bounds."""
        passes, given = of_progress(searches, p, "passes")[at], (searches[at], stopped, stopped)
        choices = zip((is_near, is_near & as_lower, is_near & as_upper), given, (S.base, S.lower, S.upper), strict=True)
        searches[at] = _started(xp, *(xp.where(mask, value, own[:, part]) for mask, own, part in choices))
        _descend(backend, rows.only(at), searches, curve, control)
        of_progress(searches, p, "passes")[at] += passes
        ended = searches[at]
        ended[:, S.lower], ended[:, S.upper] = stopped[:, S.lower], stopped[:, S.upper]
        return ended

    def is_minimum(ended: Array, before: Array) -> Array:
        new, old = (each[:, S.linear][:, L.deviance] for each in (ended, before))
        is_in_time = of_progress(ended, p, "passes") - 1 <= control.max_iter
        return (of_progress(ended, p, "status") == Status.OK.value) & is_in_time & (new <= old * (1 + 1e-12))

    within = again(inside, is_low, ~is_low)
    on = again(bound, is_near, is_near)
    is_pressed = within[:, S.base] == inside
    has_left = ~(is_near & (is_pressed | (within[:, S.dropped] > 0))).any(axis=1) & is_minimum(within, stopped)
    is_held = (~is_near | (is_pressed & (within[:, S.dropped] == HELD))).all(axis=1) & is_minimum(within, within)
    is_held &= is_minimum(on, within) & is_minimum(on, stopped)
    searches[at] = xp.where(is_held[:, None], on, xp.where(has_left[:, None], within, stopped))


def search(backend: Backend, rows: Rows, curve: Curve, control: Control) -> Array:
    """The `search` record of each model, when it has ended."""
    xp = backend.xp
    start, lower, upper = (as_float64(each) for each in (rows.start, rows.lower, rows.upper))
    start, lower, upper = (
        rows.per_model(xp, each) for each in (xp.minimum(xp.maximum(start, lower), upper), lower, upper)
    )
    searches = _started(xp, start, lower, upper)
    for part in by_size(backend, rows):
        _descend(backend, part, searches, curve, control)
        _reach_bounds(backend, part, searches, start, curve, control)
    return searches
