"""The decisions of a minimiser: whether to take a trial point, where to try next, and when to stop.

Each is a traced function of one problem's scalars. It runs on arrays, and as C++ in the kernels. A round of a
minimiser evaluates every problem's trial point, judges it with `wolfe_trial` or `halving_trial`, and gives the problems
that are TURNING a new direction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

where: Callable[..., Value] = np.where

# A problem's stage. Those after TURNING are the ways to stop.
STARTING, SEARCHING, PROBING, TURNING = 0.0, 1.0, 2.0, 3.0
CONVERGED, AT_ROUNDING, LIMIT, STALLED, BAD_START = 4.0, 5.0, 6.0, 7.0, 8.0
BAD_DERIVATIVE, UNBOUNDED, SINGULAR, SADDLE = 9.0, 10.0, 11.0, 12.0

INF = math.inf
DECREASE, CURVATURE = 1e-4, 0.9  # the Wolfe constants
LOSS_ROUNDING = 2.0**-46  # relative: 64 ulps
MOST_TRIALS, MOST_HALVINGS, MOST_PROBES, MOST_SHIFTS = 50.0, 100.0, 16.0, 400
PATIENCE = 12.0  # updates that improve neither the loss nor the gradient; a failed search counts for half of it
FIRM = 1e-4  # at a stationary point, an eigenvalue of the scaled Hessian beyond this has a sign that can be trusted
LEVELLED = 1e-3  # of the steepest gradient met. At a kink or an edge, steps shrink but the gradient does not
EXHAUSTED = 1e-20  # of the fall in the loss so far: a gain that is next to nothing
SWAMPING = 100.0  # times the Hessian's least diagonal entry: more damping than this would freeze that parameter


class Search(NamedTuple):
    """One problem's scalars, with their values at the start."""

    stage: Value = STARTING
    nit: Value = 0.0
    halvings: Value = 0.0
    idle: Value = 0.0  # towards PATIENCE
    value: Value = math.nan  # the loss at x
    norm: Value = math.nan  # of the gradient at x
    best_value: Value = INF  # these two, when there was last progress
    best_norm: Value = INF
    noise: Value = 0.0  # rounding seen in the loss, where that is more than LOSS_ROUNDING
    settled: Value = 0.0  # whether the gradient at x has been shown to be rounding error
    moved: Value = 0.0  # whether the last trial was taken
    pair_scale: Value = 0.0  # 1 / sqrt(s'y) of that move, or 0 if its pair is discarded
    pairs: Value = 0.0  # stored since the history was last cleared
    gamma: Value = 0.0  # s'y / y'My of the newest, where M is the metric
    highest: Value = -INF  # the loss at the start
    steepest: Value = 0.0  # the largest norm so far
    reach: Value = 1.0  # the first step of the next backtracking search
    damping: Value = 0.0  # Levenberg and Marquardt's lambda
    verdict: Value = CONVERGED  # the stage to end in, if PROBING finds nothing lower
    close: Value = 0.0  # whether the step from x to the minimum is short in every parameter
    certain: Value = 0.0  # whether a firm Hessian says so
    slope: Value = 0.0  # along the direction, at x
    step: Value = 0.0  # the trial point is x + step * direction
    trials: Value = 0.0  # rejected in this search
    low: Value = 0.0  # the steps that bracket a Wolfe point
    low_value: Value = 0.0
    low_slope: Value = 0.0
    high: Value = INF
    high_value: Value = 0.0
    high_slope: Value = 0.0


class Limits(NamedTuple):
    """What is the same for every problem of a call."""

    tol: Value
    max_iter: Value
    pause: Value = INF  # the updates after which a problem stops for an audit
    lambda_factor: Value = 1.0
    lambda_max: Value = 0.0  # 0 for the undamped Newton method
    hessian_error: Value = 0.0  # relative to the diagonal


class Trial(NamedTuple):
    """What was found at a trial point."""

    value: Value
    slope: Value
    square: Value  # of the gradient's norm
    change: Value  # the squared distance of the gradient from that at x, in the metric


class Shift(NamedTuple):
    """Newton's matrix is ``H + relative * |diag H| + damping * I``."""

    relative: Value
    damping: Value


TrialRule: TypeAlias = Callable[[Search, Limits, Trial], Search]


@dataclass
class Problems:
    """The state of a batch, whose shape is ``()`` or ``(B,)``. Every array is C-contiguous."""

    table: Array  # (fields of Search, *batch)
    x: Array  # (*batch, p)
    gradient: Array
    direction: Array
    extent: Array  # the largest size that each parameter has had
    metric: Array  # the diagonal that L-BFGS's inverse Hessian starts from, up to a factor
    history: Array  # (*batch, m, 2, p): a ring of pairs (s, y), scaled so that s'y = 1; Newton's m is 0

    @property
    def scalars(self) -> Search:
        """Views of the table's rows, which may be written to."""
        return Search._make(self.table[field, ...] for field in range(len(self.table)))


