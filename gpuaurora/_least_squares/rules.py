"""The decisions of a least-squares fit: rank, range, convergence and status.

Each is a traced function of one model's scalars, so NumPy and the kernels decide alike. Norms are weighted 2-norms,
and these quantities recur:

size
    ``|y| + sum_j |coef_j| |x_j|``, the size of the terms that cancel in the residuals.
frobenius
    The Frobenius norm of ``R^-1`` when X has unit-norm columns. It is within a factor ``sqrt(p)`` of their condition
    number.
contraction
    A bound on the fraction of the error that is left after a step of iterative refinement.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpuaurora._linalg.rules import EPS, NEGLIGIBLE_SQUARE
from gpuaurora._status import Pending, Status
from gpuaurora._trace.tracer import Value

# Squares of column norms in this range lie within 1e-200 and 1e200, so their low parts, EPS^2 smaller, stay normal.
LOWEST_NORM, HIGHEST_NORM = 1e-100, 1e100
# With no non-zero value or weight under this, w x^2 >= 1e-270 cannot underflow: a norm of 0 is a column of zeros.
TINY_VALUE = 1e-90

# A sum in k doubles has an error of order EPS^k times the size of its terms. The multiples are empirical margins.
COARSE_PRECISION = 2.0**-96  # 1024 EPS^2, times sqrt(nobs): the relative error of a COARSE pass
FINE_PRECISION = 2.0**-100  # 64 EPS^2: that of a FINE pass
CROSS_ROUNDING = 2.0**-102  # 16 EPS^2: the usual error of x_i'x_j in two doubles, relative to |x_i| |x_j|
CROSS_PRECISION = 2.0**-92  # the same, with a factor of 1024 for the worst case
FINE_CROSS_ROUNDING = 2.0**-150  # 512 EPS^3: the same in three doubles

# A norm from QR has an error of order EPS |y|, and the root of a difference of squares one of order sqrt(EPS) |y|.
# Again the multiples are empirical margins.
FIRST_PASS_NOISE = 1e-28  # (90 EPS)^2: a sum of squares read from R counts as 0 under this times |y|^2
GRAM_NOISE = 2e-7  # 19 sqrt(EPS): the relative error of a residual norm from the normal equations

CHOLESKY_LIMIT = 1e4  # of `frobenius`. The normal equations have a relative error of EPS frobenius^2, here 1e-8
# One correction of the semi-normal equations leaves an error of about (EPS frobenius)^2 size. Up to this `frobenius`
# that is accurate enough for all but about one model in a thousand. Beyond, a second correction costs less.
ONE_STEP_LIMIT = 4096.0
LEAST_KEPT = 0.25  # of a column's sum of squares after a downdate, which then costs at most two bits
LEAST_RESOLVED = 1e4 * EPS  # of the terms that cancel in a number, if it is to keep about four digits
LONG_WINDOW = 1024  # rows. A compromise: a shorter window may be refitted from its rows, at a cost linear in its length


class Level(IntEnum):
    """The precision in which the gradient ``X'W(y - X coef)`` is formed."""

    COARSE = 1  # by sums that start from a large constant: cheap, and enough if well-conditioned
    FINE = 2  # in two doubles throughout
    CROSS = 3  # with no pass: from the rows' cross products, summed in two doubles


class FactorSummary(NamedTuple):
    """What the R factor of ``[X | y | 1]`` shows about X."""

    p: Value
    rank: Value
    frobenius: Value
    ones: Value  # the norm of the column of ones
    ones_left: Value  # the norm of its residuals on X
    ones_size: Value  # sum_j |c_j| |x_j|, for its coefficients c on X
    from_gram: Value  # whether R is the Cholesky factor of a Gram matrix in one double


class DesignDiagnosis(NamedTuple):
    status: Value  # the model's status once refinement has converged
    constant: Value  # whether X spans a constant
    contraction: Value


class Conditioning(NamedTuple):
    """What refinement needs to know of the design. It is the same at every step."""

    status: Value  # the model's status once refinement has converged
    frobenius: Value
    contraction: Value
    df: Value  # the residual degrees of freedom


class RefinementStep(NamedTuple):
    """A correction ``coef += R^-1 R^-T g``, where ``g = X'W r`` and r are the residuals before it."""

    squares: Value  # r'W r
    gain: Value  # |R^-T g|^2: the fall in that sum, and the squared change in the fitted values
    bound: Value  # the bound on |r| from which a COARSE pass took the offsets of its sums
    previous: Value  # the `Assessment.step` of the step before
    smallest: Value  # min_j |coef_j| / unscaled_stderr_j
    size: Value
    precision: Value  # the relative error of the sums that gave r and g
    level: Value


