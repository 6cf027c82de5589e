"""Thresholds of Householder QR, which NumPy and the kernels share."""

import numpy as np

from gpuaurora._trace.tracer import Value

EPS = 2.0**-53  # the unit roundoff
# A remainder whose square is below this counts as zero. Its root is far under the rounding of any column in range,
# and the reciprocals in a reflection stay finite.
NEGLIGIBLE_SQUARE = 1e-280


def is_behind(remaining: Value, original: Value, best: Value, best_original: Value) -> Value:
    """Whether a column's remaining norm is short of the largest by more than rounding."""
    return remaining < best - 256 * EPS * np.fmin(original, best_original)