def clip(a: Value, lowest: Value, highest: Value) -> Value:
    """NaN becomes `highest`."""
    return where(a < lowest, lowest, where(a < highest, a, highest))


def _decrease(s: Search, t: Trial) -> tuple[Value, Value, Value]:
    """Whether the loss fell enough; the rounding seen in it so far; and the change that rounding could explain."""
    rise, size = t.value - s.value, abs(s.value)
    # A small rise that the slopes at both ends cannot account for is rounding, as in a loss whose terms cancel.
    # Such a loss can be near 0, so one that outlasts two cuts of the step need only be small beside the fall so far.
    small = rise < 1e-6 * (size + where(s.trials >= 2, s.highest - s.value, 0.0))
    unexplained = small & (rise > 10 * s.step * (abs(s.slope) + abs(t.slope)))
    noise = where(unexplained & (2 * rise > s.noise), 2 * rise, s.noise)
    blur = noise + LOSS_ROUNDING * size
    # Where the loss can no longer tell, the trapezoid rule on the slopes can.
    fell = where(abs(rise) <= blur, s.step * (s.slope + t.slope) / 2, rise) <= DECREASE * s.step * s.slope
    return fell & (abs(t.value) < INF) & (t.square < INF), noise, blur


def _conclude(s: Search, t: Trial, taken: Value, failed: Value, noise: Value, blur: Value, stage: Value) -> Search:
    """What every trial changes. A search that has neither `taken` its trial nor `failed` is at `stage`."""
    starting = s.stage == STARTING
    moved = taken | starting
    norm = np.sqrt(t.square)
    progress = starting | (taken & ((t.value < s.best_value - blur) | (norm < 0.9 * s.best_norm)))
    curvature = s.step * (t.slope - s.slope)
    gamma = curvature / t.change
    matches_rows = taken & (curvature > -1e-10 * s.step * s.slope) & (gamma > 0) & (gamma < INF)
    return s._replace(
        stage=where(starting & ~(abs(t.value) < INF), BAD_START, where(moved | failed, TURNING, stage)),
        nit=where(taken, s.nit + 1, s.nit),
        idle=where(progress, 0.0, s.idle + where(taken, 1.0, where(failed, PATIENCE / 2, 0.0))),
        value=where(moved, t.value, s.value),
        norm=where(moved, norm, s.norm),
        best_value=where(progress, t.value, s.best_value),
        best_norm=where(progress, norm, s.best_norm),
        noise=noise,
        settled=where(moved, 0.0, s.settled),
        moved=where(moved, 1.0, 0.0),
        pair_scale=where(matches_rows, 1.0 / np.sqrt(curvature), 0.0),
        pairs=where(matches_rows, s.pairs + 1, where(failed, 0.0, s.pairs)),
        gamma=where(matches_rows, gamma, s.gamma),
        highest=where(starting & (t.value > s.highest), t.value, s.highest),
        steepest=where(moved & (norm > s.steepest) & (norm < INF), norm, s.steepest),
    )


def _interpolate(width: Value, rise: Value, near: Value, far: Value, blur: Value) -> Value:
    """Where the minimum is, as a share of a bracket, from the rise across it and the slopes at its ends."""
    mean = where(abs(rise) <= blur, (near + far) / 2, rise / width)
    bend = near + far - 3 * mean
    radical = np.sqrt(bend * bend - near * far)
    cubic = (radical - near + bend) / (far - near + 2 * radical)
    parabola = near / (2 * (near - mean))
    # Against a steep wall the cubic is too bold and the parabola too timid (Moré and Thuente, 1994).
    share = where((mean > 0) & (cubic > parabola), (cubic + parabola) / 2, cubic)
    return where((share > 0) & (share < 1), share, 0.1)


