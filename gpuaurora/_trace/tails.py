"""Upper tails of the F, t, chi-squared and normal distributions, on the log scale. All of these are traced."""

import numpy as np
from scipy.special import erfcx, gammaln

from gpuaurora._trace.special import stirling_error
from gpuaurora._trace.tracer import Value, iterate

# As df_resid grows, F(df, df_resid) tends to chi-squared(df) / df. At this df_resid they agree to rounding.
KNOWN_DISPERSION = 1e40


def _log_beta(a: Value, b: Value) -> Value:
    """``log B(a, b)``. Stirling's formula cancels the two large lgamma terms analytically."""
    small, large = np.fmin(a, b), np.fmax(a, b)
    rise = (large - 0.5) * np.log1p(small / large) + small * np.log(large + small) - small
    return gammaln(small) - rise + stirling_error(large) - stirling_error(large + small)


def _beta_fraction(a: Value, b: Value, x: Value, y: Value) -> Value:
    """The continued fraction in ``I_x(a, b) = x^a y^b / (B(a, b) fraction)``, where ``y = 1 - x``.

    DiDonato and Morris's form, which takes `y` as given and so keeps its digits when `a` is huge. Summed by Lentz's
    method.
    """

    def step(m: Value, fraction: Value, c: Value, d: Value, a: Value, b: Value, x: Value, gap: Value) -> list[Value]:
        shared = x / (a + (2 * m - 1))
        rising = m * (b - m) * shared
        numerator = rising * shared * (a + (m - 1)) * (a + b + (m - 1))
        denominator = m + rising + (a + m) / (a + (2 * m + 1)) * (gap + m * (2 - x))
        d = 1 / (denominator + numerator * d)
        c = denominator + numerator / c
        return [~(abs(c * d - 1) > 1e-15), fraction * (c * d), c, d, a, b, x, gap]

    gap = a * y - b * x + 1
    first = a * gap / (a + 1)
    return iterate(step, (first, first, 0.0, a, b, x, gap), 5000)[0]


def log_f_tail(statistic: Value, df: Value, df_resid: Value) -> Value:
    """``log P(F > statistic)``. NaN where either number of degrees of freedom is not positive."""
    a, b = df_resid / 2, df / 2
    odds = statistic * df / df_resid
    x, y = 1 / (1 + odds), odds / (1 + odds)
    log_x = -np.log1p(odds)
    log_y = np.where(odds < 1, np.log(odds) + log_x, -np.log1p(1 / odds))
    direct = (a + 1) * odds > b + 1  # else the fraction for the other tail is the one that converges
    fraction = _beta_fraction(
        np.where(direct, a, b), np.where(direct, b, a), np.where(direct, x, y), np.where(direct, y, x)
    )
    log_part = a * log_x + b * log_y - _log_beta(a, b) - np.log(fraction)
    tail = np.where(odds == np.inf, -np.inf, np.where(direct, log_part, np.log1p(-np.exp(log_part))))
    return np.where((df > 0) & (df_resid > 0), tail, np.nan)


def log_t_tails(statistic: Value, df: Value) -> Value:
    """``log P(|T| > |statistic|)``."""
    return log_f_tail(statistic * statistic, 1.0, df)


def log_normal_tails(statistic: Value) -> Value:
    """``log P(|Z| > |statistic|)``."""
    z = abs(statistic) * 0.7071067811865476
    return np.log(erfcx(z)) - z * z