class Assessment(NamedTuple):
    """The state of a fit after the first solve, or after a step of refinement."""

    status: Value
    rss: Value
    residual: Value  # sqrt(rss), or an upper bound on the residuals' norm while the status is REFINING
    sigma: Value  # sqrt(rss / df)
    step: Value  # the norm of the change in the fitted values; infinite unless the level was FINE or CROSS
    noise: Value  # the error in the fitted values, if refinement ended at the limit of its precision; else 0


class Discounting(NamedTuple):
    """What takes the place of ``nobs - rank`` when row i is discounted by d_i, and has the leverage h_i."""

    divisor: Value  # sum(d (1 - h)), the expectation of `rss` in units of the errors' variance
    df: Value  # the degrees of freedom of tests


def is_aliased(squared_norm: Value, tol: Value) -> Value:
    """Whether column j is within `tol` of dependence on those before it, when X has unit-norm columns.

    `squared_norm` is ``|v|^2`` for column v of ``R^-1``. As ``|X v| = 1``, X maps the unit vector ``v / |v|`` to a norm
    of ``1 / |v|``. NaN counts as aliased.
    """
    return ~(squared_norm * tol * tol <= 1)


def data_status(nobs: Value, invalid: Value, lowest: Value, highest: Value, min_rows: Value, in_range: Value) -> Value:
    """INVALID_DATA, TOO_FEW_ROWS, RESCALE or OK: whether a model's rows can be solved as they are.

    `lowest` and `highest` bound the norms of its non-zero columns. `in_range` waives the check of those.
    """
    representable = ((lowest >= LOWEST_NORM) & (highest <= HIGHEST_NORM)) | (in_range > 0)
    status = np.where(representable, Status.OK, Pending.RESCALE)
    return np.where(invalid > 0, Status.INVALID_DATA, np.where(nobs < min_rows, Status.TOO_FEW_ROWS, status))


def spans_constant(ones: Value, ones_left: Value, ones_size: Value, noise: Value) -> Value:
    """Whether X spans a constant, from the regression of a column of ones on X. See `FactorSummary` for the names.

    Its residual must be within the relative error `noise` of the terms that cancel. The cap of 1e-3, an empirical
    margin, stops huge coefficients from excusing a large residual.
    """
    return ones_left <= np.fmin(noise * (ones + ones_size), 1e-3 * ones)


def constant_noise(tol: Value) -> Value:
    """The `noise` of `spans_constant` after QR: `tol`, held between about 1000 EPS and 10 sqrt(EPS), by choice."""
    return np.fmin(np.fmax(tol, 1e-13), 1e-7)


def contraction_of(frobenius: Value, from_gram: Value) -> Value:
    """The rate of refinement: of order EPS times the condition number after QR, and its square after Cholesky.

    The factor of 64 is an empirical margin.
    """
    return np.fmin(64 * EPS * np.fmax(frobenius, 1) * np.where(from_gram > 0, frobenius, 1), 1)


def diagnose_design(row_status: Value, factor: FactorSummary, tol: Value) -> DesignDiagnosis:
    """Diagnose X from its R factor. A `row_status` from `data_status` takes precedence, unless it is OK.

    The normal equations cannot decide a rank, so they leave a deficient or ill-conditioned model to QR, as RETRY.
    """
    deficient, from_gram = factor.rank < factor.p, factor.from_gram > 0
    status = np.where(deficient, Status.RANK_DEFICIENT, Status.OK)
    status = np.where(from_gram & (deficient | ~(factor.frobenius <= CHOLESKY_LIMIT)), Pending.RETRY, status)
    noise = np.where(from_gram, GRAM_NOISE, constant_noise(tol))
    return DesignDiagnosis(
        np.where(row_status == Status.OK, status, row_status),
        spans_constant(factor.ones, factor.ones_left, factor.ones_size, noise),
        contraction_of(factor.frobenius, factor.from_gram),
    )


def _sigma(rss: Value, df: Value) -> Value:
    return np.where(df > 0, np.sqrt(rss / df), np.nan)


def assess_solve(
    design: DesignDiagnosis, residual: Value, size: Value, df: Value, refine: Value, from_gram: Value
) -> Assessment:
    """Assess the first solve, whose residuals have the norm `residual`.

    Residuals near the rounding of the factorisation are refined even without `refine`.
    """
    residual = np.where(df > 0, residual, 0)
    # QR leaves an error of EPS size in the norm, and Cholesky one of EPS size^2 in its square. These limits are
    # chosen to keep about 6 and 10 digits.
    unresolved = (df > 0) & (residual < size * np.where(from_gram > 0, 1e-3, 1e-10))
    refining = (design.status <= Status.RANK_DEFICIENT) & ((refine > 0) | unresolved)
    bound = residual + size * np.where(from_gram > 0, 1e-6, design.contraction)  # 1e-6 is 5 GRAM_NOISE
    rss = residual * residual
    return Assessment(
        np.where(refining, Pending.REFINING, design.status),
        rss,
        np.where(refining, bound, residual),
        _sigma(rss, df),
        np.inf,
        0,
    )


