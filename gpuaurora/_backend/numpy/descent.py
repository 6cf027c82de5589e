"""The vector work of the minimisers. A single problem has no batch axis, and its scalars are Python floats."""

import struct
from collections.abc import Sequence
from types import EllipsisType
from typing import TypeAlias

import numpy as np
from scipy.linalg.blas import daxpy, ddot, dscal

from gpuaurora import _descent_rules as rules
from gpuaurora._descent_rules import Limits, Problems, Search, Shift, Trial, TrialRule
from gpuaurora._trace import Value
from gpuaurora._types import Array

Chosen: TypeAlias = Array | EllipsisType  # the numbers of some problems of a batch, or the single problem
_STEP = Search._fields.index("step")
_ROW = struct.Struct(f"{len(Search._fields)}d")


def _choose(mask: Value) -> Chosen | None:
    if type(mask) is not np.ndarray:
        return ... if mask else None
    return np.flatnonzero(mask) if mask.any() else None


def _load(problems: Problems, chosen: Chosen) -> Search:
    return Search._make(problems.table.tolist() if chosen is ... else problems.table.take(chosen, axis=1))


def _store(problems: Problems, chosen: Chosen, s: Search) -> None:
    if chosen is ...:
        _ROW.pack_into(problems.table.data, 0, *s)  # several times faster than an assignment
    else:
        for row, values in zip(problems.table, s, strict=True):
            row[chosen] = values


def _pick(scalars: Value, chosen: Chosen) -> Value:
    return scalars[chosen] if type(scalars) is np.ndarray and scalars.ndim else scalars


def _column(scalars: Value) -> Value:
    return scalars[..., None] if type(scalars) is np.ndarray else scalars


def _dot(a: Array, b: Array) -> Value:
    # Both are BLAS's dot product, so they round alike.
    return ddot(a, b) if a.ndim == 1 else np.vecdot(a, b)


def _slot(problems: Problems, chosen: Array, number: Array) -> tuple:
    """Where the history holds each problem's pair with this number."""
    return chosen, number.astype(int) % problems.history.shape[-3]


def _trial_points(problems: Problems) -> Array:
    table = problems.table
    if table.ndim == 1:
        return problems.x + table[_STEP] * problems.direction if table[0] < rules.TURNING else problems.x.copy()
    trials = problems.x + _column(table[_STEP]) * problems.direction
    return np.where(_column(table[0] < rules.TURNING), trials, problems.x)


def _move_one(problems: Problems, before: Search, after: Search, gradient: Array, change: Array) -> None:
    move = before.step * problems.direction
    problems.x += move
    np.maximum(problems.extent, abs(problems.x), out=problems.extent)
    problems.gradient[:] = gradient
    if after.pair_scale > 0 and (ring := problems.ring):
        stored_move, stored_change = ring[int(before.pairs) % len(ring)]
        np.multiply(move, after.pair_scale, stored_move)
        np.multiply(change, after.pair_scale, stored_change)


def line_search(problems: Problems, rule: TrialRule, limits: Limits, value: Value, gradient: Array) -> None:
    chosen = _choose(problems.table[0] < rules.TURNING)
    if chosen is None:
        return
    before, gradient, direction = _load(problems, chosen), gradient[chosen], problems.direction[chosen]
    change = gradient - problems.gradient[chosen]
    distance = _dot(problems.metric[chosen] * change, change)
    trial = Trial(_pick(value, chosen), _dot(gradient, direction), _dot(gradient, gradient), distance)
    after = rule(before, limits, trial)
    _store(problems, chosen, after)
    if (moved := _choose(after.moved > 0)) is None:
        return
    if chosen is ...:
        _move_one(problems, before, after, gradient, change)
        return
    move, movers = _column(before.step) * direction, chosen[moved]
    problems.x[movers] += move[moved]
    problems.extent[movers] = np.maximum(problems.extent[movers], abs(problems.x[movers]))
    problems.gradient[movers] = gradient[moved]
    if problems.history.size and (paired := _choose(after.pair_scale > 0)) is not None:
        slot = _slot(problems, chosen[paired], before.pairs[paired])
        scale = _column(after.pair_scale[paired])
        problems.history[(*slot, 0)] = scale * move[paired]
        problems.history[(*slot, 1)] = scale * change[paired]


