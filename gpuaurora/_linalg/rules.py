"""Thresholds of Householder QR, which NumPy and the kernels share."""

import numpy as np

from gpuaurora._trace.tracer import Value

EPS = 2.0**-53  # the unit roundoff
# Householder QR skips the reflection if the sum of squares below the diagonal is less than this. The norm, 1e-140, is
# far below the rounding error of any column in the supported range, and 1 / (v'v) cannot overflow above it.
NEGLIGIBLE_SQUARE = 1e-280


def is_behind(remaining: Value, original: Value, best: Value, best_original: Value) -> Value:
    """Whether a column's remaining norm is less than the largest, `best`, by more than rounding error.

    Columns that are not behind tie for the pivot. The error of a remaining norm is of the order of EPS times the
    column's `original` norm; the factor 256 is a safety margin.
    """
    return remaining < best - 256 * EPS * np.fmin(original, best_original)