def assess_step(design: Conditioning, correction: RefinementStep) -> Assessment:
    """Decide whether iterative refinement has converged, has stalled, or needs another step.

    Errors are measured in the fitted values. By Cauchy-Schwarz, an error e there moves coefficient j by at most
    ``unscaled_stderr[j] * e``. So every coefficient is right to rounding once e is under ``EPS / 2 * smallest``.
    """
    squares, size, precision, level = correction.squares, correction.size, correction.precision, correction.level
    fine = level >= Level.FINE
    step = np.sqrt(correction.gain)
    rss = np.fmax(squares - correction.gain, 0)
    remaining = design.contraction * step  # the error that further steps could remove
    # The error that they could not: the rounding of r, and that of g, which R^-T magnifies by `frobenius`.
    noise = precision * (size + design.frobenius * np.fmax(np.sqrt(squares), np.where(fine, 0, correction.bound)))
    at_floor = fine & (remaining <= noise)
    coef_known = at_floor | (remaining + noise <= EPS / 2 * correction.smallest)

    hidden = np.where(fine, 0, precision * size)  # the error of a COARSE pass in the residuals
    exact = (
        (design.df <= 0)
        | ((level == Level.CROSS) & (squares == 0))
        | (np.sqrt(rss + remaining * step) + hidden <= np.where(fine, precision, FINE_PRECISION) * size)
    )
    # The error of `gain`, and so of `rss`, is about remaining * step. The 64 and the 8 are empirical margins.
    rss_known = exact | ((remaining * step <= 64 * EPS * rss) & (hidden <= 8 * EPS * np.sqrt(rss)))
    stalled = fine & ~(step < correction.previous / 2)  # to require halving bounds the number of steps
    done = (coef_known & rss_known) | (at_floor & stalled)
    rss = np.where(exact, 0, rss)
    return Assessment(
        np.where(done, design.status, np.where(stalled, Status.NOT_CONVERGED, Pending.REFINING)),
        rss,
        np.sqrt(np.where(done | stalled, rss, rss + 2 * design.contraction * squares)),
        _sigma(rss, design.df),
        np.where(fine, step, np.inf),
        # Cross products report an exact fit for residuals as large as the rounding of y, so that much is noise.
        np.fmax(
            np.where(done & at_floor, 2 * noise, 0), np.where(done & exact & (level == Level.CROSS), EPS * size, 0)
        ),
    )


def projected_status(status: Value, design_status: Value, response: Value, magnitude: Value, gaps: Value) -> Value:
    """The status of a model that was fitted with a shared factor, given that of its fit from cross products.

    The factor serves a response with no `gaps`, whose norm is in range or whose `magnitude`, the sum of ``|y|``, is 0.
    Such a model can be refined from its rows. Any other gets RETRY.
    """
    in_range = ((response >= LOWEST_NORM) & (response <= HIGHEST_NORM)) | (magnitude == 0)
    status = np.where(status == Pending.RETRY, Pending.REFINING, status)
    return np.where(in_range & (gaps == 0) & (design_status <= Status.RANK_DEFICIENT), status, Pending.RETRY)


def cross_margin(coef: Value, unscaled_stderr: Value, rss: Value, size: Value) -> Value:
    """``|coef| / unscaled_stderr``: the error in the fitted values that could account for all of a coefficient.

    It is infinite for a coefficient of 0, which has no digits to keep. In a fit that looks exact, it is 0 if residuals
    that `resolved_square` takes for 0 could account for the coefficient, so that `cross_status` asks for a refit.
    """
    margin = abs(coef) / unscaled_stderr
    return np.where(margin > 0, np.where((rss == 0) & (margin <= CROSS_PRECISION**0.5 * size), 0, margin), np.inf)


def cross_status(
    status: Value, rss: Value, size: Value, response: Value, frobenius: Value, nobs: Value, margin: Value
) -> Value:
    """`status` if a fit from cross products in two doubles is accurate enough, and otherwise RETRY.

    `response` is ``|y|``, and `margin` the least `cross_margin` of the coefficients.
    """
    # The error of `rss` is CROSS_ROUNDING size^2, so at 1e-17 size^2 it has 13 digits. An `rss` of 0 means residuals
    # under 1e-14 size. A long model keeps that if its terms are not far larger than y (1e3 is an empirical margin),
    # since to refit every window of an exact series would take quadratic time.
    resolved = (
        (rss >= 1e-17 * size * size) | ((rss == 0) & (size <= 1e3 * response) & (nobs > LONG_WINDOW)) | (size == 0)
    )
    # The error in the fitted values must be a rounding error of every coefficient; 8 is an empirical margin.
    resolved = resolved & (CROSS_ROUNDING * frobenius * size <= 8 * EPS * margin)
    # The relative error of the Cholesky factor, CROSS_ROUNDING frobenius^2, is under EPS at 1e7.
    return np.where((status <= Status.RANK_DEFICIENT) & (frobenius <= 1e7) & resolved, status, Pending.RETRY)


