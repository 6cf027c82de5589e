"""The traced formulas by which AR(1) errors get their correlation rho.

The search runs over ``place = 8 atanh(rho)``. The 8 makes the tolerance of Brent's method about 1e-6 in rho.
"""

from typing import NamedTuple

import numpy as np

from gpuaurora._trace.brent import BrentState, brent_update
from gpuaurora._trace.tracer import Value

# From the highest down, so that a positive rho wins where only even gaps make the sign arbitrary. The last two at each
# end are close, so that an end wins only if the criterion still falls there. There ``1 - |rho|`` is 2e-7.
GRID = (64.0, 63.0, 19.0, 8.5, 2.75, -2.75, -8.5, -19.0, -63.0, -64.0)
MOST_TRIALS = 60  # more than golden sections alone would take in every other step


class PairWeights(NamedTuple):
    """For two successive rows whose errors have the correlation phi."""

    differences: Value  # (1 + phi) / (1 - phi) / 4
    sums: Value  # (1 - phi) / (1 + phi) / 4
    log_variance: Value  # log(1 - phi^2), the log variance of the later error given the earlier


def log_magnitude(place: Value) -> Value:
    """``log |rho|``, without cancellation near 1."""
    return np.log1p(-2 / (np.exp(abs(place) / 4) + 1))


def correlation(place: Value) -> Value:
    return np.copysign(np.exp(log_magnitude(place)), place)


def pair_weights(log_phi: Value, is_negative: Value) -> PairWeights:
    """`log_phi` is ``log |phi|``."""
    below = -np.expm1(log_phi)
    above = 2 - below
    less, more = np.where(is_negative > 0, above, below), np.where(is_negative > 0, below, above)
    return PairWeights(more / less / 4, less / more / 4, np.log(below * above))


def reml_criterion(log_determinant: Value, log_pivots: Value, residual: Value, df: Value) -> Value:
    """Minus the restricted log-likelihood with the variance profiled out, up to a constant.

    `log_determinant` is that of the errors' correlation matrix. The other two come from the R factor of the whitened
    rows: the summed logs of the design's pivots, and the norm of the residuals.
    """
    return log_determinant / 2 + log_pivots + df * np.log(residual)


def next_trial(score: Value, force_golden: Value, search: BrentState) -> BrentState:
    return brent_update(score, force_golden, *search)
