"""The decisions of a minimiser: whether to accept a trial point, where to try next, and when to stop.

Each is a traced function of one problem's scalars, which runs on arrays and as C++ in the kernels. A round of a
minimiser evaluates every problem's trial point, tests it with `wolfe_trial` or `halving_trial`, and gives a new search
direction to the problems whose stage is NEEDS_DIRECTION. Apart from the usual Wolfe constants, the thresholds are
empirical margins.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

where: Callable[..., Value] = np.where

# A problem's stage. SEARCHING is a line search. The stages after NEEDS_DIRECTION are the reasons to stop.
STARTING, SEARCHING, NEEDS_DIRECTION, CONVERGED, AT_ROUNDING, FLAT, LIMIT, STALLED = map(float, range(8))
BAD_START, BAD_DERIVATIVE, UNBOUNDED, SINGULAR, SADDLE, PLATEAU, VALLEY, WRONG_GRADIENT = map(float, range(8, 16))

INF = math.inf
DECREASE, CURVATURE = 1e-4, 0.9  # c1 and c2 of the Wolfe conditions
LOSS_ROUNDING = 2.0**-46  # relative: 64 ulps
MOST_TRIALS, MOST_HALVINGS, MOST_SHIFTS = 50.0, 100.0, 400
# A search has stalled after this many updates that improve neither the loss nor the gradient. A failed line search
# counts for half of them.
MOST_IDLE = 12.0
# At a stationary point, an eigenvalue of the scaled Hessian beyond this has a sign that can be trusted.
DEFINITE_MARGIN = 1e-4
# The gradient norm must fall to this share of its largest: at a kink or a boundary, only the steps shrink.
SMALL_GRADIENT = 1e-3
EXHAUSTED = 1e-20  # of the decrease in the loss so far: a smaller predicted decrease is negligible
MOST_DAMPING = 100.0  # times the Hessian's least diagonal entry: more damping than this would freeze that parameter


class Search(NamedTuple):
    """One problem's scalars, with their values at the start."""

    stage: Value = STARTING
    nit: Value = 0.0
    halvings: Value = 0.0
    idle: Value = 0.0  # updates without progress, up to MOST_IDLE
    value: Value = math.nan  # the loss at x
    norm: Value = math.nan  # of the gradient at x
    best_value: Value = INF  # the loss and the gradient norm at the last progress
    best_norm: Value = INF
    noise: Value = 0.0  # rounding seen in the loss, where that is more than LOSS_ROUNDING
    at_rounding: Value = 0.0  # whether the gradient at x has been shown to be rounding error
    moved: Value = 0.0  # whether the last trial was taken
    pair_scale: Value = 0.0  # 1 / sqrt(s'y) of that move, or 0 if its pair is discarded
    pairs: Value = 0.0  # L-BFGS's pairs (s, y), stored since the history was last cleared
    gamma: Value = 0.0  # s'y / y'My of the newest pair, where M is `Problems.metric`
    highest: Value = -INF  # the loss at the start
    steepest: Value = 0.0  # the largest gradient norm so far
    first_step: Value = 1.0  # the first step of the next backtracking search
    damping: Value = 0.0  # Levenberg and Marquardt's lambda
    close: Value = 0.0  # whether the step from x to the minimum is short in every parameter
    slope: Value = 0.0  # the directional derivative at x
    step: Value = 0.0  # the trial point is x + step * direction
    trials: Value = 0.0  # rejected in this search
    low: Value = 0.0  # the steps that bracket a Wolfe point
    low_value: Value = 0.0
    low_slope: Value = 0.0
    high: Value = INF
    high_value: Value = 0.0
    high_slope: Value = 0.0


class SearchOptions(NamedTuple):
    """The options that all the problems of a call share."""

    tol: Value
    max_iter: Value
    pause: Value = INF  # the updates after which a problem stops to have its gradient checked
    lambda_factor: Value = 1.0
    lambda_max: Value = 0.0  # 0 for the undamped Newton method
    hessian_error: Value = 0.0  # the error of the Hessian, relative to its diagonal


class Trial(NamedTuple):
    """The loss and its derivatives at a trial point."""

    value: Value
    slope: Value
    square: Value  # of the gradient's norm
    change: Value  # y'My, where y is the change in the gradient from x and M is `Problems.metric`


class Shift(NamedTuple):
    """Newton's matrix is ``H + relative * |diag H| + damping * I``."""

    relative: Value
    damping: Value


TrialRule: TypeAlias = Callable[[Search, SearchOptions, Trial], Search]


