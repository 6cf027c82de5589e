"""Verifies that a generalised linear model is separated, so that it has no finite maximum-likelihood estimate.

The sums of IRLS can only suggest separation: a far outlier in X limits the steps in the same way, and moves the other
rows too little for their sums to show it. The proof is a separating direction d. Every row must either have x'd = 0 (a
tie), or move along d towards a perfect fit at infinite eta, and at least one must move. Each x'd is compared with sum
|x_j d_j|, so neither the columns' units nor outliers affect the test.

A model is tested when its weights have decayed. If only its status matters, it is also tested at the first signs.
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
from gpuaurora._glm.directions import counts
from gpuaurora._glm.kernels import tally
from gpuaurora._glm.state import MAYBE_SEPARATED, IrlsControl, Phase, Scheme, irls_schemas
from gpuaurora._glm.steps import UNPROVEN_STEPS
from gpuaurora._least_squares.records import Solution, inverse_factor, schemas
from gpuaurora._least_squares.size_classes import by_size, in_copies
from gpuaurora._linalg.products import added, dot
from gpuaurora._linalg.stacks import transposed
from gpuaurora._status import Pending, Status
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array


@cache
def _weighted_change(scheme: Scheme) -> Callable[..., Value]:
    """The traced formula of ``w x'd`` for a row that is nearly tied, and else 0. w is the observed information."""

    def of_row(change: Value, linear: Value, alpha: Value, y: Value, prior: Value, offset: Value) -> Value:
        weight = prior * scheme.distribution.slopes(y, scheme.link(linear + offset), alpha).observed
        return np.where(counts(linear, y, prior, offset) & (abs(change) < 1e-4), weight * change, 0.0)

    return of_row


