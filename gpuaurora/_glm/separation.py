"""Verifies that a generalised linear model is separated, so that it has no finite maximum-likelihood estimate.

The sums of IRLS can only suggest separation: a far outlier in X limits the steps in the same way, and moves the other
rows too little for their sums to show it. The proof is a separating direction d. Every row must either have x'd = 0 (a
tie), or move along d towards a perfect fit at infinite eta, and at least one must move. Each x'd is compared with sum
|x_j d_j|, so neither the columns' units nor outliers affect the test.

The thresholds in this module are empirical margins.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from gpuaurora._batch.row_chunks import map_row_chunks
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.state import MAYBE_SEPARATED, IrlsControl, Phase, Scheme, irls_schemas
from gpuaurora._glm.steps import UNPROVEN_STEPS
from gpuaurora._least_squares.records import Solution, inverse_factor, schemas
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._linalg.products import added, dot
from gpuaurora._linalg.rules import EPS
from gpuaurora._linalg.stacks import transposed
from gpuaurora._status import Pending, Status
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

TIE = 1e-11  # a row is tied if |x'd| <= TIE * sum |x_j d_j|
# What a direction does to a row; UNMOVED if its terms are all 0 or it is omitted.
UNMOVED, TIED, SEPARATING, OPPOSING = 0.0, 1.0, 2.0, 3.0


def _counts(along: Value, y: Value, prior: Value, offset: Value) -> Value:
    """Whether a row is in the fit. `along` is any product with x, so it is NaN if x has a missing value."""
    return ~(np.isnan(along) | np.isnan(y) | np.isnan(prior) | np.isnan(offset) | (prior == 0))


@cache
def _effect_on_row(scheme: Scheme) -> Callable[..., Value]:
    """The traced formula that classifies a row, from ``change = x'd`` and ``size = sum |x_j d_j|``."""

    def of_row(change: Value, size: Value, y: Value, prior: Value, offset: Value) -> Value:
        effect = np.where(scheme.distribution.separating_sign(y, scheme.link) * change > 0, SEPARATING, OPPOSING)
        effect = np.where((abs(change) <= TIE * size) & (size < np.inf), TIED, effect)
        return np.where(_counts(size, y, prior, offset) & (size != 0), effect, UNMOVED)

    return of_row


@cache
def _weighted_change(scheme: Scheme) -> Callable[..., Value]:
    """The traced formula of ``w x'd`` for a row that is nearly tied, and else 0. w is the observed information."""

    def of_row(change: Value, linear: Value, alpha: Value, y: Value, prior: Value, offset: Value) -> Value:
        weight = prior * scheme.distribution.slopes(y, scheme.link(linear + offset), alpha).observed
        return np.where(_counts(linear, y, prior, offset) & (abs(change) < 1e-4), weight * change, 0.0)

    return of_row


