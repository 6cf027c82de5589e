"""Brent's minimisation in one variable (golden section with parabolic steps), as traced steps for many searches."""

from typing import NamedTuple

import numpy as np

from gpuaurora._trace.tracer import Value

LEAST_STEP = 5e-4  # an empirical margin: in log(lambda), closer trials would differ by little more than rounding


class BrentState(NamedTuple):
    """The bracket, the three best points x, w and v with their scores, and the next trial, which is NaN at the end."""

    low: Value
    high: Value
    x: Value
    w: Value
    v: Value
    fx: Value
    fw: Value
    fv: Value
    trial: Value


def _propose(search: BrentState, force_golden: Value) -> BrentState:
    """Choose the next trial: the vertex of the parabola through x, w and v, or the longer side's golden section.

    The search ends when the vertex has converged, the scores agree to rounding, or the bracket is narrow. The
    tolerances are empirical.
    """
    low, high, x, w, v, fx, fw, fv, last_trial = search
    slope = (fw - fx) / (w - x)
    curvature = ((fv - fx) / (v - x) - slope) / (v - w)
    step = 0.5 * (w - x - slope / curvature)
    trusted = (curvature > 0) & (x + step > low) & (x + step < high)
    # The error of the vertex is of the order of the product of its distances to the other two points.
    found = trusted & (abs(step) < 2 * LEAST_STEP) & (abs((w - x) * (v - x)) < 2e-4)
    flat = np.fmax(fw, fv) - fx <= 1e-14 * abs(fx)
    running = ~np.isnan(last_trial)
    ended = ~running | found | flat | (high - low < 4 * LEAST_STEP)
    longer = np.where(high - x > x - low, high - x, low - x)
    move = np.where(trusted & (force_golden == 0), step, 0.381966 * longer)
    move = np.where(abs(move) < LEAST_STEP, np.where(longer > 0, LEAST_STEP, -LEAST_STEP), move)
    estimate = np.where(running & ended & trusted & ~flat, x + step, x)
    return search._replace(x=estimate, trial=np.where(ended, np.nan, x + move))


def brent_start(high: Value, x: Value, low: Value, f_high: Value, fx: Value, f_low: Value) -> BrentState:
    """Start from three neighbours of a grid. If any of their scores is not finite, the search ends at x."""
    high_next = f_high < f_low
    w, v = np.where(high_next, high, low), np.where(high_next, low, high)
    last_trial = np.where(np.isfinite(f_high + fx + f_low), x, np.nan)
    return _propose(BrentState(low, high, x, w, v, fx, np.fmin(f_high, f_low), np.fmax(f_high, f_low), last_trial), 0)


def brent_update(score: Value, force_golden: Value, *state: Value) -> BrentState:
    """Update a `BrentState` with the score of its trial. In a search that has ended, all comparisons with NaN fail."""
    low, high, x, w, v, fx, fw, fv, u = state
    fu = np.where(np.isnan(u), np.nan, score)
    first, second, third = fu < fx, fu < fw, fu < fv
    low = np.where(first, np.where(u > x, x, low), np.where(u < x, u, low))
    high = np.where(first, np.where(u < x, x, high), np.where(u > x, u, high))

    def ranked(new: Value, a: Value, b: Value, c: Value) -> tuple[Value, ...]:
        return (
            np.where(first, new, a),
            np.where(first, a, np.where(second, new, b)),
            np.where(second, b, np.where(third, new, c)),
        )

    return _propose(BrentState._make((low, high, *ranked(u, x, w, v), *ranked(fu, fx, fw, fv), u)), force_golden)
