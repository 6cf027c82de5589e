"""The formulas and decisions of a curve fit. Each is traced, so NumPy and the kernels decide alike.

The step is Moré's (1978): it minimises the linearised deviance within a trust region, whose axes follow the norms of
the Jacobian's columns. Near a minimum Newton's step takes over, with exact second derivatives, since Gauss and Newton's
converges slowly where the residuals are large, and cannot tell a minimum from a saddle.
"""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from gpuaurora._curves.state import Control, Data, Progress
from gpuaurora._glm.distributions import Distribution, PoissonDistribution
from gpuaurora._glm.means import IdentityMean
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._least_squares.rules import HIGHEST_NORM, LOWEST_NORM
from gpuaurora._linalg.rules import EPS
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value, multiply_add

RANK_TOL = default_tol()
MOST_DAMPINGS = 10  # that are tried for one step
MOST_IDLE = 8  # steps in a row that the deviance is too coarse to judge
LEAST_MEAN = 1e-8  # at a count of 0, a smaller mean weighs no more than this one, so that a mean of 0 is allowed
LEAST_SHARE = 1e-6  # of a column's sum of squares, that one step may leave
SLACK = 1.1  # a step may be this much longer than the radius
HELD, IDLE = 1.0, 2.0  # why a parameter is dropped: a bound holds it, or it has no effect


class CurveRow(NamedTuple):
    root: Value  # of the row's expected information, which multiplies its row of J
    residual: Value  # times `root`
    score: Value  # the derivative of its log-likelihood in the mean
    excess: Value  # of its expected information over the observed
    deviance: Value  # NaN if the mean is outside the family's range


def curve_row(family: Distribution, y: Value, mu: Value, prior: Value) -> CurveRow:
    is_count = isinstance(family, PoissonDistribution)
    slopes = family.slopes(y, IdentityMean(np.where(y == 0, np.fmax(mu, LEAST_MEAN), mu) if is_count else mu), 0.0)
    root, deviance = np.sqrt(prior * slopes.expected), prior * family.deviance(y, IdentityMean(mu), 0.0)
    if not is_count:
        return CurveRow(root, root * slopes.score, prior * slopes.score, 0.0, deviance)
    score, excess = prior * slopes.score, prior * (slopes.expected - slopes.observed)
    return CurveRow(root, score / root, score, excess, np.where(mu >= 0, deviance, np.nan))


def row_terms(
    family: Distribution, y: Value, prior: Value, curve: Sequence[Value], moves: Sequence[Value]
) -> list[Value]:
    """A row of ``[J | r | a]``, and then its terms of the `curvature`, `deviance` and `fitted` of a `linear` record.

    `curve` has the value, the gradient and the packed Hessian, and `moves` is from `products_of_moves`.
    """
    p = len(curve) - len(moves) - 1
    mu, slopes, row = curve[0], curve[1 : p + 1], curve_row(family, y, curve[0], prior)
    bend, curvature = 0.0, []
    for second, move, (i, j) in zip(curve[p + 1 :], moves, combinations_with_replacement(range(p), 2), strict=True):
        term = row.excess * slopes[i] * slopes[j] if isinstance(family, PoissonDistribution) else -0.0  # x + -0 is free
        if not isinstance(second, float) or second:
            bend, term = multiply_add(second, move, bend), multiply_add(row.score, second, term)
        curvature.append(term)
    sides = row.residual, np.where(np.isfinite(bend), row.root * bend, 0.0)
    return [
        *(row.root * slope for slope in slopes),
        *sides,
        *curvature,
        row.deviance,
        (row.root * mu) * (row.root * mu),
    ]


def products_of_moves(moved: Sequence[Value]) -> list[Value]:
    """The multiples of the packed Hessian that give the second derivative along a step."""
    return [(1 + (i != j)) * moved[i] * moved[j] for i, j in combinations_with_replacement(range(len(moved)), 2)]


def data_row(family: Distribution, y: Value, prior: Value, x_is_finite: Value) -> Data:
    is_valid = family.supports(y) & (prior > 0) & (prior < np.inf) & (x_is_finite > 0)
    size = np.sqrt(prior) * abs(y)
    return Data(1.0, np.where(is_valid, 0.0, 1.0), prior, family.constant(y, prior, 0.0), size * size, size)


class Trial(NamedTuple):
    deviance: Value
    before: Value  # the deviance at the base
    check: Value  # finite if the point and all of its sums are
    least_share: Value  # of the free columns' sums of squares at the base, that the step leaves
    most_share: Value
    lands: Value  # whether it takes a parameter to a bound
    strands: Value  # whether that parameter `is_stranded` there


