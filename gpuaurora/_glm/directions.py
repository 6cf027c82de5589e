"""What a direction d does to one row x, from ``change = x'd`` and ``size = sum |x_j d_j|``. All are traced.

The thresholds are empirical margins.
"""

import numpy as np

from gpuaurora._glm.state import Scheme
from gpuaurora._linalg.rules import EPS
from gpuaurora._trace.tracer import Value

TIE = 1e-11  # a row is tied if |x'd| <= TIE * sum |x_j d_j|
# The effects on a row; UNMOVED if its terms are all 0 or it is omitted.
UNMOVED, TIED, SEPARATING, OPPOSING = 0.0, 1.0, 2.0, 3.0


def counts(along: Value, y: Value, prior: Value, offset: Value) -> Value:
    """Whether a row is in the fit. `along` is any product with x, so it is NaN if x has a missing value."""
    return ~(np.isnan(along) | np.isnan(y) | np.isnan(prior) | np.isnan(offset) | (prior == 0))


def effect_on_row(scheme: Scheme, change: Value, size: Value, y: Value, prior: Value, offset: Value) -> Value:
    effect = np.where(scheme.distribution.separating_sign(y, scheme.link) * change > 0, SEPARATING, OPPOSING)
    effect = np.where((abs(change) <= TIE * size) & (size < np.inf), TIED, effect)
    return np.where(counts(size, y, prior, offset) & (size != 0), effect, UNMOVED)


def is_lost(term: Value, change: Value, size: Value, effect: Value) -> Value:
    """Whether the row is tied, and its ``term = |x_j d_j|`` too small to be told from the remainder x'd."""
    return (term > 0) & (effect == TIED) & (term < 100 * (abs(change) + EPS * size))


def faintness(term: Value, size: Value, effect: Value) -> Value:
    """1 if the term is negligible beside the row's others, -1 if it is not, and 0 if it is absent."""
    return np.where((term > 0) & (effect != UNMOVED), np.where(term < 100 * TIE * size, 1.0, -1.0), 0.0)
