"""The records of batched smoothing, which both devices fill.

Triangles are kept without square roots: a row is a weight d, the entries u that follow a leading 1, and a response z,
and stands for ``sqrt(d) [1, u | z]``.
"""

from typing import NamedTuple

from gpuaurora._types import Array

# The weight of a row that nothing has been rotated into. It spares each rotation a test for 0 / 0, and lies more than
# 100 orders of magnitude below any pivot that is kept.
EMPTY = 1e-200
# A pivot under this share of the total weight is rounding, and its column is dropped: `lstsq`'s tol, squared.
ALIASED = 1e-24
# Where derivatives are carried, an empty row has this share of the total weight instead. An entry that has cancelled
# keeps the rounding of its derivative, which a smaller pivot would magnify until it swamped the rss.
EMPTY_SHARE = 1e-40
# The columns of a tally: the sum of squares that no spline explains, the usable rows, whether any is invalid, their
# total weight, and their largest |y|.
RSS, NOBS, INVALID, WEIGHT, PEAK = range(5)


class Basis(NamedTuple):
    """The B-splines that are not zero at each of n points, for one set of points or for one a series."""

    first: Array  # (sets, n) int32: the number of the first such function
    values: Array  # (degree + 1, sets, n): NaN where the point is NaN, and infinite where it is infinite


class BandedR(NamedTuple):
    """Each series' weighted rows, folded."""

    rows: Array  # (count, k, degree + 2): d, u and z
    tally: Array  # (count, 5)


class PenalisedStats(NamedTuple):
    """What follows from rotating the penalty into triangles: ``(trials, count)``, and NaN where lambda is."""

    log_det: Array  # of B'WB + lambda D'D
    penalised_rss: Array  # the least rss + lambda |Db|^2
    rank: Array
    # The rates at which the first two grow with the logarithm of a factor on all the weights. None unless asked for.
    edf: Array
    rss: Array


class PenalisedSolution(NamedTuple):
    """For one lambda a series."""

    stats: PenalisedStats
    coef: Array  # (count, k)
    factor: Array  # (count, k, max(degree, order) + 2): d, u and z, all 0 where a column was dropped