class Verdict(NamedTuple):
    accepts: Value
    progress: Progress


def judge_trial(state: Progress, control: Control, data: Data, trial: Trial) -> Verdict:
    """Accept or reject the point on trial, and resize the trust region.

    A step that takes away one parameter's effect lands on a plateau, from which no slope leads back. So it backs off,
    as one into NaN does, unless the other columns or the deviance shrink alike. A parameter that reaches a bound may
    take away the others' effects, as a size of 0 does, but not its own.
    """
    deviance, before, is_first = trial.deviance, trial.before, state.passes == 0
    has_effect = trial.least_share >= LEAST_SHARE * np.fmin(np.fmin(trial.most_share, deviance / before), 1)
    has_effect = ((trial.lands > 0) | has_effect) & (trial.strands == 0)
    is_finite = np.isfinite(deviance + trial.check) & (is_first | has_effect)
    in_range = (data.magnitude == 0) | ((data.magnitude >= LOWEST_NORM) & (data.magnitude <= HIGHEST_NORM))
    status = np.where(data.nobs < control.min_rows, Status.TOO_FEW_ROWS, Status.OK)
    status = np.where((data.invalid == 0) & in_range & is_finite, status, Status.INVALID_DATA)
    fails = is_first & (status != Status.OK)

    fall = before - deviance
    # Close to the minimum, a step gains less than the deviance can show. It is trusted unless it does harm.
    ratio = np.where(state.predicted <= state.noise, np.where(fall >= -state.noise, 1.0, -1.0), fall / state.predicted)
    ratio = np.where(is_finite, ratio, -1.0)
    # The least point of the parabola through the two deviances, with the known slope.
    cut = np.where(is_finite, np.fmin(np.fmax(state.slope / (2 * (state.slope - fall)), 0.1), 0.5), 0.25)
    grown = np.where(ratio > 0.75, np.fmax(state.radius, 2 * state.length), state.radius)
    return Verdict(
        np.where(is_first | (ratio > 1e-4), 1.0, 0.0),
        state._replace(
            passes=state.passes + 1,
            is_done=np.where(fails, 1.0, 0.0),
            status=np.where(fails, status, Status.OK),
            idle=np.where(
                is_first | (is_finite & (fall > state.noise)), 0.0, state.idle + (state.predicted <= state.noise)
            ),
            radius=np.where(is_first, 0.0, np.where(ratio >= 0.25, grown, cut * np.fmin(state.radius, state.length))),
        ),
    )


def scale_of(scale: Value, norm: Value, curvature: Value) -> Value:
    """A parameter's new scale. The curvature keeps a step short where its column of J is small by chance."""
    return np.fmax(scale, np.sqrt(norm * norm + np.where(np.isfinite(curvature), abs(curvature), 0.0)))


def has_no_effect(value: Value, norm: Value, scale: Value, size: Value) -> Value:
    """Whether a parameter has run so far that doubling it would hardly change the curve, as a step's steepness may.

    `size` is ``|curve| + sum_j |value_j| norm_j``, to which the rounding of the curve is proportional.
    """
    return (norm <= 1e-8 * scale) & (abs(value) * norm <= RANK_TOL * size)


def is_on_crest(lower: Value, upper: Value, scale: Value, curvature: Value) -> Value:
    """Whether the deviance falls on both sides of a parameter without slope, as it can for ``cos(w t)`` at w = 0."""
    return (lower < upper) & (curvature > 1e-8 * scale * scale) & (curvature < np.inf)


def is_stranded(square: Value, before: Value, curvature: Value) -> Value:
    """Whether neither slope nor curvature is left to tell if a bound is a minimum, as for ``k ** 3`` at 0.

    `square` and `before` are the sums of squares of the parameter's column, at the bound and at the base.
    """
    return (square < 1e-16 * before) & ((abs(curvature) <= 1e-8 * before) | ~np.isfinite(curvature))


def why_dropped(value: Value, lower: Value, upper: Value, is_idle: Value, scale: Value, curvature: Value) -> Value:
    """HELD, IDLE or 0. A bound holds a parameter without slope only if the deviance curves upwards from it."""
    rises = (curvature < -1e-8 * scale * scale) & (curvature > -np.inf)
    is_held = (lower == upper) | (((value == lower) | (value == upper)) & ((is_idle == 0) | rises))
    return np.where(is_held, HELD, np.where(is_idle > 0, IDLE, 0.0))


def is_blocked(value: Value, lower: Value, upper: Value, direction: Value) -> Value:
    return (lower == upper) | ((value == lower) & (direction < 0)) | ((value == upper) & (direction > 0))