def _newest_first(problems: Problems, chosen: Chosen, pairs: Value) -> Sequence[Array]:
    """The stored pairs. A problem with fewer than others is padded with zeros, which change nothing."""
    history = problems.history
    m = history.shape[-3]
    if chosen is ...:
        end, ring = int(pairs) % m, problems.ring
        return (ring[:end] if pairs < m else ring[end:] + ring[:end])[::-1]
    found = []
    for age in range(1, int(min(pairs.max(), m)) + 1):
        pair = history[_slot(problems, chosen, pairs - age)]
        pair[pairs < age] = 0
        found.append(pair.swapaxes(0, 1))
    return found


def _scale_rows(shares: Array, vectors: Array) -> Array:
    vectors *= shares[:, None]
    return vectors


def _add_rows(vectors: Array, total: Array) -> None:
    total += vectors


def _is_close(problems: Problems, chosen: Chosen, s: Search, limits: Limits, step: Array) -> Value:
    gain = abs(_dot(problems.gradient[chosen], step))
    close = ~rules.is_far(s, limits, gain, problems.x[chosen].T, step.T, problems.extent[chosen].T).any(0)
    return close.item() if chosen is ... else close


def _two_loop(problems: Problems, chosen: Chosen, limits: Limits) -> None:
    s, gradient = _load(problems, chosen), problems.gradient[chosen]
    # BLAS takes half the time of NumPy's operators. One daxpy would fuse the product, and round unlike a batch.
    dot, scale, add = (ddot, dscal, daxpy) if chosen is ... else (np.vecdot, _scale_rows, _add_rows)
    pairs, shares, direction = _newest_first(problems, chosen, s.pairs), [], -gradient
    for move, change in pairs:
        shares.append(share := dot(move, direction))
        add(scale(-share, change.copy()), direction)
    metric = problems.metric[chosen]
    direction *= _column(rules.first_scale(s, dot(metric * direction, direction))) * metric
    for move, change in reversed(pairs):
        add(scale(shares.pop() - dot(change, direction), move.copy()), direction)
    problems.direction[chosen] = direction
    if np.any(rules.is_level(s, limits)):
        s = s._replace(close=_is_close(problems, chosen, s, limits, direction) & (s.pairs > 0))
    _store(problems, chosen, rules.lbfgs_turn(s, limits, dot(gradient, direction)))


