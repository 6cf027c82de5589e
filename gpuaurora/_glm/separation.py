"""The proof that a generalised linear model has no finite estimate.

IRLS can only suspect it. A far outlier in X holds the steps as separation does, and moves the other rows too little for
their sums to show. The proof is a direction along which some rows approach a perfect fit at infinity and no other row
moves, each row being judged by the size of its own terms, so that neither units nor outliers play a part.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from gpuaurora._batch.row_chunks import across
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.state import SUSPECTED, Limits, Phase, Scheme, irls_schemas
from gpuaurora._glm.steps import REPRIEVE
from gpuaurora._least_squares.records import Solution, inverse_factor, schemas
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._linalg.products import added, dot
from gpuaurora._linalg.rules import EPS
from gpuaurora._linalg.stacks import transposed
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

TIE = 1e-11  # a row is tied if its terms cancel to this share of their sizes
UNMOVED, TIED, FORWARD, ASTRAY = 0.0, 1.0, 2.0, 3.0  # what a direction does to a row


def _counts(along: Value, y: Value, prior: Value, offset: Value) -> Value:
    """`along` is NaN for a gap in X. Valid data have gaps only in the rows that are omitted."""
    return ~(np.isnan(along) | np.isnan(y) | np.isnan(prior) | np.isnan(offset) | (prior == 0))


@cache
def _verdict(scheme: Scheme) -> Callable[..., Value]:
    def of_row(change: Value, size: Value, y: Value, prior: Value, offset: Value) -> Value:
        verdict = np.where(scheme.distribution.side(y, scheme.link) * change > 0, FORWARD, ASTRAY)
        verdict = np.where((abs(change) <= TIE * size) & (size < np.inf), TIED, verdict)
        return np.where(_counts(size, y, prior, offset) & (size != 0), verdict, UNMOVED)

    return of_row


@cache
def _weighed_change(scheme: Scheme) -> Callable[..., Value]:
    """Of the rows that Newton's step all but leaves alone, in the weights of its information."""

    def of_row(change: Value, linear: Value, alpha: Value, y: Value, prior: Value, offset: Value) -> Value:
        weight = prior * scheme.distribution.slopes(y, scheme.link(linear + offset), alpha).observed
        return np.where(_counts(linear, y, prior, offset) & (abs(change) < 1e-4), weight * change, 0.0)

    return of_row


