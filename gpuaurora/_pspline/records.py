"""The records of batched P-spline fits, which the kernels and their NumPy twins both fill.

A series has the B-spline basis B with k columns, weights W, and the penalty ``lambda |D b|^2``. Its banded R factor is
stored free of square roots, as in Gentleman's form of Givens QR: a row is a pivot d, the entries u that follow a unit
diagonal, and a response z, and stands for ``sqrt(d) [1, u | z]``.
"""

from typing import NamedTuple

from gpuaurora._types import Array

# The pivot d of a row of R before anything is rotated into it. It spares each rotation a test for 0 / 0, and lies more
# than 100 orders of magnitude below any pivot that is kept.
EMPTY = 1e-200
# A column is aliased if its pivot d is under this share of the total weight. As d is the square of R's diagonal, this
# is the square of `lstsq`'s default tol.
ALIASED = 1e-24
# With derivatives, the initial pivot is this share of the total weight instead (an empirical margin). An entry that
# cancels to 0 keeps a rounding error in its derivative, which a smaller pivot would magnify beyond the rss.
EMPTY_SHARE = 1e-40
# The columns of `BandedR.tally`: the residual sum of squares of the QR, the number of rows used, whether any of them is
# invalid, their total weight, and their largest |y|.
RSS, NOBS, INVALID, WEIGHT, PEAK = range(5)


class Basis(NamedTuple):
    """The B-splines that are nonzero at each of n points, for one shared set of points or for a set per series."""

    first: Array  # (sets, n) int32: the index of the first of them
    values: Array  # (degree + 1, sets, n): NaN where the point is NaN, and infinite where it is infinite


class BandedR(NamedTuple):
    """The R factor of ``sqrt(W) [B | y]`` for each series, before any penalty, and totals over its rows."""

    rows: Array  # (count, k, degree + 2): d, u and z
    tally: Array  # (count, 5)


class PenalisedStats(NamedTuple):
    """Statistics of the fit at each trial lambda: ``(trials, count)``, and NaN where lambda is NaN."""

    log_det: Array  # of B'WB + lambda D'D
    penalised_rss: Array  # the minimum over b of rss + lambda |Db|^2
    rank: Array
    # With W scaled by t, the derivatives of `log_det` and `penalised_rss` with respect to log t, at t = 1, are the
    # trace of the hat matrix and the rss. Both are None unless derivatives were computed.
    edf: Array
    rss: Array


class PenalisedSolution(NamedTuple):
    """The coefficients and the R factor of the penalised problem, at one lambda for each series."""

    stats: PenalisedStats
    coef: Array  # (count, k)
    factor: Array  # (count, k, max(degree, order) + 2): d, u and z, all 0 where a column was dropped