def _row_chunks(backend: Backend, rows: Rows, copies: int) -> Iterator[tuple[Array, list[Array]]]:
    """X and ``[y, prior, offset]``, in row chunks of which this many copies fit in the scratch memory."""
    height = max(backend.scratch_size // (copies * rows.count * (rows.p + 4)), 16)
    for first in range(0, rows.n, height):
        part, ones = rows.between(first, first + height).flat(backend.xp), backend.xp.ones((1, 1))
        prior, offset = ones if part.weights is None else part.weights, 0 * ones if part.offset is None else part.offset
        yield part.X, [part.y, prior, offset]


def _tally(backend: Backend, rows: Rows, directions: Array, scheme: Scheme) -> Array:
    """Counts of rows along each of ``(models, k, p)`` directions, as ``(models, 1, k (2 + 2 p))`` records.

    A direction's counts are: the separating rows; the opposing rows; for each column j, the tied rows whose term x_j
    d_j is too small to be told from the remainder x'd; and for each column, the rows whose term is negligible beside
    the others, less the rows whose term is not.
    """
    xp, (_, k, p) = backend.xp, directions.shape
    counts = xp.zeros((rows.count, k, 2 + 2 * p))
    for X, others in _row_chunks(backend, rows, 2 * k):
        terms = X[:, None] * directions[:, :, None]
        change, size = dot(backend, terms)[..., None], dot(backend, terms := abs(terms))[..., None]
        effect = elementwise(
            backend, _effect_on_row(scheme), change, size, *(values[:, None, :, None] for values in others)
        )
        present = (terms > 0) & (effect != UNMOVED)
        lost = present & (effect == TIED) & (terms < 100 * (abs(change) + EPS * size))
        faint = 2 * (present & (terms < 100 * TIE * size)).sum(axis=2) - present.sum(axis=2)
        counts += xp.concatenate([*(x.sum(axis=2) for x in (effect == SEPARATING, effect == OPPOSING, lost)), faint], 2)
    return counts.reshape(rows.count, 1, -1)


def _gradient(backend: Backend, rows: Rows, direction: Array, point: Array, alpha: Array, scheme: Scheme) -> Array:
    """``X'WX direction`` over the nearly tied rows, as ``(models, 1, p)`` records."""
    total = backend.xp.zeros((rows.count, rows.p))
    for X, others in _row_chunks(backend, rows, 2):
        change, linear = (dot(backend, X, vector[:, None]) for vector in (direction, point))
        weighted = elementwise(backend, _weighted_change(scheme), change, linear, alpha[:, None], *others)
        total += dot(backend, transposed(backend.xp.where(weighted[..., None] == 0, 0.0, X)), weighted[:, None])
    return total[:, None]


def _separates(backend: Backend, rows: Rows, scheme: Scheme, directions: list[Array]) -> Array:
    """Whether any of these ``(models, p)`` directions separates each model."""
    xp, p = backend.xp, rows.p
    stacked = xp.stack([xp.where(xp.isfinite(direction), direction, 0.0) for direction in directions], axis=1)
    counts = map_row_chunks(backend, rows, partial(_tally, scheme=scheme), added, stacked).sum(axis=1)
    some = counts.reshape(rows.count, len(directions), -1) > 0
    # A coefficient that matters only to outliers can pass within the other rows' tolerance for ties, without cancelling
    # there. Such a direction proves nothing.
    hides = (some[..., 2 : 2 + p] & some[..., 2 + p :]).any(axis=2)
    return (some[..., 0] & ~some[..., 1] & ~hides).any(axis=1)


def _main_part(xp: Any, direction: Array, factor: Array, least: float) -> Array:
    """`direction`, with zeros for the entries that, in standard errors, are under `least` times the largest."""
    unscaled_stderr = factor[:, schemas(direction.shape[1]).factor.unscaled_stderr]
    size = xp.where(unscaled_stderr > 0, abs(direction) / unscaled_stderr, 0.0)
    return xp.where(size > least * size.max(axis=1, keepdims=True), direction, 0.0)


def _is_proven(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme) -> Array:
    """Whether the coefficients or Newton's step give a separating direction, once their finite part is dropped."""
    xp, schema = backend.xp, irls_schemas(rows.p).iterate
    iterate, factor = solution.estimate[rows.models], solution.factor[rows.models]
    point, step = iterate[:, schema.base], iterate[:, schema.step]
    candidates = [point, point * iterate[:, schema.diverges], _main_part(xp, step, factor, 1e-3)]
    proven = _separates(backend, rows, scheme, candidates)
    if len(left := xp.flatnonzero(~proven)):
        # Rows can be tied at a value like 1e-17, as centring leaves. Project the step onto the null space of the nearly
        # tied rows, by three rounds of d -= (R'R)^-1 X'WX d.
        rows, step, factor, state = rows.only(rows.numbers(xp)[left]), step[left], factor[left], iterate[left]
        root, work = inverse_factor(xp, factor, rows.p), partial(_gradient, scheme=scheme)
        for _ in range(3):
            gradient = map_row_chunks(backend, rows, work, added, step, point[left], state[:, schema.alpha]).sum(axis=1)
            step = step - dot(backend, root, dot(backend, transposed(root), gradient[:, None])[:, None])
        parts = [_main_part(xp, step, factor, least) for least in (1e-2, 1e-8, 1e-16, 1e-24)]
        proven[left] = _separates(backend, rows, scheme, parts)
    return proven


def check_separation(
    backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, control: IrlsControl, limits: bool
) -> None:
    """Test the models that stopped as MAYBE_SEPARATED, and give the status RETRY to those that must resume.

    A separated model goes to its final pass, if its `limits` are wanted. Another takes more steps, if it has any left.
    """
    xp, p, iterate = backend.xp, solution.coef.shape[1], solution.estimate
    schema, models = irls_schemas(p).iterate, xp.flatnonzero(solution.status == MAYBE_SEPARATED)
    if not len(models):
        return
    is_proven = xp.ones(len(models), bool)
    # An intercept moves every row alike, so for that model the test on the sums is already a proof.
    for part in () if scheme.intercept_only else in_copies(backend, rows.only(models)):
        is_proven[xp.searchsorted(models, part.models)] = _is_proven(backend, part, solution, scheme)
    solution.status[models] = Pending.RETRY.value
    if not limits:
        solution.status[models[is_proven]] = Status.SEPARATED.value
    iterate[models, schema.phase], iterate[models, schema.outcome] = float(Phase.FINAL), float(Status.SEPARATED)
    if len(unproven := models[~is_proven]):
        spent, at_start = iterate[unproven, schema.steps] >= control.max_iter, schemas(p).factor.status
        iterate[unproven, schema.phase] = xp.where(spent, float(Phase.FINAL), float(Phase.STEP))
        iterate[unproven, schema.outcome] = xp.where(
            spent, float(Status.NOT_CONVERGED), solution.factor[unproven, at_start]
        )
        (
            iterate[unproven, schema.diverges],
            iterate[unproven, schema.negligible_signal],
            iterate[unproven, schema.wait],
        ) = (
            0,
            0,
            UNPROVEN_STEPS,
        )
