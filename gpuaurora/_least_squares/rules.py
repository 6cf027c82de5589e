"""The decisions of a least-squares fit: rank, range, convergence and status.

Each is a traced function of one model's scalars, so NumPy and the kernels decide alike. `_records.Schemas` defines
the quantities.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpuaurora._linalg.rules import EPS, NEGLIGIBLE_SQUARE
from gpuaurora._status import Pending, Status
from gpuaurora._trace.tracer import Value

# Column norms in this range keep every square, product and low part of a fit clear of overflow and underflow.
LOWEST_NORM, HIGHEST_NORM = 1e-100, 1e100
TINY_VALUE = 1e-90  # with no value or weight under this, a column whose norm comes out as 0 is truly zero
FINE_PRECISION = 2.0**-100  # of a FINE pass, relative to the size of the terms
CROSS_PRECISION = 2.0**-92  # of a two-double Gram matrix, relative to the norms of the two columns
CROSS_ROUNDING = 2.0**-102  # what such a matrix loses in practice, where the above has room for the worst case
FINE_CROSS_ROUNDING = 2.0**-150  # what a three-double one loses
LONG_WINDOW = 1024  # rows, beyond which fitting each window from its own would take too long
FIRST_PASS_NOISE = 1e-28  # of a sum of squares read off the triangle, relative to |y|^2
GRAM_NOISE = 2e-7  # of a norm that is the root of a difference of squares
CHOLESKY_LIMIT = 1e4  # of the inverse's Frobenius norm; the normal equations then keep 8 digits


class Level(IntEnum):
    """How carefully a pass over the rows forms the gradient."""

    PLAIN = 0  # in one double, at zero coefficients: the start of a shared-design fit
    COARSE = 1  # cheap, and enough for a well-conditioned model to finish
    FINE = 2  # in two doubles throughout
    CROSS = 3  # with no pass: from the rows' cross products, summed in two doubles


class Design(NamedTuple):
    status: Value
    constant: Value
    contraction: Value


class Verdict(NamedTuple):
    status: Value
    rss: Value
    residual: Value
    sigma: Value
    step: Value
    noise: Value  # the error left in the fitted values of a model that has finished at the floor; else 0


def is_aliased(length: Value, tol: Value) -> Value:
    """Whether a column is explained by those before it, given the squared length of its column of the inverse."""
    return ~(length * tol * tol <= 1)


def judge_rows(nobs: Value, invalid: Value, lowest: Value, highest: Value, min_rows: Value, in_range: Value) -> Value:
    """The status that stops a model before it is solved, or OK."""
    representable = ((lowest >= LOWEST_NORM) & (highest <= HIGHEST_NORM)) | (in_range > 0)
    status = np.where(representable, Status.OK, Pending.RESCALE)
    return np.where(invalid > 0, Status.INVALID_DATA, np.where(nobs < min_rows, Status.TOO_FEW_ROWS, status))


def spans_constant(ones: Value, ones_left: Value, ones_size: Value, noise: Value) -> Value:
    """From the norms of the column of ones, of what X leaves of it, and of the terms that explain the rest."""
    return ones_left <= np.fmin(noise * (ones + ones_size), 1e-3 * ones)


def constant_noise(tol: Value) -> Value:
    """How nearly the columns must span a constant, for `spans_constant`."""
    return np.fmin(np.fmax(tol, 1e-13), 1e-7)


def contraction_of(frobenius: Value, from_gram: Value) -> Value:
    """The share of the error that a step of refinement can leave."""
    return np.fmin(64 * EPS * np.fmax(frobenius, 1) * np.where(from_gram > 0, frobenius, 1), 1)


def judge_design(
    obstacle: Value,
    p: Value,
    rank: Value,
    frobenius: Value,
    ones: Value,
    ones_left: Value,
    ones_size: Value,
    tol: Value,
    from_gram: Value,
) -> Design:
    """The status that a model will have once it is refined, and whether its columns span a constant."""
    status = np.where(rank < p, Status.RANK_DEFICIENT, Status.OK)
    status = np.where((from_gram > 0) & ((rank < p) | ~(frobenius <= CHOLESKY_LIMIT)), Pending.RETRY, status)
    noise = np.where(from_gram > 0, GRAM_NOISE, constant_noise(tol))
    return Design(
        np.where(obstacle == Status.OK, status, obstacle),
        spans_constant(ones, ones_left, ones_size, noise),
        contraction_of(frobenius, from_gram),
    )


def _sigma(rss: Value, df: Value) -> Value:
    return np.where(df > 0, np.sqrt(rss / df), np.nan)


def judge_solve(
    status: Value, residual: Value, size: Value, contraction: Value, df: Value, refine: Value, from_gram: Value
) -> Verdict:
    """After the first solve. A residual near the rounding of the factorisation is refined even if not asked for."""
    residual = np.where(df > 0, residual, 0)
    unresolved = (df > 0) & (residual < size * np.where(from_gram > 0, 1e-3, 1e-10))
    refining = (status <= Status.RANK_DEFICIENT) & ((refine > 0) | unresolved)
    bound = residual + size * np.where(from_gram > 0, 1e-6, contraction)
    rss = residual * residual
    return Verdict(
        np.where(refining, Pending.REFINING, status),
        rss,
        np.where(refining, bound, residual),
        _sigma(rss, df),
        np.inf,
        0,
    )


def judge_step(
    status: Value,
    squares: Value,
    gain: Value,
    bound: Value,
    previous: Value,
    smallest: Value,
    size: Value,
    frobenius: Value,
    contraction: Value,
    df: Value,
    precision: Value,
    level: Value,
) -> Verdict:
    """After a correction that lowered the residual sum of `squares` by `gain`.

    Errors are measured in the fitted values. An error e there moves coefficient j by at most ``spread[j] * e``, so
    every coefficient is right to rounding once e is under eps times `smallest`, the least ``|coef| / spread``.
    """
    fine = level >= Level.FINE
    step = np.sqrt(gain)
    rss = np.fmax(squares - gain, 0)
    left = contraction * step
    noise = precision * (size + frobenius * np.fmax(np.sqrt(squares), np.where(fine, 0, bound)))
    at_floor = fine & (left <= noise)
    coef_known = at_floor | (left + noise <= EPS / 2 * smallest)

    hidden = np.where(fine, 0, precision * size)  # what this pass cannot see of the residuals
    exact = (
        (df <= 0)
        | ((level == Level.CROSS) & (squares == 0))
        | (np.sqrt(rss + left * step) + hidden <= np.where(fine, precision, FINE_PRECISION) * size)
    )
    rss_known = exact | ((left * step <= 64 * EPS * rss) & (hidden <= 8 * EPS * np.sqrt(rss)))
    stalled = fine & ~(step < previous / 2)
    done = (coef_known & rss_known) | (at_floor & stalled)
    rss = np.where(exact, 0, rss)
    return Verdict(
        np.where(done, status, np.where(stalled, Status.NOT_CONVERGED, Pending.REFINING)),
        rss,
        np.sqrt(np.where(done | stalled, rss, rss + 2 * contraction * squares)),
        _sigma(rss, df),
        np.where(fine, step, np.inf),
        # Cross products take the rounding of y for an exact fit, so a term of that size plays no part in it.
        np.fmax(
            np.where(done & at_floor, 2 * noise, 0), np.where(done & exact & (level == Level.CROSS), EPS * size, 0)
        ),
    )


def judge_response(
    status: Value, design_status: Value, response: Value, magnitude: Value, nobs: Value, design_nobs: Value
) -> Value:
    """A shared factor serves a response that is in range and has no gaps of its own."""
    in_range = ((response >= LOWEST_NORM) & (response <= HIGHEST_NORM)) | (magnitude == 0)
    return np.where(in_range & (nobs == design_nobs) & (design_status <= Status.RANK_DEFICIENT), status, Pending.RETRY)


def cross_margin(coef: Value, unscaled_stderr: Value, rss: Value, size: Value) -> Value:
    """``|coef| / spread``, or infinite for 0, which has no digits to keep.

    It is 0 in an exact fit if residuals too small for the products could explain it. Its rows will tell.
    """
    margin = abs(coef) / unscaled_stderr
    return np.where(margin > 0, np.where((rss == 0) & (margin <= CROSS_PRECISION**0.5 * size), 0, margin), np.inf)


def judge_cross(
    status: Value, rss: Value, size: Value, response: Value, frobenius: Value, nobs: Value, margin: Value
) -> Value:
    """Cross products lose digits with the square of the condition number, and of the size of y over its residuals.

    So does a coefficient whose `cross_margin` is small; `margin` is the least. Such a model is fitted again from its
    rows. A long one that is plainly exact is not, or a series of them would take quadratic time.
    """
    resolved = (
        (rss >= 1e-17 * size * size) | ((rss == 0) & (size <= 1e3 * response) & (nobs > LONG_WINDOW)) | (size == 0)
    )
    resolved = resolved & (CROSS_ROUNDING * frobenius * size <= 8 * EPS * margin)
    return np.where((status <= Status.RANK_DEFICIENT) & (frobenius <= 1e7) & resolved, status, Pending.RETRY)


def settle_cross(status: Value, rss: Value, size: Value, nobs: Value, overlapping: Value) -> Value:
    """A model whose rows are cheap to read again must have every digit of `rss`. They also settle its range."""
    lenient = (overlapping > 0) & (nobs > LONG_WINDOW)
    doubtful = (status <= Status.RANK_DEFICIENT) & ~lenient & ~(rss * EPS >= CROSS_ROUNDING * size * size)
    return np.where(doubtful | (status == Pending.RESCALE), Pending.RETRY, status)


def resolved_square(square: Value, size: Value) -> Value:
    """A sum of squares formed from cross products of terms of this size, or 0 if it is only their rounding."""
    return np.where(square <= CROSS_PRECISION * size * size, 0, square)


def is_noise(coef: Value, moved: Value, error: Value, rss: Value, level: Value) -> Value:
    """Whether a coefficient is 0 for all that can be told. One that refinement never disturbed is small, not noise.

    A step from cross products repeats their errors, and so may disturb nothing. There, `moved` includes the effect of
    their rounding, and an exact fit is not asked for it, since its noise would be infinitely significant.
    """
    return (abs(coef) <= error) & ((abs(coef) <= 4 * moved) | ((level == Level.CROSS) & (rss == 0)))


def mean_of(total: Value, ones: Value, constant: Value) -> Value:
    """The point that `r2` is centred on."""
    return np.where(constant > 0, total / (ones * ones), 0)


def total_norm(square: Value, reference: Value, noise: Value) -> Value:
    """The root of a sum of squares, or 0 if it is only what rounding left of `reference`."""
    return np.where(square <= noise * reference, 0, np.sqrt(square))


def sum_about_mean(shifted_squares: Value, shifted: Value, ones: Value, constant: Value) -> Value:
    """The norm of y about its mean, from sums about a point close to it."""
    return total_norm(shifted_squares - shifted * mean_of(shifted, ones, constant), shifted_squares, 1e-11)


def forced_margin(contraction: Value) -> Value:
    """How near 1 a leverage must be for its row to count as fitted by force, given the rounding of a QR factor."""
    return np.fmax(contraction, 1e-10)


def discount(leverage: Value, power: Value, margin: Value = 1e-7) -> Value:
    """``(1 - leverage)^-power`` for a power of 0, 1 or 2. Infinite for a row that may be fitted by force.

    The default `margin` allows for the factor of a well-conditioned Gram matrix.
    """
    once = np.where(leverage > 1 - margin, np.inf, 1 / (1 - leverage))
    return np.where(power > 1, once * once, np.where(power > 0, once, 1.0))


KERNEL_RULES: tuple[Callable[..., Value], ...] = (
    is_aliased,
    judge_rows,
    judge_design,
    judge_solve,
    judge_step,
    judge_response,
    cross_margin,
    judge_cross,
    settle_cross,
    resolved_square,
    is_noise,
    mean_of,
    total_norm,
    sum_about_mean,
)
KERNEL_CONSTANTS = {
    "CROSS_PRECISION": CROSS_PRECISION,
    "CROSS_ROUNDING": CROSS_ROUNDING,
    "TINY_VALUE": TINY_VALUE,
    "NEGLIGIBLE_SQUARE": NEGLIGIBLE_SQUARE,
    "FINE_PRECISION": FINE_PRECISION,
    "FIRST_PASS_NOISE": FIRST_PASS_NOISE,
}
