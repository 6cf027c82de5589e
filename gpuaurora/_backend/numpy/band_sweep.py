"""Rotates a difference penalty into banded triangles, column by column, for many series and lambdas at once.

Entries broadcast, so what the series have in common is worked out once. A few sweeps run on scalars instead.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuaurora._backend.numpy.band_window import Window
from gpuaurora._bands import ALIASED, EMPTY, FAINT, RSS, WEIGHT, Sweep, Triangles
from gpuaurora._trace import Value
from gpuaurora._types import Array

_LANES = 2**13  # sweeps that run side by side
_FEW = 4  # sweeps; up to here, scalars are faster


class _Rated:
    """A value, and the rate at which it grows with the logarithm of a factor on all the weights."""

    __array_ufunc__ = None  # so that an operand on the left leaves the operation to this class

    def __init__(self, value: Value, rate: Value) -> None:
        self.value, self.rate = value, rate

    def __add__(self, other: Any) -> "_Rated":
        if isinstance(other, _Rated):
            return _Rated(self.value + other.value, self.rate + other.rate)
        return _Rated(self.value + other, self.rate)

    def __mul__(self, other: Any) -> "_Rated":
        if isinstance(other, _Rated):
            return _Rated(self.value * other.value, self.value * other.rate + self.rate * other.value)
        return _Rated(self.value * other, self.rate * other)

    def __sub__(self, other: Any) -> "_Rated":
        if isinstance(other, _Rated):
            return _Rated(self.value - other.value, self.rate - other.rate)
        return _Rated(self.value - other, self.rate)

    def __rsub__(self, other: Value) -> "_Rated":
        return _Rated(other - self.value, -self.rate)

    def __rtruediv__(self, one: float) -> "_Rated":
        inverse = 1 / self.value
        return _Rated(inverse, -(self.rate * inverse) * inverse)

    __radd__, __rmul__ = __add__, __mul__


def _read(values: Iterator[Value], count: int, rates: bool) -> list[Value]:
    return [_Rated(next(values), next(values)) if rates else next(values) for _ in range(count)]


def _written(entries: Sequence[Value], rates: bool) -> tuple[Value, ...]:
    if not rates:
        return tuple(entries)
    pairs = ((entry.value, entry.rate) if isinstance(entry, _Rated) else (entry, 0.0) for entry in entries)
    return tuple(part for pair in pairs for part in pair)


def _window(size: int, empty: Value, state: Iterator[Value], rates: bool) -> Window:
    """Between columns, the last row is empty and the last column is 0. The state is the rest, and the squares."""
    window = Window(size, empty)
    for row in window.rows[:-1]:
        *row[:-2], row[-1] = _read(state, len(row) - 1, rates)
    (window.squares,) = _read(state, 1, rates)
    return window


def _state(window: Window, rates: bool) -> tuple[Value, ...]:
    return _written([*(entry for row in window.rows[:-1] for entry in (*row[:-2], row[-1])), window.squares], rates)


def _column(width: int, order: int, penalised: bool, rates: bool, *inputs: Value) -> tuple[Any, ...]:
    """From lambda, the weight of an empty row, a row of data and the state: the finished row, and the next state."""
    lam, empty, weight, *entries, response = inputs[: width + 3]
    window = _window(max(width, order + 1), empty, iter(inputs[width + 3 :]), rates)
    data = _Rated(weight, weight) if rates else weight, [1.0, *entries], response
    difference = np.diff(np.eye(order + 1), order, axis=0)[0]
    # The narrower row goes first, while the window's last column is still empty.
    if width <= order:
        window.insert(*data)
    if penalised:
        window.insert(lam, (difference * difference[0]).tolist(), 0.0)
    if width > order:
        window.insert(*data)
    return _written(window.shift(), rates), _state(window, rates)


def _dropped(size: int, rates: bool, *inputs: Value) -> tuple[Value, ...]:
    """The state once a finished row, whose column is left out, has had its say on the later columns."""
    empty, *rest = inputs
    values = iter(rest)
    pivot, *entries, response = _read(values, size + 1, rates)
    window = _window(size, empty, values, rates)
    window.insert(pivot, entries, response)
    return _state(window, rates)


class _Growth:
    """With no penalty, a chain of small pivots can magnify rounding until a dependent column seems to have a pivot.

    This estimates that growth as LINPACK does: it solves U't = the columns' norms, with the signs that make t largest.
    """

    def __init__(self, size: int, lanes: tuple[int, ...]) -> None:
        self.squares, self.owed = np.zeros((2, size + 1, *lanes))

    def needed(self, row: Sequence[Value]) -> Array:
        """Take the data's next row, and give the least pivot that its column needs."""
        self.squares[:-1] = self.squares[1:]
        for m, entry in enumerate([1.0, *row[1:-1]]):
            self.squares[m] += row[0] * entry * entry
        self.t = -np.copysign(np.sqrt(self.squares[0]) + abs(self.owed[0]), self.owed[0])
        return ALIASED * self.t * self.t

    def advance(self, u: Sequence[Value]) -> None:
        self.owed[:-1] = self.owed[1:]
        for m, entry in enumerate(u):
            self.owed[m] += self.t * entry