def _pieces(problems: Problems, doubles: int) -> list[Chosen]:
    """The problems that are TURNING, in groups whose working copies, of `doubles` each, stay in the cache."""
    chosen = _choose(problems.table[0] == rules.TURNING)
    if chosen is None or chosen is ...:
        return [] if chosen is None else [chosen]
    size = max(2**18 // doubles, 1)
    return [chosen[first : first + size] for first in range(0, len(chosen), size)]


def two_loop(problems: Problems, limits: Limits) -> Array:
    m, _, p = problems.history.shape[-3:]
    for chosen in _pieces(problems, 2 * m * p):
        _two_loop(problems, chosen, limits)
    return _trial_points(problems)


def _factor(hessian: Array, gradient: Array, added: Array) -> tuple[Array, Array]:
    """Cholesky's L for the Hessian with `added` on its diagonal, above a last row that is ``L^-1 (-gradient)``.

    Also the number of good pivots. Only the columns before the first bad one mean anything.
    """
    p = gradient.shape[-1]
    L = np.concatenate([hessian, -gradient[..., None, :]], axis=-2)
    diagonal = np.einsum("...ii->...i", L[..., :p, :])
    diagonal += added
    for j in range(p):
        column = L[..., j:, j]
        if j:
            column -= np.vecdot(L[..., j:, :j], L[..., j : j + 1, :j])
        column /= np.sqrt(column[..., :1])
    return L, np.logical_and.accumulate(diagonal > 0, axis=-1).sum(-1)


def _substitute(L: Array, good: Array) -> Array:
    """The Newton direction if every pivot was good; else one whose curvature is the first bad pivot."""
    p = L.shape[-1]
    if good.min() == p:
        direction = L[..., p, :].copy()
    else:
        index, bad = np.arange(p), good[..., None]
        row = np.take_along_axis(L, bad[..., None], axis=-2)[..., 0, :]
        direction = np.where(index < bad, row, np.where(index == bad, -1.0, 0.0))
        L = np.where((index < bad)[..., None] & (index < bad)[..., None, :], L[..., :p, :], np.eye(p))
    for j in range(p - 1, -1, -1):
        entry = direction[..., j : j + 1]
        entry /= L[..., j, j : j + 1]
        direction[..., :j] -= L[..., j, :j] * entry
    return direction


def _newton_step(problems: Problems, chosen: Chosen, limits: Limits, hessian: Array) -> None:
    s, gradient, x = _load(problems, chosen), problems.gradient[chosen], problems.x[chosen]
    p = x.shape[-1]
    plain = (lambda value: value.item()) if chosen is ... else (lambda value: value)
    finite = np.isfinite(hessian).all((-2, -1))
    diagonal = abs(np.diagonal(hessian, axis1=-2, axis2=-1))
    others = diagonal[..., None, :]
    borne = np.where(others > 0, hessian * hessian / others, abs(hessian)).max(-1)
    for stand_in in (borne, others.max(-1), 1.0):
        diagonal = np.where(diagonal > 0, diagonal, stand_in)

    least = plain(diagonal.min(-1))
    if np.any(rules.is_level(s, limits)):
        L, good = _factor(hessian, gradient, rules.least_shift(limits).relative * diagonal)
        s = s._replace(close=_is_close(problems, chosen, s, limits, _substitute(L, good)) & plain(good == p))
    margin = _column(rules.margin(s, limits)) * diagonal
    weak, weak_good = _factor(hessian, gradient, -margin)
    firm = convex = weak_good == p
    if not firm.all():
        strong, strong_good = _factor(hessian, gradient, margin)
        convex = firm | (strong_good == p)

    def factor(shift: Shift) -> tuple[Array, Array]:
        return _factor(hessian, gradient, _column(shift.relative) * diagonal + _column(shift.damping))

    def either(mask: Array, a: Shift, b: Shift) -> Shift:
        return Shift._make(rules.where(plain(mask), *both) for both in zip(a, b, strict=True))

    shift = rules.first_shift(s, limits, least)
    L, good = factor(shift)
    probes = ~firm & rules.is_stationary(s, limits)
    raised = failing = (good < p) & finite & ~probes
    if raised.any():
        for _ in range(rules.MOST_SHIFTS):
            shift = either(failing, rules.next_shift(shift, limits, least), shift)
            failing = failing & (factor(shift)[1] < p)
            if not failing.any():
                break
        L, good = factor(either(raised, rules.safe_shift(shift), shift))
    solved = finite & (probes | (good == p))
    if probes.any():
        L, good = np.where(probes[..., None, None], weak, L), np.where(probes, weak_good, good)
    direction = np.where(solved[..., None], _substitute(L, good), np.nan)
    if (bends := ~convex & ~probes).any():
        bent = _substitute(strong, strong_good)
        measures = _dot(diagonal * direction, direction), _dot(gradient, bent), _dot(diagonal * bent, bent)
        direction = np.where(bends[..., None], direction + _column(rules.detour(*measures)) * bent, direction)
    problems.direction[chosen] = direction
    sums = _dot(gradient, direction), _dot(direction, direction), _dot(x, x)
    _store(problems, chosen, rules.newton_turn(s, limits, shift, plain(firm), plain(convex), *sums))


def newton_step(problems: Problems, limits: Limits, hessian: Array) -> Array:
    for chosen in _pieces(problems, hessian.shape[-1] ** 2):
        _newton_step(problems, chosen, limits, hessian[chosen])
    return _trial_points(problems)