@dataclass
class Problems:
    """The state of a batch, whose shape is ``()`` or ``(B,)``. Every array is C-contiguous."""

    table: Array  # (fields of Search, *batch)
    x: Array  # (*batch, p)
    gradient: Array
    direction: Array
    extent: Array  # the largest magnitude that each parameter has had
    metric: Array  # M: the diagonal of L-BFGS's initial inverse Hessian, up to a factor
    history: Array  # (*batch, m, 2, p): a ring of pairs (s, y), scaled so that s'y = 1; Newton's m is 0

    @property
    def scalars(self) -> Search:
        """Views of the table's rows, which may be written to."""
        return Search._make(self.table[field, ...] for field in range(len(self.table)))


def clip(a: Value, lowest: Value, highest: Value) -> Value:
    """NaN becomes `highest`."""
    return where(a < lowest, lowest, where(a < highest, a, highest))


def _decrease(s: Search, t: Trial) -> tuple[Value, Value, Value]:
    """Armijo's test of sufficient decrease; the noise seen in the loss so far; and a bound on its rounding error."""
    rise, size = t.value - s.value, abs(s.value)
    # A small rise that the slopes at both ends cannot account for is rounding, as in a loss whose terms cancel.
    # Such a loss can be near 0, so one that outlasts two cuts of the step need only be small beside the fall so far.
    small = rise < 1e-6 * (size + where(s.trials >= 2, s.highest - s.value, 0.0))
    unexplained = small & (rise > 10 * s.step * (abs(s.slope) + abs(t.slope)))
    noise = where(unexplained & (2 * rise > s.noise), 2 * rise, s.noise)
    loss_error = noise + LOSS_ROUNDING * size
    # Where the loss can no longer tell, the trapezoid rule on the slopes can.
    fell = where(abs(rise) <= loss_error, s.step * (s.slope + t.slope) / 2, rise) <= DECREASE * s.step * s.slope
    return fell & (abs(t.value) < INF) & (t.square < INF), noise, loss_error


def _conclude(
    s: Search, t: Trial, taken: Value, failed: Value, noise: Value, loss_error: Value, stage: Value
) -> Search:
    """The update that both line searches share. One that has neither `taken` its trial nor `failed` gets `stage`."""
    starting = s.stage == STARTING
    moved = taken | starting
    norm = np.sqrt(t.square)
    progress = starting | (taken & ((t.value < s.best_value - loss_error) | (norm < 0.9 * s.best_norm)))
    curvature = s.step * (t.slope - s.slope)
    gamma = curvature / t.change
    stores_pair = taken & (curvature > -1e-10 * s.step * s.slope) & (gamma > 0) & (gamma < INF)
    return s._replace(
        stage=where(starting & ~(abs(t.value) < INF), BAD_START, where(moved | failed, NEEDS_DIRECTION, stage)),
        nit=where(taken, s.nit + 1, s.nit),
        idle=where(progress, 0.0, s.idle + where(taken, 1.0, where(failed, MOST_IDLE / 2, 0.0))),
        value=where(moved, t.value, s.value),
        norm=where(moved, norm, s.norm),
        best_value=where(progress, t.value, s.best_value),
        best_norm=where(progress, norm, s.best_norm),
        noise=noise,
        at_rounding=where(moved, 0.0, s.at_rounding),
        moved=where(moved, 1.0, 0.0),
        pair_scale=where(stores_pair, 1.0 / np.sqrt(curvature), 0.0),
        pairs=where(stores_pair, s.pairs + 1, where(failed, 0.0, s.pairs)),
        gamma=where(stores_pair, gamma, s.gamma),
        highest=where(starting & (t.value > s.highest), t.value, s.highest),
        steepest=where(moved & (norm > s.steepest) & (norm < INF), norm, s.steepest),
    )


def _interpolate(width: Value, rise: Value, near: Value, far: Value, loss_error: Value) -> Value:
    """The minimiser of a cubic interpolant, as a share of the bracket, from the rise across it and its end slopes."""
    mean = where(abs(rise) <= loss_error, (near + far) / 2, rise / width)
    bend = near + far - 3 * mean
    radical = np.sqrt(bend * bend - near * far)
    cubic = (radical - near + bend) / (far - near + 2 * radical)
    parabola = near / (2 * (near - mean))
    # Where the loss rises steeply, the cubic's step is too long and the parabola's too short: average them, as in the
    # line search of Moré and Thuente (1994).
    share = where((mean > 0) & (cubic > parabola), (cubic + parabola) / 2, cubic)
    return where((share > 0) & (share < 1), share, 0.1)


