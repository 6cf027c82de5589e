"""Straightens a P-spline across gaps so long that the slopes at their edges say nothing about what lies between."""

import math

from gpuaurora._device.backend import Backend
from gpuaurora._pspline.records import EMPTY, BandedR
from gpuaurora._types import Array

STRIDE = 4  # a gap counts from twice this many B-splines without data, so a look at every fourth finds it


def straighten_gaps(backend: Backend, banded_r: BandedR, coef: Array, roughness: Array, order: int) -> None:
    """Shrink, in place, the coefficients in long gaps towards a straight line, or at an end towards a level.

    The penalty takes the differences of the coefficients for noise of variance `roughness`, which gives the curve a
    variance in each gap. Where that exceeds the square of half the range of the curve at the data, the bend is shrunk
    by their ratio. No B-spline with data changes, and so no statistic of the fit does.
    """
    xp, (_, k, fields) = backend.xp, banded_r.rows.shape

    def share(which: Array, b: Array, held: Array, length: Array, at_end: Array) -> Array:
        half = (xp.where(held, b, -math.inf).max(axis=1) - xp.where(held, b, math.inf).min(axis=1)) / 2
        reach = xp.where(at_end, length, length / 4)  # mid-gap is as uncertain as an end that is a quarter as long
        growth = reach ** (2 * order - 1) / ((2 * order - 1) * math.factorial(order - 1) ** 2)
        return xp.where(held.any(axis=1), half * half / roughness[which], 0)[:, None] / growth

    # Every fourth row of R bounds the share from below, which rules out most series.
    empty = banded_r.rows[:, ::STRIDE, 0] <= 2 * EMPTY
    pairs = (empty[:, 1:] & empty[:, :-1]).sum(axis=1)
    which = xp.flatnonzero((pairs > 0) & (roughness < math.inf))
    if len(which):
        longest, at_end = STRIDE * (pairs[which, None] + 2), (empty[:, :1] | empty[:, -1:])[which]
        which = which[share(which, coef[:, ::STRIDE][which], ~empty[which], longest, at_end)[:, 0] < 1]
    if not len(which):
        return

    rows, b = banded_r.rows[which], coef[which]
    filled = rows[..., 0] > 2 * EMPTY
    held = filled.copy()  # whether the column of R has an entry, and so the B-spline has data
    for m in range(1, fields - 1):
        held[:, m:] |= filled[:, :-m] & (rows[:, :-m, m] != 0)
    place, number = xp.arange(k), xp.cumsum(held, axis=1)
    places = xp.argsort(place + k * ~held, axis=1)  # those that are held come first
    left = xp.take_along_axis(places, xp.maximum(number - 1, 0), 1)
    right = xp.take_along_axis(places, xp.minimum(number, number[:, -1:] - 1), 1)
    length = xp.where(left > place, left, xp.where(right < place, k, right) - left - 1)
    kept = share(which, b, held, length, left == right)

    # The outermost B-splines peak well inside the gap, so the line runs between those that peak at its edges.
    inset = (fields - 1) // 2
    first, last = (xp.clip(edge + xp.where(edge > place, inset, -inset), 0, k - 1) for edge in (left, right))
    low, high = xp.take_along_axis(b, first, 1), xp.take_along_axis(b, last, 1)
    line = low + (high - low) * ((place - first) / xp.maximum(last - first, 1))
    coef[which] = xp.where(~held & (length >= 2 * STRIDE) & (kept < 1), line + (b - line) * kept, b)
