"""The minimisers' primitives in NumPy. Each works on a copy of the problems that concern it, and writes that back."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._rules import Problems, Search, SearchOptions, Shift, Trial, TrialRule


@contextmanager
def _only(problems: Problems, chosen: Array) -> Iterator[Problems]:
    """A copy of the `chosen` problems, with one batch axis, written back on exit. The history stays whole."""
    vectors = problems.x, problems.gradient, problems.direction, problems.extent, problems.metric
    copies = [vector[chosen] for vector in vectors]
    history = problems.history.reshape(chosen.size, *problems.history.shape[-3:])
    x, gradient, direction, extent, metric = copies
    part = Problems(problems.table[:, chosen], x, gradient, direction, extent, metric, history)
    yield part
    problems.table[:, chosen] = part.table
    for vector, copy in zip(vectors, copies, strict=True):
        vector[chosen] = copy


def _store(part: Problems, s: Search) -> None:
    part.table[...] = np.broadcast_arrays(*s)


def _trial_points(problems: Problems) -> Array:
    s, x = problems.scalars, problems.x
    return np.where(s.stage[..., None] < rules.NEEDS_DIRECTION, x + s.step[..., None] * problems.direction, x)


def _is_close(part: Problems, options: SearchOptions, step: Array) -> Array:
    gain = abs(np.vecdot(part.gradient, step))
    return ~rules.is_far(part.scalars, options, gain, part.x.T, step.T, part.extent.T).any(0)


def line_search(problems: Problems, rule: TrialRule, options: SearchOptions, value: Array, gradient: Array) -> None:
    waiting = problems.scalars.stage < rules.NEEDS_DIRECTION
    with _only(problems, waiting) as part:
        before, gradient = part.scalars, gradient[waiting]
        move, change = before.step[:, None] * part.direction, gradient - part.gradient
        sums = np.vecdot(gradient, part.direction), np.vecdot(gradient, gradient)
        after = rule(before, options, Trial(value[waiting], *sums, np.vecdot(part.metric * change, change)))
        moved, stores_pair = after.moved > 0, after.pair_scale > 0
        part.x[moved] += move[moved]
        part.gradient[moved] = gradient[moved]
        part.extent[...] = np.maximum(part.extent, abs(part.x))
        if memory := part.history.shape[1]:
            pair = after.pair_scale[:, None, None] * np.stack([move, change], 1)
            slots = before.pairs[stores_pair].astype(int) % memory
            part.history[np.flatnonzero(waiting)[stores_pair], slots] = pair[stores_pair]
        _store(part, after)


def two_loop(problems: Problems, options: SearchOptions) -> Array:
    needs_direction = problems.scalars.stage == rules.NEEDS_DIRECTION
    with _only(problems, needs_direction) as part:
        s, memory, direction = part.scalars, part.history.shape[1], -part.gradient

        def pair(age: int) -> Array:
            """A problem with fewer pairs gets zeros, which change nothing."""
            found = part.history[np.flatnonzero(needs_direction), (s.pairs - age).astype(int) % memory]
            found[s.pairs < age] = 0
            return found.swapaxes(0, 1)

        shares = {}
        for age in range(1, min(memory, int(s.pairs.max(initial=0))) + 1):
            move, change = pair(age)
            shares[age] = np.vecdot(move, direction)
            direction -= shares[age][:, None] * change
        direction *= rules.first_scale(s, np.vecdot(part.metric * direction, direction))[:, None] * part.metric
        for age, share in reversed(shares.items()):
            move, change = pair(age)
            direction += (share - np.vecdot(change, direction))[:, None] * move
        part.direction[...] = direction
        s.close[...] = (s.pairs > 0) & _is_close(part, options, direction)
        _store(part, rules.lbfgs_next_search(s, options, np.vecdot(part.gradient, direction)))
    return _trial_points(problems)


def _diagonal(hessian: Array) -> Array:
    """``|diag H|``, for scaling. A zero becomes ``max_k H_jk^2 / |H_kk|``, or else the largest entry, or else 1."""
    diagonal = abs(np.diagonal(hessian, axis1=1, axis2=2))
    others = diagonal[:, None, :]
    borne = np.where(others > 0, hessian * hessian / others, abs(hessian)).max(2)
    for stand_in in (borne, others.max(2), 1.0):
        diagonal = np.where(diagonal > 0, diagonal, stand_in)
    return diagonal


def _solve(matrix: Array, gradient: Array) -> tuple[Array, Array]:
    """Newton's direction, and whether the matrix is positive definite.

    If it is not, the direction is one whose curvature is the first bad pivot of Cholesky's factorisation.
    """
    count, p = gradient.shape
    L = np.concatenate([matrix, -gradient[:, None]], axis=1)  # the last row becomes L^-1 (-gradient)
    for j in range(p):
        L[:, j:, j] -= np.vecdot(L[:, j:, :j], L[:, j, None, :j])
        L[:, j:, j] /= np.sqrt(L[:, j, j, None])
    is_good = np.logical_and.accumulate(np.diagonal(L, axis1=1, axis2=2) > 0, axis=1)
    good = is_good.sum(1)
    direction = np.where(is_good, L[np.arange(count), good], np.where(np.arange(p) == good[:, None], -1.0, 0.0))
    L = np.where(is_good[:, :, None] & is_good[:, None], L[:, :p], np.eye(p))
    for j in reversed(range(p)):
        direction[:, j] /= L[:, j, j]
        direction[:, :j] -= L[:, j, :j] * direction[:, j, None]
    return direction, good == p


def _newton_direction(part: Problems, options: SearchOptions, hessian: Array) -> None:
    s, gradient, diagonal = part.scalars, part.gradient, _diagonal(hessian)
    finite, least = np.isfinite(hessian).all((1, 2)), diagonal.min(1)

    def solve(shift: Shift) -> tuple[Array, Array]:
        added = (shift.relative * diagonal.T + shift.damping).T
        return _solve(hessian + added[:, None] * np.eye(gradient.shape[1]), gradient)

    step, definite = solve(rules.least_shift(options))
    s.close[...] = definite & _is_close(part, options, step)
    strictly_convex = solve(Shift(-rules.margin(s, options), 0.0))[1]
    curved, convex = solve(Shift(rules.margin(s, options), 0.0))

    shift = rules.first_shift(s, options, least)
    direction, definite = solve(shift)
    raised = failing = ~definite & finite
    for _ in range(rules.MOST_SHIFTS):
        if not failing.any():
            break
        larger = rules.next_shift(shift, options, least)
        shift = Shift._make(np.where(failing, *both) for both in zip(larger, shift, strict=True))
        failing = failing & ~solve(shift)[1]
    if raised.any():
        direction[raised], definite[raised] = (found[raised] for found in solve(rules.safe_shift(shift)))

    measures = (
        np.vecdot(diagonal * direction, direction),
        np.vecdot(gradient, curved),
        np.vecdot(diagonal * curved, curved),
    )
    direction[~convex] += (rules.negative_curvature_share(*measures)[:, None] * curved)[~convex]
    direction[~(finite & definite)] = np.nan
    part.direction[...] = direction
    sums = np.vecdot(gradient, direction), np.vecdot(direction, direction), np.vecdot(part.x, part.x)
    _store(part, rules.newton_next_search(s, options, shift, strictly_convex, convex, *sums))


def newton_step(problems: Problems, options: SearchOptions, hessian: Array) -> Array:
    needs_direction = problems.scalars.stage == rules.NEEDS_DIRECTION
    with _only(problems, needs_direction) as part:
        _newton_direction(part, options, hessian[needs_direction])
    return _trial_points(problems)