def wolfe_trial(s: Search, options: SearchOptions, t: Trial) -> Search:
    """One trial of a line search for the strong Wolfe conditions: extrapolate to a bracket, then shrink it."""
    fell, noise, loss_error = _decrease(s, t)
    searching = s.stage == SEARCHING
    taken = searching & fell & ((abs(t.slope) <= -CURVATURE * s.slope) | (s.step == s.low))
    short = fell & (t.slope < 0) & (t.value <= s.low_value + loss_error)
    low, high = where(short, s.step, s.low), where(short, s.high, s.step)
    low_value, high_value = where(short, t.value, s.low_value), where(short, s.high_value, t.value)
    low_slope, high_slope = where(short, t.slope, s.low_slope), where(short, s.high_slope, t.slope)
    width = high - low
    share = _interpolate(width, high_value - low_value, low_slope, high_slope, loss_error)
    inside = low + width * clip(share, where((low > 0) & (s.trials > 2), 0.2, 1e-3), 0.9)
    secant = where(t.slope > s.low_slope, t.slope / (s.low_slope - t.slope), INF)
    beyond = s.step + (s.step - s.low) * clip(secant, 1.1, 4 + 4 * s.trials)

    # With no Wolfe point to be had, as at a kink or at the edge of the domain, go back to the best point and take it.
    bracketed, spent = high < INF, s.trials >= MOST_TRIALS
    closed = searching & ~taken & bracketed & (spent | (width <= 1e-3 * high))
    failed = closed & ((s.step == s.low) | ~(low_value < s.value - loss_error))
    step = where(closed, low, where(bracketed, inside, beyond))
    stage = where(spent & ~bracketed, UNBOUNDED, SEARCHING)
    return _conclude(s, t, taken, failed, noise, loss_error, stage)._replace(
        step=step,
        trials=s.trials + 1,
        low=low,
        low_value=low_value,
        low_slope=low_slope,
        high=high,
        high_value=high_value,
        high_slope=high_slope,
    )


def halving_trial(s: Search, options: SearchOptions, t: Trial) -> Search:
    """One trial of a backtracking search."""
    fell, noise, loss_error = _decrease(s, t)
    searching = s.stage == SEARCHING
    vanished = (s.trials > 0) & (t.value == s.value) & (t.change == 0)
    taken = searching & fell & ~vanished
    failed = searching & ~taken & (vanished | (s.trials >= MOST_HALVINGS))
    concluded = _conclude(s, t, taken, failed, where(searching, noise, s.noise), loss_error, s.stage)
    # Halving never lengthens a step, so one that ends as steep as it began makes the next search start further out.
    steep = taken & (s.trials == 0) & (t.slope < CURVATURE * s.slope)
    return concluded._replace(
        halvings=where(searching & ~(taken | failed), s.halvings + 1, s.halvings),
        first_step=where(steep, 4 * s.step, 1.0),
        step=s.step * 0.5,
        trials=where(searching & ~taken, s.trials + 1, s.trials),
    )


def accuracy(options: SearchOptions) -> Value:
    """`tol` as a relative accuracy of the parameters. A caller may have scaled it to the loss, so it is clamped."""
    return np.fmin(np.fmax(options.tol, 1e-8), 1e-3)


def is_far(s: Search, options: SearchOptions, gain: Value, x: Value, step: Value, extent: Value) -> Value:
    """Whether a parameter has not converged, given that the minimum is a `step` away and lower by about `gain`.

    The tests are relative, so none depends on the units of the loss or of the parameter. The step must be small beside
    x, and the gain beside the loss, since either may hold a large constant. Where x tends to 0, no step is small beside
    it: then the gain must be negligible, or x tiny beside `extent`, its largest magnitude so far.
    """
    spent = (s.nit >= options.max_iter) | (s.idle >= MOST_IDLE)  # a search that cannot go on is allowed two digits
    share = where(spent, 100.0, 1.0) * accuracy(options)
    size, fall = abs(s.value), s.highest - s.value
    exhausted = gain <= EXHAUSTED * fall  # as when a singular minimum is neared, which takes x many more steps
    zero = where(spent | exhausted, 1e-3, 0.01 * share) * extent
    placed = (abs(step) <= share * abs(x)) | (abs(x) + abs(step) <= zero)
    vanishing = spent | (gain >= 1e-3 * size) | exhausted  # a loss that tends to 0 is no measure of the gain
    slight = 100 * share * share * (size + where(vanishing, fall, 0.0))
    negligible = share * share * where(size < fall, size, fall)
    return ~((placed & (gain <= slight)) | (gain <= negligible))


def has_small_gradient(s: Search, options: SearchOptions) -> Value:
    """Whether the gradient norm is below `tol`, and also small beside its largest value so far."""
    return (s.norm < options.tol) & (s.norm <= SMALL_GRADIENT * s.steepest)


def is_stationary(s: Search, options: SearchOptions) -> Value:
    """Whether the gradient and the remaining step are both small, or the gradient is 0 to within rounding."""
    return (has_small_gradient(s, options) & (s.close > 0)) | (s.norm == 0) | (s.at_rounding > 0)


def _reason_to_stop(s: Search, options: SearchOptions) -> Value:
    """Why a problem that is not stationary must stop, or SEARCHING."""
    spent = (s.nit >= options.max_iter) | (s.nit >= options.pause)
    stage = where(s.idle >= MOST_IDLE, STALLED, where(spent, LIMIT, SEARCHING))
    return where(s.norm < INF, stage, BAD_DERIVATIVE)