def wolfe_trial(s: Search, limits: Limits, t: Trial) -> Search:
    """One trial of a search for the strong Wolfe conditions: extend until they are bracketed, then close in."""
    fell, noise, blur = _decrease(s, t)
    searching = s.stage == SEARCHING
    taken = searching & fell & ((abs(t.slope) <= -CURVATURE * s.slope) | (s.step == s.low))
    short = fell & (t.slope < 0) & (t.value <= s.low_value + blur)
    low, high = where(short, s.step, s.low), where(short, s.high, s.step)
    low_value, high_value = where(short, t.value, s.low_value), where(short, s.high_value, t.value)
    low_slope, high_slope = where(short, t.slope, s.low_slope), where(short, s.high_slope, t.slope)
    width = high - low
    share = _interpolate(width, high_value - low_value, low_slope, high_slope, blur)
    inside = low + width * clip(share, where((low > 0) & (s.trials > 2), 0.2, 1e-3), 0.9)
    secant = where(t.slope > s.low_slope, t.slope / (s.low_slope - t.slope), INF)
    beyond = s.step + (s.step - s.low) * clip(secant, 1.1, 4 + 4 * s.trials)

    # With no Wolfe point to be had, as at a kink or at the edge of the domain, go back to the best point and take it.
    bracketed, spent = high < INF, s.trials >= MOST_TRIALS
    closed = searching & ~taken & bracketed & (spent | (width <= 1e-3 * high))
    failed = closed & ((s.step == s.low) | ~(low_value < s.value - blur))
    step = where(closed, low, where(bracketed, inside, beyond))
    stage = where(spent & ~bracketed, UNBOUNDED, SEARCHING)
    return _conclude(s, t, taken, failed, noise, blur, stage)._replace(
        step=step,
        trials=s.trials + 1,
        low=low,
        low_value=low_value,
        low_slope=low_slope,
        high=high,
        high_value=high_value,
        high_slope=high_slope,
    )


def halving_trial(s: Search, limits: Limits, t: Trial) -> Search:
    """One trial of a backtracking search, or of a probe around a stationary point."""
    fell, noise, blur = _decrease(s, t)
    searching, probing = s.stage == SEARCHING, s.stage == PROBING
    # No convex loss falls faster than its gradient says, so such a fall shows that x is no minimum.
    lower = probing & (t.value < s.value + abs(s.step) * s.slope - blur) & (t.value > -INF) & (t.square < INF)
    vanished = (s.trials > 0) & (t.value == s.value) & (t.change == 0)
    taken = (searching & fell & ~vanished) | (lower & (s.nit < limits.max_iter))
    failed = searching & ~taken & (vanished | (s.trials >= MOST_HALVINGS))
    probed = where(lower, LIMIT, where(s.trials + 1 < MOST_PROBES, PROBING, s.verdict))
    concluded = _conclude(s, t, taken, failed, where(searching, noise, s.noise), blur, where(probing, probed, s.stage))
    # Halving never lengthens a step, so one that ends as steep as it began makes the next search start further out.
    steep = searching & taken & (s.trials == 0) & (t.slope < CURVATURE * s.slope)
    return concluded._replace(
        halvings=where(searching & ~(taken | failed), s.halvings + 1, s.halvings),
        reach=where(steep, 4 * s.step, 1.0),
        step=s.step * where(probing, -0.4, 0.5),
        trials=where(searching & ~taken | probing, s.trials + 1, s.trials),
    )


def accuracy(limits: Limits) -> Value:
    """`tol` as a share of a parameter. A caller may have fitted it to the size of the loss, so it is bounded."""
    return np.fmin(np.fmax(limits.tol, 1e-8), 1e-3)


def is_far(s: Search, limits: Limits, gain: Value, x: Value, step: Value, extent: Value) -> Value:
    """Whether a parameter has further to go, if the minimum is a `step` away and lower by about `gain`.

    Each comparison is of like with like, so none depends on the units of the loss or of the parameter. The step must
    be small beside x, and the gain beside the loss, since either may hold a large constant. Where x tends to 0, no
    step is small beside it: then the gain must be next to nothing, or x must have all but vanished.
    """
    spent = (s.nit >= limits.max_iter) | (s.idle >= PATIENCE)  # a search that cannot go on is allowed two digits
    share = where(spent, 100.0, 1.0) * accuracy(limits)
    size, fall = abs(s.value), s.highest - s.value
    exhausted = gain <= EXHAUSTED * fall  # as when a singular minimum is neared, which takes x many more steps
    zero = where(spent | exhausted, 1e-3, 0.01 * share) * extent
    placed = (abs(step) <= share * abs(x)) | (abs(x) + abs(step) <= zero)
    vanishing = spent | (gain >= 1e-3 * size) | exhausted  # a loss that tends to 0 is no measure of the gain
    slight = 100 * share * share * (size + where(vanishing, fall, 0.0))
    negligible = share * share * where(size < fall, size, fall)
    return ~((placed & (gain <= slight)) | (gain <= negligible))


def is_level(s: Search, limits: Limits) -> Value:
    return (s.norm < limits.tol) & (s.norm <= LEVELLED * s.steepest)


def is_stationary(s: Search, limits: Limits) -> Value:
    return (is_level(s, limits) & (s.close > 0)) | (s.norm == 0) | (s.settled > 0)


def _obstacle(s: Search, limits: Limits) -> Value:
    """Why a problem that is not stationary must stop, or SEARCHING."""
    spent = (s.nit >= limits.max_iter) | (s.nit >= limits.pause)
    stage = where(s.idle >= PATIENCE, STALLED, where(spent, LIMIT, SEARCHING))
    return where(s.norm < INF, stage, BAD_DERIVATIVE)