class Proposal(NamedTuple):
    """Two steps in the free parameters. A gain is a step's squared change in the linearised curve."""

    gauss_gain: Value
    gauss_length: Value
    newton_gain: Value  # if the Hessian is not positive definite, this step is a direction of negative curvature
    newton_length: Value
    is_convex: Value
    frobenius: Value  # about the condition number of J, with columns of unit norm
    df: Value
    deviance: Value
    size: Value
    base_length: Value


class Choice(NamedTuple):
    newton: Value  # the multiple of Newton's step to take, or else 0
    is_damped: Value  # if neither, Gauss and Newton's step is taken as it is
    progress: Progress


def choose_step(state: Progress, control: Control, own: Proposal) -> Choice:
    """End the search, or choose its next kind of step. The multiples of EPS are empirical margins."""
    variance = np.where(control.known_dispersion > 0, 1.0, own.deviance / np.fmax(own.df, 1))
    residual, is_convex = np.sqrt(own.deviance), own.is_convex > 0
    rounding = EPS * (2 * own.size + own.frobenius * residual)
    # On a plateau only the first gain is large, and in a flat valley only the second.
    error = np.sqrt(np.fmax(own.gauss_gain, np.where(is_convex, own.newton_gain, 0.0)))
    is_exact = residual <= 4 * EPS * own.size
    has_converged = is_exact | (is_convex & (error <= np.fmax(control.tol * np.sqrt(variance), rounding)))
    is_level = error <= np.fmax(1e-4 * np.sqrt(variance), 1e3 * EPS * own.size)
    has_stalled = state.idle >= MOST_IDLE
    is_minimum = has_converged | (has_stalled & is_level)

    radius = np.where(state.passes == 1, np.where(own.base_length > 0, own.base_length, residual), state.radius)
    escape = np.fmin(np.sqrt(variance / own.newton_gain), radius / own.newton_length)
    is_near = (own.gauss_gain <= 0.25 * own.deviance) & (own.newton_length <= SLACK * radius)
    newton = np.where(is_convex, np.where(is_near, 1.0, 0.0), np.where(is_level, escape, 0.0))
    return Choice(
        newton,
        np.where((newton > 0) | (own.gauss_length <= SLACK * radius), 0.0, 1.0),
        state._replace(
            is_done=np.where(is_minimum | has_stalled | (state.passes > control.max_iter), 1.0, 0.0),
            status=np.where(is_minimum, Status.OK, Status.NOT_CONVERGED),
            radius=radius,
            noise=16 * EPS * residual * (own.size + residual),
        ),
    )


def first_damping(previous: Value, gradient: Value, radius: Value) -> Value:
    """`gradient` is the norm of the scaled gradient, which bounds the damping that any step of this radius needs."""
    return np.fmin(np.where(previous > 0, previous, 1e-3 * gradient / radius), gradient / radius)


def next_damping(damping: Value, length: Value, rate: Value, radius: Value) -> Value:
    """Newton's method on ``1 / length``, or 0 once the step fits. `rate` is ``-d log(length) / d damping``."""
    updated = np.fmax(damping + (length - radius) / (radius * rate), 1e-3 * damping)
    return np.where(abs(length - radius) > (SLACK - 1) * radius, updated, 0.0)


def acceleration(along: Value, length: Value, arrival: Value, correction: Value) -> Value:
    """The multiple of a correction that bends a damped step along a curved valley (Transtrum and Sethna, 2012).

    The correction undoes the curve's second derivative along the previous step, whose length was `arrival`, so it
    serves a step in nearly the same direction. `along` is the product of the two steps, and `correction` its length.
    """
    multiple = (along / (arrival * arrival)) * (along / (arrival * arrival)) / 2
    return np.where((abs(along) > 0.95 * length * arrival) & (multiple * correction < 0.5 * length), multiple, 0.0)


def reach(value: Value, lower: Value, upper: Value, step: Value) -> Value:
    """The multiple of a step that takes a parameter to its bound."""
    return np.where(step == 0, np.inf, (np.where(step < 0, lower, upper) - value) / step)


def landing(value: Value, lower: Value, upper: Value, step: Value, fraction: Value, turn: Value) -> Value:
    moved = np.fmin(np.fmax(value + fraction * (step + fraction * turn), lower), upper)
    return np.where(reach(value, lower, upper, step) <= fraction, np.where(step < 0, lower, upper), moved)


KERNEL_RULES: tuple[Callable[..., Value], ...] = (
    judge_trial,
    scale_of,
    has_no_effect,
    is_on_crest,
    is_stranded,
    why_dropped,
    is_blocked,
    choose_step,
    first_damping,
    next_damping,
    acceleration,
    reach,
    landing,
)