def _runs(backend: Backend, rows: Rows, copies: int) -> Iterator[tuple[Array, list[Array]]]:
    """X, and y with its weights and offset, for so few rows at a time that there is room for these copies."""
    run = max(backend.scratch_size // (copies * rows.count * (rows.p + 4)), 16)
    for first in range(0, rows.n, run):
        part, ones = rows.between(first, first + run).flat(backend.xp), backend.xp.ones((1, 1))
        prior, offset = ones if part.weights is None else part.weights, 0 * ones if part.offset is None else part.offset
        yield part.X, [part.y, prior, offset]


def _tally(backend: Backend, rows: Rows, directions: Array, scheme: Scheme) -> Array:
    """Counts of rows along each of ``(models, k, p)`` directions, as ``(models, 1, k (2 + 2 p))`` records.

    They are of the rows that go forward, and astray; for each column, of the ties in which its term is lost in what is
    left over; and of the rows in which its term is faint, less those in which it is not.
    """
    xp, (_, k, p) = backend.xp, directions.shape
    counts = xp.zeros((rows.count, k, 2 + 2 * p))
    for X, others in _runs(backend, rows, 2 * k):
        terms = X[:, None] * directions[:, :, None]
        change, size = dot(backend, terms)[..., None], dot(backend, terms := abs(terms))[..., None]
        verdict = elementwise(backend, _verdict(scheme), change, size, *(values[:, None, :, None] for values in others))
        present = (terms > 0) & (verdict != UNMOVED)
        lost = present & (verdict == TIED) & (terms < 100 * (abs(change) + EPS * size))
        faint = 2 * (present & (terms < 100 * TIE * size)).sum(axis=2) - present.sum(axis=2)
        counts += xp.concatenate([*(x.sum(axis=2) for x in (verdict == FORWARD, verdict == ASTRAY, lost)), faint], 2)
    return counts.reshape(rows.count, 1, -1)


def _gradient(backend: Backend, rows: Rows, direction: Array, point: Array, alpha: Array, scheme: Scheme) -> Array:
    """``X'WX direction`` over the rows that should be tied, as ``(models, 1, p)`` records."""
    total = backend.xp.zeros((rows.count, rows.p))
    for X, others in _runs(backend, rows, 2):
        change, linear = (dot(backend, X, vector[:, None]) for vector in (direction, point))
        weighed = elementwise(backend, _weighed_change(scheme), change, linear, alpha[:, None], *others)
        total += dot(backend, transposed(backend.xp.where(weighed[..., None] == 0, 0.0, X)), weighed[:, None])
    return total[:, None]


def _separates(backend: Backend, rows: Rows, scheme: Scheme, directions: list[Array]) -> Array:
    """Whether any of these ``(models, p)`` directions is a proof."""
    xp, p = backend.xp, rows.p
    stacked = xp.stack([xp.where(xp.isfinite(direction), direction, 0.0) for direction in directions], axis=1)
    counts = across(backend, rows, partial(_tally, scheme=scheme), added, stacked).sum(axis=1)
    some = counts.reshape(rows.count, len(directions), -1) > 0
    # A coefficient that only outliers feel can hide in the ties of the other rows, where it has not cancelled.
    hides = (some[..., 2 : 2 + p] & some[..., 2 + p :]).any(axis=2)
    return (some[..., 0] & ~some[..., 1] & ~hides).any(axis=1)


def _main_part(xp: Any, direction: Array, factor: Array, least: float) -> Array:
    """Without the entries that, in standard errors, are under this share of the largest."""
    unscaled_stderr = factor[:, schemas(direction.shape[1]).factor.unscaled_stderr]
    size = xp.where(unscaled_stderr > 0, abs(direction) / unscaled_stderr, 0.0)
    return xp.where(size > least * size.max(axis=1, keepdims=True), direction, 0.0)


def _is_proven(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme) -> Array:
    """Tries the point and Newton's step, less what belongs to the finite coefficients."""
    xp, schema = backend.xp, irls_schemas(rows.p).iterate
    iterate, factor = solution.estimate[rows.models], solution.factor[rows.models]
    point, step = iterate[:, schema.base], iterate[:, schema.step]
    at_hand = [point, point * iterate[:, schema.diverges], _main_part(xp, step, factor, 1e-3)]
    proven = _separates(backend, rows, scheme, at_hand)
    if len(left := xp.flatnonzero(~proven)):
        # Rows can be tied at a value like 1e-17, as centring leaves. The step must then be projected to find the ties.
        rows, step, factor, state = rows.only(rows.numbers(xp)[left]), step[left], factor[left], iterate[left]
        root, work = inverse_factor(xp, factor, rows.p), partial(_gradient, scheme=scheme)
        for _ in range(3):
            gradient = across(backend, rows, work, added, step, point[left], state[:, schema.alpha]).sum(axis=1)
            step = step - dot(backend, root, dot(backend, transposed(root), gradient[:, None])[:, None])
        parts = [_main_part(xp, step, factor, least) for least in (1e-2, 1e-8, 1e-16, 1e-24)]
        proven[left] = _separates(backend, rows, scheme, parts)
    return proven


def settle_suspects(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> Array:
    """Set the models that stopped on suspicion to go on: to their close if it is proven, or else with more steps."""
    xp, p, iterate = backend.xp, solution.coef.shape[1], solution.estimate
    schema, models = irls_schemas(p).iterate, xp.flatnonzero(solution.status == SUSPECTED)
    if not len(models):
        return models
    is_proven = xp.ones(len(models), bool)
    # An intercept moves every row alike, so the suspicion is proof enough.
    for part in () if scheme.intercept_only else in_copies(backend, rows.only(models)):
        is_proven[xp.searchsorted(models, part.models)] = _is_proven(backend, part, solution, scheme)
    iterate[models, schema.phase], iterate[models, schema.outcome] = float(Phase.CLOSE), float(Status.SEPARATED)
    if len(cleared := models[~is_proven]):
        spent, at_start = iterate[cleared, schema.steps] >= limits.max_iter, schemas(p).factor.status
        iterate[cleared, schema.phase] = xp.where(spent, float(Phase.CLOSE), float(Phase.STEP))
        iterate[cleared, schema.outcome] = xp.where(
            spent, float(Status.NOT_CONVERGED), solution.factor[cleared, at_start]
        )
        iterate[cleared, schema.diverges], iterate[cleared, schema.faded], iterate[cleared, schema.wait] = (
            0,
            0,
            REPRIEVE,
        )
    return models