def first_scale(s: Search, square: Value) -> Value:
    """The multiple of the metric that the two-loop recursion starts from.

    With no history, steps have length 1 in it. `square` is then the gradient's.
    """
    return where(s.pairs > 0, s.gamma, 1.0 / np.sqrt(square))


def lbfgs_turn(s: Search, limits: Limits, slope: Value) -> Search:
    """Stop, or begin a search along the new direction. If rounding has spoilt that, clear the history."""
    stage = where(is_stationary(s, limits), CONVERGED, _obstacle(s, limits))
    spoilt = (stage == SEARCHING) & ~((slope < 0) & (slope > -INF))
    return s._replace(
        stage=where(spoilt, TURNING, stage),
        idle=where(spoilt, s.idle + PATIENCE / 2, s.idle),
        pairs=where(spoilt, 0.0, s.pairs),
        slope=slope,
        step=s.reach,
        trials=0.0,
        low=0.0,
        low_value=s.value,
        low_slope=slope,
        high=INF,
    )


def margin(s: Search, limits: Limits) -> Value:
    """The Hessian is firm if it stays positive definite less this share of its diagonal, and convex if so with it."""
    return where(is_stationary(s, limits), FIRM, limits.hessian_error)


def least_shift(limits: Limits) -> Shift:
    """For the step that measures the way to the minimum: enough to keep rounding out of a singular Hessian's."""
    return Shift(clip(limits.hessian_error, 1e-12, INF), 0.0)


def first_shift(s: Search, limits: Limits, least_diagonal: Value) -> Shift:
    """Damping falls after a whole step, and rises after one that had to be halved."""
    adapted = where(s.trials > 0, s.damping * limits.lambda_factor, s.damping / limits.lambda_factor)
    damping = clip(where(s.nit > 0, adapted, s.damping), 0.0, limits.lambda_max)
    return Shift(0.0, where(is_stationary(s, limits), 0.0, clip(damping, 0.0, SWAMPING * least_diagonal)))


def next_shift(shift: Shift, limits: Limits, least_diagonal: Value) -> Shift:
    """After a factorisation has failed. Past `lambda_max`, the direction turns towards the scaled gradient."""
    factor = where(limits.lambda_factor > 2, limits.lambda_factor, 2.0)
    capped = shift.damping >= limits.lambda_max
    damping = clip(shift.damping * factor, 1e-12 * least_diagonal, INF)
    relative = clip(4 * shift.relative, 1e-12, INF)
    return Shift(where(capped, relative, 0.0), clip(damping, 0.0, limits.lambda_max))


def safe_shift(shift: Shift) -> Shift:
    """A shift that was only just enough would leave the matrix nearly singular, and the step huge."""
    return Shift(2 * shift.relative, 2 * shift.damping)


def detour(weight: Value, bent_slope: Value, bent_weight: Value) -> Value:
    """How much of a direction of negative curvature to add to a shifted Newton step.

    As much as the step itself, even where the gradient has some of that direction: shifted steps keep any symmetry
    of the start, and creep towards the saddle on it. The weights are squared lengths, in units that give the Hessian
    a diagonal of ones.
    """
    share = np.sqrt(weight / bent_weight)
    return where(bent_slope > 0, -share, share)


def newton_turn(
    s: Search, limits: Limits, shift: Shift, firm: Value, convex: Value, slope: Value, square: Value, x_square: Value
) -> Search:
    """Stop, search along the Newton direction, or probe a stationary point. `square` is the direction's.

    Where the Hessian is firm, one long Newton step tells a minimum from an inflection. Elsewhere the direction is one
    of little or negative curvature, and is probed on both sides at falling distances.
    """
    stationary, length = is_stationary(s, limits), np.sqrt(square)
    singular = (limits.lambda_max == 0) & (firm == 0) & (convex > 0) & (s.norm > LEVELLED * s.steepest)
    stage = _obstacle(s, limits)
    stage = where(stage == SEARCHING, where(singular, SINGULAR, where(slope < 0, SEARCHING, STALLED)), stage)
    stage = where(stationary, where(length == 0, CONVERGED, PROBING), stage)
    # A step far beyond the size of x comes from a Hessian with next to no curvature, which says nothing of that far.
    size = 1 + np.sqrt(x_square)
    step = where(stationary, where(firm > 0, 32.0, size / length), clip((1e3 * size) / length, 0.0, s.reach))
    return s._replace(
        stage=where(length < INF, stage, BAD_DERIVATIVE),
        damping=where(stationary, s.damping, shift.damping),
        verdict=where(convex > 0, CONVERGED, SADDLE),
        certain=where((firm > 0) & (s.settled == 0), 1.0, 0.0),
        slope=where(stationary, -s.norm * length, slope),
        step=step,
        trials=where(stationary & (firm > 0), MOST_PROBES - 1, 0.0),
    )