def _once(values: Array) -> Array:
    """Only the first along the last axis, if all are the same."""
    first = values[..., :1]
    return first if (values[..., -1:] == first).all() and (values == first).all() else values


def _sweep(rows: Array, tally: Array, lam: Array, order: int, rates: bool, factor: Array | None) -> Array:
    """The fields of a Sweep, for ``rows (k, fields, series)`` and ``lam (..., series)``, or with no series' axis."""
    k, width, lanes = len(rows), rows.shape[1] - 1, np.shape(lam)
    size, step, design, weight = max(width, order + 1), 1 + rates, rows[:, :-1], tally[..., WEIGHT][()]
    if lanes:
        design, weight, lam = _once(design), _once(weight), _once(lam)
    least_pivot, empty = ALIASED * weight, EMPTY + FAINT * weight if rates else np.float64(EMPTY)
    state = _state(Window(size, empty), rates)
    unpenalised = lam <= least_pivot
    growth = _Growth(size, lanes) if unpenalised.any() else None
    columns = [partial(_column, width, order, penalised, rates) for penalised in (False, True)]
    log_det = left_out = edf = 0.0
    for j, (entries, response) in enumerate(zip(design, rows[:, -1], strict=True)):
        row = *entries, response
        done, state = columns[j + order < k](lam, empty, *row, *state)
        pivot, kept = done[0], done[0] > least_pivot
        if growth:
            kept = kept & (~unpenalised | (pivot > growth.needed(row)))
        if not (kept.all() if lanes else kept):
            others = _dropped(size, rates, empty, *done, *state)
            state = tuple(np.where(kept, *both)[()] for both in zip(state, others, strict=True))
            done, pivot, left_out = (
                [np.where(kept, entry, 0.0) for entry in done],
                np.where(kept, pivot, 1),
                left_out + ~kept,
            )
        if growth:
            growth.advance(done[step:-step:step])
        log_det = log_det + np.log(pivot)
        if rates:
            edf = edf + done[1] / pivot
        if factor is not None:
            for field, entry in enumerate(done[::step]):
                factor[j, field] = entry
    out = np.empty((5, *lanes))
    out[0], out[2], out[3] = log_det, k - left_out, edf
    out[1], out[4] = tally[..., RSS] + state[-step], tally[..., RSS] + state[-1]
    return out


def sweeps(triangles: Triangles, lam: Array, order: int, rates: bool, factor: Array | None = None) -> Sweep:
    """For ``lam (trials, count)``; or ``(count,)``, and then ``factor (k, fields, count)`` may be filled in."""
    rows, tally = np.ascontiguousarray(triangles.rows.transpose(1, 2, 0)), triangles.tally
    table, count = np.atleast_2d(lam), len(tally)
    out, wanted = np.full((5, *table.shape), np.nan), ~np.isnan(table)
    full = np.flatnonzero(wanted.all(axis=1))
    if len(full) * count > _FEW:
        # A grid reads each series' rows in place, for all its trials at once.
        wanted[full], run = False, max(_LANES // len(full), 128)
        for start in range(0, count, run):
            part = slice(start, start + run)
            own, filled = (table[full, part], None) if factor is None else (table[0, part], factor[..., part])
            found = _sweep(rows[..., part], tally[part], own, order, rates, filled)
            out[:, full, part] = found.reshape(5, len(full), -1)
    trials, series = np.nonzero(wanted)
    run = 1 if len(series) <= _FEW else _LANES
    for start in range(0, len(series), run):
        at = (trials[start], series[start]) if run == 1 else (trials[start : start + run], series[start : start + run])
        filled = None if factor is None else np.empty(factor.shape[:2] + at[1].shape)
        out[:, *at] = _sweep(rows.take(at[1], axis=2), tally[at[1]], table[at], order, rates, filled)
        if factor is not None:
            factor[..., at[1]] = filled
    log_det, penalised, rank, edf, rss = out.reshape(5, *lam.shape)
    return Sweep(log_det, penalised, rank, edf if rates else None, rss if rates else None)