def final_cross_status(status: Value, rss: Value, size: Value, nobs: Value, overlapping: Value) -> Value:
    """RETRY also if `rss` has an error, CROSS_ROUNDING size^2, above its own rounding, or the model needs rescaling.

    Long `overlapping` windows are costly to read again, so they keep the 13 digits that `cross_status` requires.
    """
    lenient = (overlapping > 0) & (nobs > LONG_WINDOW)
    doubtful = (status <= Status.RANK_DEFICIENT) & ~lenient & ~(rss * EPS >= CROSS_ROUNDING * size * size)
    return np.where(doubtful | (status == Pending.RESCALE), Pending.RETRY, status)


def resolved_square(square: Value, size: Value) -> Value:
    """A sum of squares that was formed from cross products, or 0 if it is within their worst rounding error."""
    return np.where(square <= CROSS_PRECISION * size * size, 0, square)


def is_noise(coef: Value, moved: Value, error: Value, rss: Value, level: Value) -> Value:
    """Whether a coefficient should be set to 0, because it is within its `error`.

    It must also be comparable to `moved`, the sum of the magnitudes of its corrections (4 is an empirical margin). One
    that refinement hardly changed is small but accurate. A step from cross products repeats their errors and may change
    nothing, so there `moved` includes the effect of their rounding. In an exact fit from them the second test is
    waived, since the noise would have an infinite t statistic.
    """
    return (abs(coef) <= error) & ((abs(coef) <= 4 * moved) | ((level == Level.CROSS) & (rss == 0)))


def mean_of(total: Value, ones: Value, constant: Value) -> Value:
    """The centre for `r2`: the weighted mean ``sum(w y) / sum(w)`` if X spans a constant, else 0.

    `total` is ``sum(w y)``, and `ones` is ``sqrt(sum(w))``.
    """
    return np.where(constant > 0, total / (ones * ones), 0)


def total_norm(square: Value, reference: Value, noise: Value) -> Value:
    """The root of a sum of squares, or 0 if the sum is under `noise` times the sum of squares `reference`."""
    return np.where(square <= noise * reference, 0, np.sqrt(square))


def sum_about_mean(shifted_squares: Value, shifted: Value, ones: Value, constant: Value) -> Value:
    """The norm of y about its `mean_of`, from ``sum(w d^2)`` and ``sum(w d)`` for ``d = y - center``.

    This is the corrected two-pass formula. Cancellation to 1e-11, an empirical margin, means that y is constant.
    """
    return total_norm(shifted_squares - shifted * mean_of(shifted, ones, constant), shifted_squares, 1e-11)


def discounting(discounts: Value, squares: Value, trace: Value, size: Value, df: Value) -> Discounting:
    """From ``sum(d)``, ``sum(d^2)``, ``sum(d h)``, the `size` of the terms of that, and ``nobs - rank``.

    `Discounting.df` is Satterthwaite's, with the residuals taken to be discounted as the rows are. Both results are
    NaN where rounding hides the divisor, as when the few rows after a long gap are fitted exactly.
    """
    divisor = discounts - trace
    divisor = np.where((df > 0) & (divisor > LEAST_RESOLVED * size), divisor, np.nan)
    return Discounting(divisor, divisor * discounts / squares)


KERNEL_RULES: tuple[Callable[..., Value], ...] = (
    is_aliased,
    data_status,
    diagnose_design,
    assess_solve,
    assess_step,
    projected_status,
    cross_margin,
    cross_status,
    final_cross_status,
    resolved_square,
    is_noise,
    mean_of,
    total_norm,
    sum_about_mean,
    discounting,
)
KERNEL_CONSTANTS = {
    "CROSS_PRECISION": CROSS_PRECISION,
    "CROSS_ROUNDING": CROSS_ROUNDING,
    "ONE_STEP_LIMIT": ONE_STEP_LIMIT,
    "LEAST_KEPT": LEAST_KEPT,
    "LEAST_RESOLVED": LEAST_RESOLVED,
    "LOWEST_NORM": LOWEST_NORM,
    "TINY_VALUE": TINY_VALUE,
    "NEGLIGIBLE_SQUARE": NEGLIGIBLE_SQUARE,
    "COARSE_PRECISION": COARSE_PRECISION,
    "FINE_PRECISION": FINE_PRECISION,
    "FIRST_PASS_NOISE": FIRST_PASS_NOISE,
}