def first_scale(s: Search, square: Value) -> Value:
    """The multiple of M that the two-loop recursion takes as its initial inverse Hessian.

    With no history, `square` is g'Mg for the gradient g, and the first step has length 1 in the norm of M^-1.
    """
    return where(s.pairs > 0, s.gamma, 1.0 / np.sqrt(square))


def lbfgs_next_search(s: Search, options: SearchOptions, slope: Value) -> Search:
    """Stop, or begin a line search along the new direction. If that is no descent direction, clear the history."""
    stage = where(is_stationary(s, options), CONVERGED, _reason_to_stop(s, options))
    spoilt = (stage == SEARCHING) & ~((slope < 0) & (slope > -INF))
    return s._replace(
        stage=where(spoilt, NEEDS_DIRECTION, stage),
        idle=where(spoilt, s.idle + MOST_IDLE / 2, s.idle),
        pairs=where(spoilt, 0.0, s.pairs),
        slope=slope,
        step=s.first_step,
        trials=0.0,
        low=0.0,
        low_value=s.value,
        low_slope=slope,
        high=INF,
    )


def margin(s: Search, options: SearchOptions) -> Value:
    """The m of two tests of the Hessian H, with D = |diag H|.

    H counts as strictly convex if ``H - m D`` is positive definite, and as convex if ``H + m D`` is.
    """
    return where(is_stationary(s, options), DEFINITE_MARGIN, options.hessian_error)


def least_shift(options: SearchOptions) -> Shift:
    """The shift for the step that estimates the distance to the minimum: enough to regularise a singular Hessian."""
    return Shift(clip(options.hessian_error, 1e-12, INF), 0.0)


def first_shift(s: Search, options: SearchOptions, least_diagonal: Value) -> Shift:
    """Damping falls after a whole step, and rises after one that had to be halved."""
    adapted = where(s.trials > 0, s.damping * options.lambda_factor, s.damping / options.lambda_factor)
    damping = clip(where(s.nit > 0, adapted, s.damping), 0.0, options.lambda_max)
    return Shift(0.0, where(is_stationary(s, options), 0.0, clip(damping, 0.0, MOST_DAMPING * least_diagonal)))


def next_shift(shift: Shift, options: SearchOptions, least_diagonal: Value) -> Shift:
    """The shift to try after a failed factorisation. Past `lambda_max`, the step turns towards the scaled gradient."""
    factor = where(options.lambda_factor > 2, options.lambda_factor, 2.0)
    capped = shift.damping >= options.lambda_max
    damping = clip(shift.damping * factor, 1e-12 * least_diagonal, INF)
    relative = clip(4 * shift.relative, 1e-12, INF)
    return Shift(where(capped, relative, 0.0), clip(damping, 0.0, options.lambda_max))


def safe_shift(shift: Shift) -> Shift:
    """Twice the first shift that worked, which itself could leave the matrix nearly singular and the step huge."""
    return Shift(2 * shift.relative, 2 * shift.damping)


def negative_curvature_share(step_square: Value, curved_slope: Value, curved_square: Value) -> Value:
    """The multiple of a direction of negative curvature to add to a shifted Newton step.

    It is made as long as the step, and downhill: shifted steps alone keep any symmetry of the start, and converge to
    the saddle point on it. The squared lengths are in units that give the Hessian a unit diagonal.
    """
    share = np.sqrt(step_square / curved_square)
    return where(curved_slope > 0, -share, share)


def newton_next_search(
    s: Search,
    options: SearchOptions,
    shift: Shift,
    strictly_convex: Value,
    convex: Value,
    slope: Value,
    square: Value,
    x_square: Value,
) -> Search:
    """Stop, or search along the Newton direction. `square` is its squared norm. See `margin` for the convexities."""
    stationary, length = is_stationary(s, options), np.sqrt(square)
    singular = (
        (options.lambda_max == 0) & (strictly_convex == 0) & (convex > 0) & (s.norm > SMALL_GRADIENT * s.steepest)
    )
    stage = _reason_to_stop(s, options)
    stage = where(stage == SEARCHING, where(singular, SINGULAR, where(slope < 0, SEARCHING, STALLED)), stage)
    stage = where(stationary, where(convex > 0, CONVERGED, SADDLE), stage)
    return s._replace(
        stage=where(length < INF, stage, BAD_DERIVATIVE),
        damping=where(stationary, s.damping, shift.damping),
        slope=slope,
        # At most 1e3 times the size of x: a nearly flat Hessian says nothing of the loss that far away.
        step=clip(1e3 * (1 + np.sqrt(x_square)) / length, 0.0, s.first_step),
        trials=0.0,
    )