def _row_chunks(backend: Backend, rows: Rows) -> Iterator[tuple[Array, list[Array]]]:
    """X and ``[y, prior, offset]``, in row chunks of which two copies fit in the scratch memory."""
    height = max(backend.scratch_size // (2 * rows.count * (rows.p + 4)), 16)
    for first in range(0, rows.n, height):
        part, ones = rows.between(first, first + height).flat(backend.xp), backend.xp.ones((1, 1))
        prior, offset = ones if part.weights is None else part.weights, 0 * ones if part.offset is None else part.offset
        yield part.X, [part.y, prior, offset]


def _gradient(backend: Backend, rows: Rows, direction: Array, point: Array, alpha: Array, scheme: Scheme) -> Array:
    """``X'WX direction`` over the nearly tied rows, as ``(models, 1, p)`` records."""
    total = backend.xp.zeros((rows.count, rows.p))
    for X, others in _row_chunks(backend, rows):
        change, linear = (dot(backend, X, vector[:, None]) for vector in (direction, point))
        weighted = elementwise(backend, _weighted_change(scheme), change, linear, alpha[:, None], *others)
        total += dot(backend, transposed(backend.xp.where(weighted[..., None] == 0, 0.0, X)), weighted[:, None])
    return total[:, None]


def _separates(backend: Backend, rows: Rows, scheme: Scheme, directions: list[Array]) -> Array:
    """Whether any of these ``(models, p)`` directions separates each model. They are tried in turn."""
    xp, p, work = backend.xp, rows.p, partial(tally, scheme=scheme)
    proven = xp.zeros(rows.count, bool)
    for direction in directions:
        if not len(left := xp.flatnonzero(~proven)):
            break
        finite = xp.where(xp.isfinite(direction), direction, 0.0)[left]
        some = map_row_chunks(backend, rows.only(rows.numbers(xp)[left]), work, added, finite).sum(axis=1) > 0
        # A coefficient that matters only to outliers can pass within the other rows' tolerance for ties, without
        # cancelling there. Such a direction proves nothing.
        hides = (some[:, 2 : 2 + p] & some[:, 2 + p :]).any(axis=1)
        proven[left] = some[:, 0] & ~some[:, 1] & ~hides
    return proven


def _main_part(xp: Any, direction: Array, factor: Array, least: float) -> Array:
    """`direction`, with zeros for the entries that, in standard errors, are under `least` times the largest."""
    unscaled_stderr = factor[:, schemas(direction.shape[1]).factor.unscaled_stderr]
    size = xp.where(unscaled_stderr > 0, abs(direction) / unscaled_stderr, 0.0)
    return xp.where(size > least * size.max(axis=1, keepdims=True), direction, 0.0)


def _at_first_sight(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme) -> Array:
    """Whether an early iterate already gives a separating direction."""
    xp, schema, iterate = backend.xp, irls_schemas(rows.p).iterate, solution.estimate[rows.models]
    # Dummies and genotypes separate along ratios of small whole numbers, which the first steps already come near.
    main = _main_part(xp, iterate[:, schema.step], solution.factor[rows.models], 0.25)
    rounded = xp.rint(6 * main / abs(main).max(axis=1, keepdims=True))
    return _separates(backend, rows, scheme, [rounded, iterate[:, schema.base]])


def _after_decay(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme) -> Array:
    """Whether Newton's step or the coefficients give a separating direction, once their finite part is dropped."""
    schema, iterate = irls_schemas(rows.p).iterate, solution.estimate[rows.models]
    point, main = (
        iterate[:, schema.base],
        _main_part(backend.xp, iterate[:, schema.step], solution.factor[rows.models], 1e-3),
    )
    return _separates(backend, rows, scheme, [main, point * iterate[:, schema.diverges], point])


def _after_projection(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme) -> Array:
    """The same for rows that are tied at a value like 1e-17, as centring leaves.

    It projects the step onto the null space of the nearly tied rows, by three rounds of ``d -= (R'R)^-1 X'WX d``.
    """
    xp, schema = backend.xp, irls_schemas(rows.p).iterate
    iterate, factor = solution.estimate[rows.models], solution.factor[rows.models]
    point, step, alpha = iterate[:, schema.base], iterate[:, schema.step], iterate[:, schema.alpha]
    root, work = inverse_factor(xp, factor, rows.p), partial(_gradient, scheme=scheme)
    for _ in range(3):
        gradient = map_row_chunks(backend, rows, work, added, step, point, alpha).sum(axis=1)
        step = step - dot(backend, root, dot(backend, transposed(root), gradient[:, None])[:, None])
    parts = [_main_part(xp, step, factor, least) for least in (1e-2, 1e-8, 1e-16, 1e-24)]
    return _separates(backend, rows, scheme, parts)


def check_separation(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, control: IrlsControl) -> None:
    """Test the models that stopped as MAYBE_SEPARATED, and give the status RETRY to those that must resume.

    A separated model goes to its final pass, if `control.wants_limits`. Another takes more steps, if it has any left.
    """
    xp, p, iterate = backend.xp, solution.coef.shape[1], solution.estimate
    schema, models = irls_schemas(p).iterate, xp.flatnonzero(solution.status == MAYBE_SEPARATED)
    if not len(models):
        return
    # An intercept moves every row alike, so for that model the test on the sums is already a proof.
    late, proven = iterate[models, schema.suspected] == 0, xp.full(len(models), scheme.intercept_only)
    attempts = (_at_first_sight, ~late, by_size), (_after_decay, late, by_size), (_after_projection, late, in_copies)
    for attempt, applies, in_parts in attempts:
        left = models[applies & ~proven]
        for part in in_parts(backend, rows.only(left)) if len(left) else ():
            proven[xp.searchsorted(models, part.models)] = attempt(backend, part, solution, scheme)

    ends = late & (proven | (iterate[models, schema.steps] >= control.max_iter))
    ending = xp.where(proven, float(Status.SEPARATED), float(Status.NOT_CONVERGED))
    iterate[models, schema.outcome] = xp.where(ends, ending, solution.factor[models, schemas(p).factor.status])
    iterate[models, schema.phase] = xp.where(ends, float(Phase.FINAL), float(Phase.STEP))
    # The last step is untested, and after extrapolation it can be wild in the rows that have lost all weight.
    hurried = models[ends & (iterate[models, schema.suspicions] > 0)]
    iterate[hurried, schema.point], iterate[hurried, schema.step] = iterate[hurried, schema.base], 0
    iterate[hurried, schema.point_low] = iterate[hurried, schema.base_low]
    refuted = models[late & ~proven]
    iterate[refuted, schema.diverges], iterate[refuted, schema.negligible_signal] = 0, 0
    iterate[refuted, schema.wait] = UNPROVEN_STEPS
    solution.status[models] = Pending.RETRY.value
    if not control.wants_limits:
        solution.status[models[proven]] = Status.SEPARATED.value
